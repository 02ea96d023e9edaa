"""The settings of the built-in architectures, in a separate module so that validating them does not import torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tern.errors import TernError
from tern.runtime.settings import Amount, Count, Flag, Fraction, Settings, Whole
from tern.runtime.targets import TARGET

PARTS = ("scorer", "image_backbone", "text_backbone", "image_tower", "text_tower")  # keys that replace a model's part
REASONING = "tern.models.reasoning.Reasoning"
HEADS = "tern.models.heads.Heads"
ZERO_SHOT = "tern.models.zero_shot.ZeroShot"


class ReasoningSettings(Settings):
    """The settings of TERN and TERAN. See conf/model/towers/separate.yaml."""

    pooling: Literal["cls", "MrSw", "MwSr", "Symm", "MrAVGw"]
    share_final: Flag
    width: Count
    reasoning_layers: Whole
    final_layers: Whole
    heads: Count
    feedforward: Count
    dropout: Fraction
    text_model: str
    text_layers: Count | None
    freeze_text: Flag = False
    max_tokens: Annotated[Count, Field(ge=3)] = 512
    position: Literal["mlp", "add"] = "mlp"
    use_whole_image: Flag = False
    drop_last_word: Flag = False
    floor_regions: Flag = False
    distill: Flag = False

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.distill and self.pooling == "cls":
            raise TernError("model.distill teaches TERAN's single vector; TERN's is trained already. Set it to false.")
        if (self.distill or self.pooling == "cls") and not (self.reasoning_layers or self.final_layers):
            raise TernError("I-CLS never sees the image without a layer. Set model.final_layers to 1 or more.")
        return self


class HeadSettings(Settings):
    """The settings of heads on CLIP or SigLIP. See conf/model/towers/pretrained.yaml."""

    pooling: Literal["cls", "fused"]
    vector_heads: Flag = True
    word_weight: Amount
    hubness: Fraction
    neighbours: Count
    remembered: Count
    unfrozen_layers: Whole | Literal["all"]
    unfrozen_image_layers: Whole | None = None
    lora_rank: Count | None = None
    unfrozen_projections: Flag = False
    rotate: Flag = False  # set by loss.dimensions; see models/rotation.py

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.remembered < self.neighbours:
            raise TernError(f"model.remembered must be at least model.neighbours, {self.neighbours}.")
        if self.lora_rank and not (self.unfrozen_layers or self.unfrozen_image_layers or self.unfrozen_projections):
            raise TernError("model.lora_rank adapts the unfrozen layers, and there are none. Set it to null.")
        return self


_SCHEMAS: dict[str, type[Settings]] = {
    REASONING: ReasoningSettings,
    HEADS: HeadSettings,
    "tern.models.version_1_heads.PaddedHeads": HeadSettings,
}


def is_same_architecture(target: Any, other: Any) -> bool:
    """Whether two `_target_`s are one class, or built-in classes that take the same settings."""
    return bool(_SCHEMAS.get(target, target) == _SCHEMAS.get(other, other))


def architecture_settings(model: dict[str, Any]) -> dict[str, Any]:
    """The architecture's `_target_` and arguments from the `model` group, validated if the class is built in."""
    if TARGET not in model:
        raise TernError("Give model=tern, model=teran or +model._target_=CLASS.")
    arguments = {key: value for key, value in model.items() if key not in (*PARTS, "kind", TARGET)}
    if "." in str(arguments.get("pooling")):
        raise TernError(
            f"model.pooling names a built-in one. For a class, give +model.scorer._target_={arguments['pooling']}."
        )
    if model[TARGET] in _SCHEMAS:
        _SCHEMAS[model[TARGET]].of(arguments, "model")
    return arguments | {TARGET: model[TARGET]}
