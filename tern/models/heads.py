"""Small residual heads on a CLIP or SigLIP model. Their weights start at zero, so training starts from that model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tern.backbones.dual import text_half
from tern.backbones.image import ImageBackbone
from tern.backbones.pretrained import is_dual_encoder, model_type
from tern.backbones.text import TextBackbone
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
from tern.models.hubness import SCALE, Hubness, PenalisedCosine, with_penalty, without_penalty
from tern.models.inference import encode_captions, encode_store
from tern.models.maxsim import MaxSim
from tern.models.scorer import Scorer
from tern.models.settings import HeadSettings
from tern.models.towers import ImageTower, TextTower

T = TypeVar("T")

# Words and regions were not pretrained to match, so their heads have further to go than those of the single vectors.
_TOKEN_LR_MULTIPLIER, _WORD_WEIGHT_LR_MULTIPLIER = 10.0, 300.0
_WORD_WEIGHTS_IN_TRAINING = SCALE / 2  # their sum: half the vectors' scale, which doubles their margin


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

    def scorer(self) -> Scorer:
        return Fused() if self.settings.pooling == "fused" else PenalisedCosine()

    def image_backbone(self) -> ImageBackbone:
        if not self.settings.unfrozen_layers:
            return super().image_backbone()
        from tern.backbones.siglip import SiglipWindows  # slow to import

        if model_type(self.name) != "siglip":
            raise TernError(f"Only a SigLIP of a fixed image size can be unfrozen, and {self.name} is not one.")
        return SiglipWindows(self.name, self.settings.unfrozen_layers)

    def text_backbone(self) -> TextBackbone:
        return text_half(self.name, self.settings.unfrozen_layers)

    def image_tower(self, backbone: ImageBackbone, scorer: Scorer) -> ImageTower:
        return ImageHeads(backbone, self.settings, scorer)

    def text_tower(self, backbone: TextBackbone, scorer: Scorer) -> TextTower:
        return TextHeads(backbone, self.settings, scorer)

    def calibrate(self, model: DualEncoder, store: Store, training: Collection) -> None:
        """Switch on the words' share of the score, and give the hubness penalties the training data to compare with."""
        most = self.settings.remembered
        if isinstance(model.text, TextHeads):
            if model.text.importance is not None:
                model.text.strength.fill_(SCALE * self.settings.word_weight)
            images = encode_store(model, store, replace(training, images=tuple(_evenly_spaced(training.images, most))))
            model.text.hubness.remember(without_penalty(torch.cat([part.vectors for part in images])))
        if isinstance(model.image, ImageHeads):
            captions = encode_captions(model, _evenly_spaced(training.captions, most))
            model.image.hubness.remember(without_penalty(torch.cat([part.vectors for part in captions])))


class Fused(PenalisedCosine):
    """The single vectors' score, plus each word's best cosine with a region, times the word's weight."""

    uses_tokens = True

    def __init__(self) -> None:
        super().__init__()
        self.of_vectors, self.of_words = PenalisedCosine(), MaxSim("MrSw")

    def forward(self, captions: Encoding, images: Encoding) -> Tensor:
        return self.of_vectors(captions, images) + self.of_words(captions, images)

    def terms(self) -> list[Scorer]:
        """Each learns to rank alone. Trained on their sum, the words measured worse on validation."""
        return [self.of_vectors, self.of_words]


class ImageHeads(ImageTower):
    keeps_regions = True

    def __init__(self, backbone: ImageBackbone, settings: HeadSettings, scorer: Scorer) -> None:
        super().__init__(backbone)
        self.head, self.hubness = Residual(backbone.width), Hubness(settings, backbone.width)
        self.region_head = Residual(backbone.width, _TOKEN_LR_MULTIPLIER) if scorer.uses_tokens else None

    def forward(self, regions: ImageBatch) -> Encoding:
        vectors, tokens = self.head(regions.whole), regions.features.map(self.region_head) if self.region_head else None
        return Encoding(with_penalty(vectors, self.hubness(vectors), of_images=True), tokens)


class TextHeads(TextTower):
    """For the `Fused` scorer, a word's length is its learnt weight, and a caption's weights add up to `strength`."""

    keeps_words = True
    strength: Tensor

    def __init__(self, backbone: TextBackbone, settings: HeadSettings, scorer: Scorer) -> None:
        super().__init__(backbone)
        self.head, self.hubness = Residual(backbone.width), Hubness(settings, backbone.width)
        self.word_head = Residual(backbone.width, _TOKEN_LR_MULTIPLIER) if scorer.uses_tokens else None
        self.importance = None
        if isinstance(scorer, Fused):
            self.importance = ZeroLinear(backbone.width, 1, _WORD_WEIGHT_LR_MULTIPLIER, bias=False)
            self.register_buffer("strength", torch.zeros(()))

    def forward(self, states: Ragged) -> Encoding:
        vectors = self.head(states.last())
        return Encoding(with_penalty(vectors, self.hubness(vectors), of_images=False), self._tokens(self.words(states)))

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


def _evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    return [items[place] for place in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]
