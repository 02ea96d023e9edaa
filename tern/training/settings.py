"""The settings of a training run. The files in conf/ explain each one and hold the defaults."""

import inspect
import logging
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tern.backbones.pretrained import canonical_name
from tern.data.settings import SourceSettings
from tern.data.sources import is_store
from tern.data.store import STORE
from tern.errors import TernError, check_at_least, check_exists
from tern.models.settings import architecture_settings
from tern.runtime.settings import (
    Amount,
    Count,
    Flag,
    Fraction,
    Hardware,
    Relevances,
    Settings,
    Whole,
    nearest_key,
    unknown_setting,
)
from tern.runtime.targets import TARGET, check_findable, describe, targets_in

log = logging.getLogger(__name__)

BUILT_IN_SOURCE = "tern.training.sources.built_in.built_in_source"
HINGE = "tern.training.losses.hinge.HingeLoss"
INFONCE = "tern.training.losses.infonce.InfoNCE"
SIGMOID = "tern.training.losses.sigmoid.SigmoidLoss"
VALIDATION_ARGUMENTS = ("val_check_interval", "check_val_every_n_epoch")  # Lightning's own way to say when to validate


class DataSettings(SourceSettings, extra="allow"):
    """With a custom batch source as `_target_`, any further keys go to its constructor."""

    target: str = Field(BUILT_IN_SOURCE, alias="_target_")
    path: list[str] = Field(default_factory=list)
    batch_size: Count
    captions_per_image: Count = 1
    region_dropout: Fraction = 0.0
    word_masking: Fraction = 0.0
    crop: Annotated[Amount, Field(gt=0, le=1)] | None = None
    similar_images: Annotated[Count, Field(ge=2)] | None = None
    hard_captions: Whole | None = None
    hard_captions_per_kind: Count | None = None
    shuffle_buffer: Count | None = None
    positives: Literal["all", "paired"] = "all"
    val_share: Fraction = 0.1
    test_share: Fraction = 0.1
    keep_together: Flag = True
    workers: Whole | None = None
    # No config file lists these two. A run of an older format sets them through its `fixed_settings`.
    drop_leaks: Flag = True  # leave out training copies of held-out photos, and val photos that the model trained on
    val_positives: Literal["all", "paired"] = "all"  # like `positives`, but for validation

    @field_validator("path", mode="before")
    @classmethod
    def _as_list(cls, path: Any) -> Any:
        if path is None:
            return []
        return path if isinstance(path, list) else [path]

    @model_validator(mode="after")
    def _check_built_in(self) -> Self:
        if self.target != BUILT_IN_SOURCE:
            return self
        if self.model_extra:
            raise unknown_setting(f"data.{min(self.model_extra)}", self.keys_under("data"))
        if not self.path and self.dataset is None:
            raise TernError("Give data.path=... . See --help.")
        if self.batch_size < 2 * self.captions_per_image:
            raise TernError(f"data.batch_size must be at least {2 * self.captions_per_image}, to hold two images.")
        if self.hard_captions_per_kind and self.hard_captions is None:
            raise TernError("data.hard_captions_per_kind limits the hard captions. Give data.hard_captions=1 too.")
        if len({Path(path).resolve() for path in self.path}) < len(self.path):
            raise TernError("data.path names the same data twice.")
        return self


class HingeSettings(Settings):
    margin: Amount = 0.2
    warmup_epochs: Amount = 0.0


class TemperatureSettings(Settings):
    temperature: Annotated[Amount, Field(ge=1e-4)] | None = None


class InfoNCESettings(TemperatureSettings):
    hard_negative_weight: Amount | None = None


class SigmoidSettings(TemperatureSettings):
    bias: Annotated[float, Field(strict=True, allow_inf_nan=False)] | None = None


class MatryoshkaSettings(Settings):
    """`loss.dimensions`: the lengths of the vector prefixes that are trained too. It is not passed on to the loss."""

    dimensions: list[Count] = Field(default_factory=list)


