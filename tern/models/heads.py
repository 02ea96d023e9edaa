"""TERN and TERAN as heads on a CLIP or SigLIP model. Every head starts at zero, and so as that model."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tern.data.batches import ImageBatch
from tern.data.collection import Collection
from tern.data.ragged import Ragged
from tern.data.store import Store
from tern.models.config import HeadsConfig, HeadSettings
from tern.models.hubness import EXTRA_WIDTH, SCALE, Hubness, with_penalty
from tern.models.inference import encode_captions, encode_store
from tern.models.scoring import Encoding, score_all
from tern.models.vision_tower import VisionTower
from tern.models.zero_shot import ZeroShotEncoder
from tern.regions.extractor import Extractor

T = TypeVar("T")


_WORD_PACE, _WEIGHT_PACE = 10.0, 300.0  # words and regions have further to go than the single vectors
_WORDS_IN_TRAINING = SCALE / 2  # so that their hinge asks for twice the single vectors' margin


class ZeroLinear(nn.Linear):
    """Starts at zero. Under Adam it learns `pace` times as fast as the optimiser's rate."""

    def __init__(self, inputs: int, outputs: int, pace: float, *, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        self.pace = pace
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, states: Tensor) -> Tensor:
        return self.pace * super().forward(states).float()


class Residual(ZeroLinear):
    def __init__(self, width: int, pace: float = 1.0) -> None:
        super().__init__(width, width, pace)

    def forward(self, states: Tensor) -> Tensor:
        """[items, width], of any length -> of unit length"""
        states = F.normalize(states.float(), dim=1)
        return F.normalize(states + super().forward(states), dim=1)


class Alignment(nn.Module):
    """The word-region head. A word's length is its weight, and a caption's weights add up to `strength`."""

    strength: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.region_head, self.word_head = Residual(width, _WORD_PACE), Residual(width, _WORD_PACE)
        self.importance = ZeroLinear(width, 1, _WEIGHT_PACE, bias=False)
        self.register_buffer("strength", torch.zeros(()))

    def regions(self, features: Ragged) -> Ragged:
        return features.with_values(self.region_head(features.values))

    def words(self, states: Ragged) -> Ragged:
        padding = states.padding
        logits = padding.pad(self.importance(F.normalize(states.values.float(), dim=1)))
        weights = padding.unpad(logits.masked_fill(~padding.mask[..., None], -torch.inf).softmax(1))
        strength = _WORDS_IN_TRAINING if self.training else self.strength
        return states.with_values(strength * weights * self.word_head(states.values))


class HeadsEncoder(ZeroShotEncoder):
    config: HeadsConfig

    def __init__(self, name: str, settings: HeadSettings) -> None:
        super().__init__(name, settings.unfrozen_layers)
        width = self.features.width
        self.config = HeadsConfig(**asdict(settings), name=name, width=width + EXTRA_WIDTH)
        self.vision = VisionTower(name, settings.unfrozen_layers) if settings.unfrozen_layers else None
        self.image_head, self.text_head = Residual(width), Residual(width)
        self.image_hubness, self.text_hubness = (
            Hubness(settings.hubness, settings.neighbours, settings.remembered, width) for _ in range(2)
        )
        self.alignment = Alignment(width) if settings.aligns else None

    def encode_images(self, images: ImageBatch) -> Encoding:
        if self.vision and images.pixels is not None:
            images = self.vision(images)
        assert images.whole is not None
        vectors = self.image_head(images.whole)
        vectors = with_penalty(vectors, self.image_hubness(vectors), of_images=True)
        return Encoding(vectors, self.alignment.regions(images.features) if self.alignment else None)

    def encode_texts(self, texts: Ragged) -> Encoding:
        states = self.text_backbone(texts) if texts.values.ndim == 1 else texts
        vectors = self.text_head(states.last())
        vectors = with_penalty(vectors, self.text_hubness(vectors), of_images=False)
        tokenizer = self.text_backbone.tokenizer
        words = self.alignment.words(states.trim(tokenizer.leading, tokenizer.trailing)) if self.alignment else None
        return Encoding(vectors, words)

    def score_images(self, queries: Encoding, images: Encoding) -> Tensor:
        """The single vectors' cosine, without the penalties, which are meant for texts."""
        left, right = (Encoding(side.vectors[:, :-EXTRA_WIDTH]) for side in (queries, images))
        return score_all(left, right, "cls") / SCALE

    def calibrate(self, store: Store, training: Collection) -> None:
        """After some training: let the words count, and remember the training data as the heads now encode it."""
        if self.alignment:
            self.alignment.strength.fill_(SCALE * self.config.word_weight)
        most, width = self.config.remembered, self.features.width
        images = replace(training, images=tuple(_spread(training.images, most)))
        captions = _spread(training.captions, most)
        for hubness, queries in (
            (self.text_hubness, encode_store(self, store, images)),
            (self.image_hubness, encode_captions(self, captions)),
        ):
            hubness.remember(F.normalize(torch.cat([part.vectors for part in queries])[:, :width], dim=1))

    def read_images(self, store: Store, rows: np.ndarray, keep: np.ndarray | None = None) -> ImageBatch:
        images = super().read_images(store, rows, keep)
        return self.vision.with_pixels(images, store, rows) if self.vision else images

    def own_extractor(self) -> Extractor | None:
        return self.vision.extractor if self.vision else None

    def pretrained_parameters(self) -> list[nn.Parameter]:
        return [*super().pretrained_parameters(), *(self.vision.parameters() if self.vision else ())]


def _spread(items: Sequence[T], most: int) -> list[T]:
    return [items[place] for place in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]
