"""Small residual heads on a CLIP or SigLIP model, whose last blocks may train too. It all starts as that model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tern.backbones.deferred import DeferredBackbone
from tern.backbones.dual import text_half
from tern.backbones.image import ImageBackbone
from tern.backbones.lora import is_input_factor
from tern.backbones.pretrained import is_dual_encoder, model_type
from tern.backbones.text import TextBackbone
from tern.backbones.tuned_text import TunedText
from tern.backbones.tuning import Tuned, Tuning
from tern.backbones.weights import extractor_source
from tern.data.batches import ImageBatch
from tern.data.collection import Collection
from tern.data.ragged import Ragged
from tern.data.regions import READY_FEATURES
from tern.data.store import FeatureSpec, Store
from tern.errors import TernError
from tern.models.architecture import Architecture
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.hubness import SCALE, FoldedHubness, Hubness, PenalisedCosine
from tern.models.inference import encode_captions, encode_store
from tern.models.maxsim import MaxSim
from tern.models.rotation import Rotation, ordered_basis
from tern.models.scorer import Scorer
from tern.models.settings import HeadSettings
from tern.models.towers import ImageTower, TextTower
from tern.runtime.distributed import from_leader

T = TypeVar("T")

# Words and regions were not pretrained to match, so their heads have further to go than those of the single vectors.
_TOKEN_LR_MULTIPLIER, _WORD_WEIGHT_LR_MULTIPLIER = 10.0, 300.0
_WORD_WEIGHTS_IN_TRAINING = SCALE / 2  # their sum: half the vectors' scale, which doubles their margin
_PAIRS_FOR_A_ROTATION = 8192


class Heads(Architecture):
    """Both backbones are the halves of the model that prepared the store."""

    is_pretrained = True

    def __init__(self, features: FeatureSpec, text_files: str | None, **settings: Any) -> None:
        super().__init__(features, text_files)
        self.settings, self.name = HeadSettings.of(settings, "model"), extractor_source(features)
        if self.name == READY_FEATURES or not is_dual_encoder(self.name):
            raise TernError(
                "This experiment starts from the CLIP or SigLIP model that prepared the store, but the store holds "
                f"{features}. Prepare it with --extractor siglip2, or train with experiment=small."
            )
        layers = self.settings.unfrozen_layers
        self.tuning = Tuning(layers, self.settings.lora_rank) if layers else None
        if layers and model_type(self.name) not in ("clip", "siglip"):
            raise TernError(
                f"{self.name} cannot be unfrozen: only transformers' CLIP and SigLIP of a fixed image size can. "
                "Use experiment=siglip2, with model.unfrozen_layers=0."
            )

    def scorer(self) -> Scorer:
        return (Fused if self.settings.pooling == "fused" else PenalisedCosine)(self.settings.cosine_scale)

    def image_backbone(self) -> ImageBackbone:
        if self.tuning is None:
            return super().image_backbone()
        tuned = partial(_tuned_image, self.name, self.tuning)
        return DeferredBackbone(self.features, tuned) if self.only_encodes else tuned()

    def text_backbone(self) -> TextBackbone:
        return text_half(self.name) if self.tuning is None else TunedText(self.name, self.tuning)

    def image_tower(self, backbone: ImageBackbone, scorer: Scorer) -> ImageTower:
        return ImageHeads(backbone, self.settings, scorer)

    def text_tower(self, backbone: TextBackbone, scorer: Scorer) -> TextTower:
        return TextHeads(backbone, self.settings, scorer)

    @torch.no_grad()
    def calibrate(self, model: DualEncoder, store: Store, training: Collection) -> None:
        """Switch on the words' share of the score, and give the hubness penalties the training data to compare with."""
        if isinstance(model.text, TextHeads) and model.text.importance is not None:
            model.text.strength.fill_(self.settings.word_weight * (1 if self.settings.cosine_scale else SCALE))
        sides = [tower.hubness for tower in (model.image, model.text) if isinstance(tower, ImageHeads | TextHeads)]
        for side in sides:
            side.forget()
        if not (sides and self.settings.hubness):
            return
        most = self.settings.remembered
        some = replace(training, images=tuple(_evenly_spaced(training.images, most)))
        images = torch.cat([part.vectors for part in encode_store(model, store, some)])
        texts = torch.cat([part.vectors for part in encode_captions(model, _evenly_spaced(training.captions, most))])
        for side in sides:
            side.remember(*((texts, images) if side.of_images else (images, texts)))

    @torch.no_grad()
    def order_dimensions(self, model: DualEncoder, store: Store, training: Collection) -> None:
        """A run that this one starts from may have done it already, and its prefixes are trained in that order."""
        image, text = model.image, model.text
        if not (isinstance(image, ImageHeads) and isinstance(text, TextHeads) and isinstance(image.rotation, Rotation)):
            return
        if not image.rotation.is_identity:
            return
        was_calibrated = bool(image.hubness.queries.any())
        image.hubness.forget()
        text.hubness.forget()
        described = [item for item in training.images if item.captions]
        some = replace(training, images=tuple(_evenly_spaced(described, _PAIRS_FOR_A_ROTATION)))
        width = image.backbone.width
        images = torch.cat([part.vectors[:, :width] for part in encode_store(model, store, some)])
        texts = torch.cat([part.vectors[:, :width] for part in encode_captions(model, some.first_captions(1).captions)])
        basis = from_leader(partial(ordered_basis, texts, images))
        for tower in (image, text):
            tower.get_buffer("rotation.basis").copy_(basis)
        if was_calibrated:
            self.calibrate(model, store, training)

    def pretrained_weights(self, model: DualEncoder) -> dict[str, Tensor]:
        """Of all that makes the single vectors. An adapter's product is interpolated by its second factor alone."""
        weights: dict[str, Tensor] = {}
        for side, tower in (("image", model.image), ("text", model.text)):
            if isinstance(tower, ImageHeads | TextHeads):
                weights |= Residual(tower.backbone.width).state_dict(prefix=f"{side}.head.")
            if isinstance(tower.backbone, Tuned):
                weights |= getattr(self, f"{side}_backbone")().state_dict(prefix=f"{side}.backbone.")
        return {name: own for name, own in weights.items() if own.is_floating_point() and not is_input_factor(name)}


