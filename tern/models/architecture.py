"""Puts a model together from an architecture's parts and any that the user names in their place."""

from typing import Any

from torch import Tensor

from tern.backbones.image import ImageBackbone, StoredBackbone
from tern.backbones.text import TextBackbone
from tern.data.collection import Collection
from tern.data.store import FeatureSpec, Store
from tern.errors import TernError
from tern.models.dual_encoder import DualEncoder
from tern.models.scorer import Scorer
from tern.models.settings import architecture_settings
from tern.models.towers import ImageTower, TextTower
from tern.runtime.targets import Part, describe, make, plain_defaults


class Architecture(Part):
    """One kind of model, as a method for each of its five parts. A subclass takes its settings as keywords.

    `features` are those of the store. `text_files` is given where the weights will come from a run: it holds
    what the text backbone's `save_files` wrote.
    """

    is_pretrained = False  # whether it already retrieves well before training
    distills = False  # whether training also teaches the single vectors to rank as the scorer does
    only_encodes = False  # set where a run is loaded for inference

    def __init__(self, features: FeatureSpec, text_files: str | None) -> None:
        self.features, self.text_files = features, text_files

    def scorer(self) -> Scorer:
        raise NotImplementedError

    def image_backbone(self) -> ImageBackbone:
        return StoredBackbone(self.features)

    def text_backbone(self) -> TextBackbone:
        raise NotImplementedError

    def image_tower(self, backbone: ImageBackbone, scorer: Scorer) -> ImageTower:
        raise NotImplementedError

    def text_tower(self, backbone: TextBackbone, scorer: Scorer) -> TextTower:
        raise NotImplementedError

    def calibrate(self, model: DualEncoder, store: Store, training: Collection) -> None:
        """Update whatever follows from the weights and the training data. Called before each validation."""

    def order_dimensions(self, model: DualEncoder, store: Store, training: Collection) -> None:
        """Put the most useful dimensions first. Called before the first step of a run that trains prefixes."""

    def pretrained_weights(self, model: DualEncoder) -> dict[str, Tensor]:
        """Those of the model's weights that can be interpolated, as they were before any training."""
        return {}


def build_model(
    settings: dict[str, Any], features: FeatureSpec, text_files: str | None = None, *, only_encodes: bool = False
) -> DualEncoder:
    """The model that `settings`, the `model` group, describe. Only its pretrained backbones have their weights."""
    description = describe(settings, strict=True)
    architecture = make(Architecture, architecture_settings(settings), "model", features, text_files)
    architecture.only_encodes = only_encodes

    def part(kind: type, name: str, *inputs: Any) -> Any:
        if settings.get(name) is None:
            return getattr(architecture, name)(*inputs)
        own: Any = make(kind, settings[name], f"model.{name}", *inputs[:1])
        if missing := [attribute for attribute in kind.__annotations__ if not hasattr(own, attribute)]:
            raise TernError(f"{type(own).__name__} must set {' and '.join(missing)}. See docs/extending.md.")
        description[name] = describe(plain_defaults(type(own))) | description[name]
        return own

    def tower_inputs(kind: type, side: str) -> tuple[Any, ...]:
        brings_backbone = "backbone" in (description.get(f"{side}_tower") or {})
        return () if brings_backbone else (part(kind, f"{side}_backbone"), scorer)

    scorer = part(Scorer, "scorer")
    for_text, for_image = tower_inputs(TextBackbone, "text"), tower_inputs(ImageBackbone, "image")
    image, text = part(ImageTower, "image_tower", *for_image), part(TextTower, "text_tower", *for_text)
    model = DualEncoder(image, text, scorer, architecture, description)
    model.pretrained |= text.backbone.pretrained
    for network in model.modules():  # an own backbone's, which on a GPU would need the hub at each validation
        if getattr(network, "use_kernels", False):
            network.use_kernels = False  # type: ignore[assignment]
    return model
