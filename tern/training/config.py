"""The settings of a training run. The files in conf/ explain each one and hold the defaults."""

from dataclasses import dataclass

from tern.errors import TernError, check_at_least, check_choice, check_share
from tern.evaluation.relevance import METRICS
from tern.models.config import HeadSettings, ModelConfig


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    path: str
    batch_size: int
    captions_per_image: int
    region_dropout: float
    word_masking: float
    val_share: float

    def __post_init__(self) -> None:
        check_at_least("data.captions_per_image", self.captions_per_image, 1)
        check_at_least("data.batch_size", self.batch_size, 2 * self.captions_per_image)
        for name in ("region_dropout", "word_masking", "val_share"):
            check_share(f"data.{name}", getattr(self, name))


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    margin: float = 0.0
    warmup_epochs: float = 0.0
    temperature: float | None = None  # InfoNCE's, which has no use for the other two

    def __post_init__(self) -> None:
        if self.temperature is not None:
            check_at_least("loss.temperature", self.temperature, 1e-4)
        check_at_least("loss.margin", self.margin, 0.0)
        check_at_least("loss.warmup_epochs", self.warmup_epochs, 0.0)


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    lr: float
    pretrained_lr_scale: float
    weight_decay: float
    clip: float | None
    warmup_steps: int
    schedule: str
    decay_epoch: int

    def __post_init__(self) -> None:
        check_choice("optim.schedule", self.schedule, ("step", "cosine"))
        for name in ("lr", "pretrained_lr_scale", "weight_decay"):
            check_at_least(f"optim.{name}", getattr(self, name), 0.0)
        check_at_least("optim.clip", self.clip or 0.0, 0.0)
        check_at_least("optim.warmup_steps", self.warmup_steps, 0)
        check_at_least("optim.decay_epoch", self.decay_epoch, 1)


@dataclass(frozen=True, kw_only=True)
class ValidationConfig:
    images: int | None
    relevance: list[str]
    best_by: str

    def __post_init__(self) -> None:
        if self.images is not None:
            check_at_least("validation.images", self.images, 1)
        if not isinstance(self.relevance, list):
            raise TernError("validation.relevance is a list, such as [rouge_l,spice].")
        for name in self.relevance:
            check_choice("validation.relevance", name, METRICS)
        check_choice("validation.best_by", self.best_by, ("rsum", *(f"ndcg_{name}" for name in METRICS)))

    @property
    def needed_relevances(self) -> list[str]:
        return [name for name in METRICS if name in self.relevance or self.best_by == f"ndcg_{name}"]


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    accelerator: str
    devices: int | str
    num_nodes: int
    precision: str
    compile: bool
    chunk_size: int | None
    max_epochs: int
    max_steps: int | None
    checkpoint_every_n_steps: int
    log_every_n_steps: int

    def __post_init__(self) -> None:
        check_choice("trainer.precision", self.precision, ("auto", "32-true", "bf16-mixed"))
        for name in ("max_epochs", "checkpoint_every_n_steps", "log_every_n_steps"):
            check_at_least(f"trainer.{name}", getattr(self, name), 1)
        for name in ("chunk_size", "max_steps"):
            if getattr(self, name) is not None:
                check_at_least(f"trainer.{name}", getattr(self, name), 1)


@dataclass(frozen=True, kw_only=True)
class LoggerConfig:
    kind: str
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    offline: bool | None = None

    def __post_init__(self) -> None:
        check_choice("logger.kind", self.kind, ("csv", "wandb"))


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    out: str
    seed: int
    data: DataConfig
    model: ModelConfig | HeadSettings
    loss: LossConfig
    optim: OptimConfig
    validation: ValidationConfig
    trainer: TrainerConfig
    logger: LoggerConfig

    def __post_init__(self) -> None:
        check_at_least("seed", self.seed, 0)