class OptimSettings(Settings, extra="allow"):
    """With a `_target_`, any further keys go to that optimiser."""

    target: Any = Field(None, alias="_target_")
    lr: Amount | None = None
    weight_decay: Amount | None = None
    pretrained_lr_scale: Amount = 1.0
    clip: Amount | None = None
    warmup_steps: int | float = 0  # a float is a fraction of the run's steps
    schedule: Literal["step", "cosine", "constant"] = "constant"
    decay_epoch: Count = 20
    scheduler: Any = None
    scheduler_interval: Literal["step", "epoch"] | None = None

    @field_validator("warmup_steps", mode="before")
    @classmethod
    def _check_warmup(cls, steps: Any) -> Any:
        is_count = type(steps) is int and steps >= 0
        is_fraction = type(steps) is float and 0 <= steps < 1
        if not (is_count or is_fraction):
            raise TernError(f"optim.warmup_steps must be a whole number, or a fraction below 1; got {steps!r}.")
        return steps

    @model_validator(mode="after")
    def _check_extras(self) -> Self:
        if self.target is None and self.model_extra:
            key = f"optim.{min(self.model_extra)}"
            nearest = nearest_key(key, self.keys_under("optim"))
            raise TernError(f"There is no setting {key}, unless optim._target_ takes it. Did you mean {nearest}?")
        return self


class ValidationSettings(Settings):
    images: Count | None
    relevance: Relevances
    best_by: Literal["rsum", "ndcg_rouge_l", "ndcg_spice"]
    shares: list[Fraction] | None = None  # WiSE-FT's alphas
    times: Count | None = None
    patience: Count | None = None

    def criterion(self, metrics: dict[str, float]) -> float:
        """The figure that `best_by` names: rsum, or an nDCG summed over both directions."""
        return sum(value for key, value in metrics.items() if key.rpartition("/")[2] == self.best_by)

    @property
    def needed_relevances(self) -> list[str]:
        return [name for name in ("rouge_l", "spice") if name in self.relevance or self.best_by == f"ndcg_{name}"]


class TrainerSettings(Hardware, extra="allow"):
    """Any further keys go to Lightning's `Trainer`."""

    precision: Literal["auto", "fastest", "32-true", "bf16-mixed", "16-mixed"] = "auto"
    frozen_precision: Literal["int8"] | None = None
    compile: Flag = False
    chunk_size: Count | None = None
    gradient_checkpointing: Flag = False
    steps: int | Literal["auto"] | None = None
    max_epochs: Count | None
    max_steps: Count | None = None
    checkpoint_every_n_steps: Count = 1000
    log_every_n_steps: int | Literal["auto"] = 50

    @property
    def length_key(self) -> str:
        """The setting that decides the length of the run, for messages."""
        return "trainer.max_epochs" if self.max_epochs else "trainer.steps"

    @property
    def accumulate_grad_batches(self) -> int:
        """Lightning's argument of that name."""
        batches: int = (self.model_extra or {}).get("accumulate_grad_batches", 1)
        return batches

    @property
    def validates(self) -> bool:
        """False if Lightning's `limit_val_batches` turns validation off."""
        return (self.model_extra or {}).get("limit_val_batches") != 0

    @field_validator("steps", "log_every_n_steps", mode="before")
    @classmethod
    def _check_count_or_auto(cls, value: Any, field: ValidationInfo) -> Any:
        is_unset = value is None and field.field_name == "steps"
        if not (is_unset or value == "auto" or (type(value) is int and value >= 1)):
            raise TernError(f"trainer.{field.field_name} must be auto or a whole number of at least 1; got {value!r}.")
        return value

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if (self.steps is None) == (self.max_epochs is None):
            raise TernError("Give either trainer.steps or trainer.max_epochs, as the length of the run.")
        check_at_least("trainer.accumulate_grad_batches", self.accumulate_grad_batches, 1)
        return self

    @model_validator(mode="after")
    def _check_extras(self) -> Self:
        if not self.model_extra:
            return self
        from pytorch_lightning import Trainer  # slow to import

        arguments = inspect.signature(Trainer).parameters
        for name in self.model_extra:
            if name not in arguments:
                known = [*self.keys_under("trainer"), *(f"trainer.{argument}" for argument in arguments)]
                raise TernError(
                    f"trainer.{name} is no setting of tern's or argument of Lightning's Trainer. "
                    f"Did you mean {nearest_key(f'trainer.{name}', known)}?"
                )
        return self


