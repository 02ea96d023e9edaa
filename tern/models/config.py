"""Every size and choice that defines a model."""

from dataclasses import dataclass
from typing import ClassVar

from tern.errors import TernError, check_at_least, check_choice, check_share

POOLINGS = ("cls", "MrSw", "MwSr", "Symm", "MrAVGw")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """conf/model/towers/separate.yaml explains each field and holds its published value."""

    pooling: str
    share_final: bool
    width: int
    reasoning_layers: int
    final_layers: int
    heads: int
    feedforward: int
    dropout: float
    text_model: str
    text_layers: int | None
    freeze_text: bool = False
    max_tokens: int = 512
    position: str = "mlp"
    use_whole_image: bool = False
    drop_last_word: bool = False
    distill: bool = False

    def __post_init__(self) -> None:
        check_choice("model.pooling", self.pooling, POOLINGS)
        check_choice("model.position", self.position, ("mlp", "add"))
        check_share("model.dropout", self.dropout)
        least = {
            "width": 1,
            "heads": 1,
            "feedforward": 1,
            "max_tokens": 3,
            "reasoning_layers": 0,
            "final_layers": 0,
        }
        for name, minimum in least.items():
            check_at_least(f"model.{name}", getattr(self, name), minimum)
        if self.text_layers is not None:
            check_at_least("model.text_layers", self.text_layers, 1)
        if self.distill and not self.aligns:
            raise TernError("model.distill teaches TERAN's single vector; TERN's is trained already. Set it to false.")
        if self.trains_vector and not (self.reasoning_layers or self.final_layers):
            raise TernError("I-CLS never sees the image without a layer. Set model.final_layers to 1 or more.")

    @property
    def aligns(self) -> bool:
        """True for TERAN, which scores words against regions; False for TERN, which scores single vectors."""
        return self.pooling != "cls"

    @property
    def trains_vector(self) -> bool:
        """Whether the output at position 0 is worth searching by."""
        return self.distill or not self.aligns


@dataclass(frozen=True, kw_only=True)
class PretrainedConfig:
    """A CLIP or SigLIP model, which scores by the cosine of single vectors."""

    name: str  # on the hub, or a folder
    width: int

    pooling: ClassVar[str] = "cls"
    aligns: ClassVar[bool] = False
    trains_vector: ClassVar[bool] = True
    distill: ClassVar[bool] = False


@dataclass(frozen=True, kw_only=True)
class HeadSettings:
    """conf/model/towers/pretrained.yaml explains each field."""

    pooling: str
    word_weight: float
    hubness: float
    neighbours: int
    remembered: int
    unfrozen_layers: int

    trains_vector: ClassVar[bool] = True
    distill: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_choice("model.pooling", self.pooling, ("cls", "fused"))
        check_at_least("model.word_weight", self.word_weight, 0.0)
        check_share("model.hubness", self.hubness)
        check_at_least("model.neighbours", self.neighbours, 1)
        check_at_least("model.remembered", self.remembered, self.neighbours)
        check_at_least("model.unfrozen_layers", self.unfrozen_layers, 0)

    @property
    def aligns(self) -> bool:
        return self.pooling != "cls"


@dataclass(frozen=True, kw_only=True)
class HeadsConfig(HeadSettings):
    name: str  # of the towers: on the hub, or a folder
    width: int  # of the single vectors
