"""Every size and choice that defines a model."""

from dataclasses import dataclass
from typing import ClassVar

from tern.errors import TernError, check_at_least, check_choice, check_share
from tern.models.scoring import POOLINGS


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """conf/model/towers.yaml explains each field and holds its published value."""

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
        if (self.distill or not self.aligns) and not (self.reasoning_layers or self.final_layers):
            raise TernError("I-CLS never sees the image without a layer. Set model.final_layers to 1 or more.")

    @property
    def aligns(self) -> bool:
        """True for TERAN, which scores words against regions; False for TERN, which scores single vectors."""
        return self.pooling != "cls"


@dataclass(frozen=True, kw_only=True)
class PretrainedConfig:
    """A CLIP or SigLIP model, which scores by the cosine of single vectors."""

    name: str  # on the hub, or a folder
    width: int

    pooling: ClassVar[str] = "cls"
    aligns: ClassVar[bool] = False
    distill: ClassVar[bool] = False