class LoggerSettings(Settings):
    kind: Literal["csv", "tensorboard", "wandb"]
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    offline: Flag | None = None


class TrainSettings(Settings):
    """All settings of `tern train`. `loss`, `logger` and the parts of `model` may also be Python objects."""

    out: str
    seed: Whole
    init_from: str | None = None
    trust_code: Flag = False
    data: DataSettings
    model: dict[str, Any]
    pretrained: str | None = Field(None, exclude=True)  # `model.pretrained`, which no architecture takes
    loss: Any
    matryoshka: MatryoshkaSettings = Field(MatryoshkaSettings(), exclude=True)
    optim: OptimSettings
    validation: ValidationSettings
    trainer: TrainerSettings
    logger: Any

    @field_validator("model")
    @classmethod
    def _check_model(cls, model: dict[str, Any]) -> dict[str, Any]:
        architecture_settings(model)
        return model

    @field_validator("loss")
    @classmethod
    def _check_loss(cls, loss: Any) -> Any:
        if not loss and isinstance(loss, dict | None):
            raise TernError("Give loss=hinge, loss=infonce, loss=sigmoid or +loss._target_=CLASS.")
        if not isinstance(loss, dict):
            return loss
        target = loss.get(TARGET, HINGE)
        given = {key: value for key, value in loss.items() if key != TARGET and value is not None}
        if target == HINGE:
            checked: Settings = HingeSettings.of(given, "loss")
        elif target == INFONCE:
            checked = InfoNCESettings.of(_without_hinge_keys(given, "InfoNCE"), "loss")
        elif target == SIGMOID:
            checked = SigmoidSettings.of(_without_hinge_keys(given, "the sigmoid loss"), "loss")
        else:
            return loss
        return {TARGET: target} | checked.model_dump()

    @field_validator("logger")
    @classmethod
    def _check_logger(cls, logger: Any) -> Any:
        if not isinstance(logger, dict):
            return logger
        if TARGET not in logger:
            return LoggerSettings.of(logger, "logger")
        return {key: value for key, value in logger.items() if key != "kind"}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        """Refuse a class, a path or a pretrained model that cannot be found."""
        for key, name in targets_in(self.model_dump(by_alias=True)):
            if isinstance(name, str):
                check_findable(name, key)
        if self.data.target == BUILT_IN_SOURCE:
            self.data.check_paths()
            for path in map(Path, self.data.path):
                check_exists("data.path", path)
                if is_store(path):
                    STORE.check(path)
        if self.pretrained:
            canonical_name(self.pretrained)
        if "text_model" in self.model and not (self.init_from or self.model.get("text_backbone")):
            canonical_name(str(self.model["text_model"]))
        return self

    @model_validator(mode="after")
    def _check_validation_times(self) -> Self:
        for name in VALIDATION_ARGUMENTS:
            if self.validation.times and name in (self.trainer.model_extra or {}):
                raise TernError(f"validation.times and trainer.{name} both say when to validate. Give only one.")
        return self

    def as_config(self) -> dict[str, Any]:
        """The settings as plain data, as a run's config.yaml holds them."""
        config: dict[str, Any] = describe(self.model_dump(by_alias=True))
        if len(self.data.path) == 1:
            config["data"]["path"] = self.data.path[0]
        if self.pretrained:
            config["model"]["pretrained"] = self.pretrained
        if self.matryoshka.dimensions:
            config["loss"]["dimensions"] = self.matryoshka.dimensions
        return config


def _without_hinge_keys(given: dict[str, Any], loss: str) -> dict[str, Any]:
    for key in sorted(given.keys() & HingeSettings.model_fields):
        log.warning("loss.%s=%s has no effect on %s.", key, given[key], loss)
    return {key: value for key, value in given.items() if key not in HingeSettings.model_fields}