class Fused(PenalisedCosine):
    """The single vectors' score, plus each word's best cosine with a region, times the word's weight."""

    uses_tokens = True

    def __init__(self, cosine_scale: bool = False) -> None:
        super().__init__(cosine_scale)
        self.of_words = MaxSim("MrSw")

    def forward(self, captions: Encoding, images: Encoding) -> Tensor:
        return super().forward(captions, images) + self.of_words(captions, images)

    def terms(self) -> list[Scorer]:
        """Each learns to rank alone. Trained on their sum, the words measured worse on validation."""
        return [*super().terms(), self.of_words]


class ImageHeads(ImageTower):
    keeps_regions = True

    def __init__(self, backbone: ImageBackbone, settings: HeadSettings, scorer: Scorer) -> None:
        super().__init__(backbone)
        self.head, self.hubness = Residual(backbone.width), _hubness(settings, backbone.width, of_images=True)
        _ask_for_parts(backbone, scorer)
        self.rotation = Rotation(backbone.width) if settings.rotate else nn.Identity()
        self.region_head = Residual(backbone.width, _TOKEN_LR_MULTIPLIER) if scorer.uses_tokens else None

    def forward(self, regions: ImageBatch) -> Encoding:
        vectors, tokens = self.head(regions.whole), regions.features.map(self.region_head) if self.region_head else None
        return Encoding(self.hubness(self.rotation(vectors)), tokens and tokens.map(self.rotation))


class TextHeads(TextTower):
    """For the `Fused` scorer, a word's length is its learnt weight, and a caption's weights add up to `strength`."""

    keeps_words = True
    strength: Tensor

    def __init__(self, backbone: TextBackbone, settings: HeadSettings, scorer: Scorer) -> None:
        super().__init__(backbone)
        self.head, self.hubness = Residual(backbone.width), _hubness(settings, backbone.width, of_images=False)
        _ask_for_parts(backbone, scorer)
        self.rotation = Rotation(backbone.width) if settings.rotate else nn.Identity()
        self.word_head = Residual(backbone.width, _TOKEN_LR_MULTIPLIER) if scorer.uses_tokens else None
        self.importance = None
        if isinstance(scorer, Fused):
            self.importance = ZeroLinear(backbone.width, 1, _WORD_WEIGHT_LR_MULTIPLIER, bias=False)
            self.register_buffer("strength", torch.zeros(()))

    def forward(self, states: Ragged) -> Encoding:
        vectors, tokens = self.head(states.last()), self._tokens(self.words(states))
        return Encoding(self.hubness(self.rotation(vectors)), tokens and tokens.map(self.rotation))

    def _tokens(self, words: Ragged) -> Ragged | None:
        if self.word_head is None or self.importance is None:
            return words.map(self.word_head) if self.word_head else None
        padding = words.padding
        logits = padding.pad(self.importance(F.normalize(words.values, dim=1)))
        weights = padding.unpad(logits.masked_fill(~padding.mask[..., None], -torch.inf).softmax(1))
        total = _WORD_WEIGHTS_IN_TRAINING if self.training else self.strength
        return words.with_values(total * weights * self.word_head(words.values))


class ZeroLinear(nn.Linear):
    """A linear layer that starts at zero. Its output is scaled, which under Adam multiplies its learning rate."""

    def __init__(self, inputs: int, outputs: int, lr_multiplier: float, *, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        self.lr_multiplier = lr_multiplier
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, states: Tensor) -> Tensor:
        return self.lr_multiplier * super().forward(states).float()


class Residual(ZeroLinear):
    """Adds a linear correction to vectors, [items, width], which it normalises before and after."""

    def __init__(self, width: int, lr_multiplier: float = 1.0) -> None:
        super().__init__(width, width, lr_multiplier)

    def forward(self, states: Tensor) -> Tensor:
        states = F.normalize(states, dim=1)
        return F.normalize(states + super().forward(states), dim=1)


def _tuned_image(name: str, tuning: Tuning) -> ImageBackbone:
    from tern.backbones.tuned_image import TunedClip, TunedSiglip  # slow to import

    return (TunedClip if model_type(name) == "clip" else TunedSiglip)(name, tuning)


def _hubness(settings: HeadSettings, width: int, *, of_images: bool) -> Hubness:
    return (FoldedHubness if settings.cosine_scale else Hubness)(settings, width, of_images=of_images)


def _ask_for_parts(backbone: nn.Module, scorer: Scorer) -> None:
    if isinstance(backbone, Tuned):
        backbone.gives_parts = scorer.uses_tokens


def _evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    return [items[place] for place in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]
