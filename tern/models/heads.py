"""The architecture of `experiment=siglip2` and `finetune`, which adapts a pretrained CLIP or SigLIP model.

It trains small heads on that model, or the model's own last blocks, or both. Before training, the scores are exactly
the pretrained model's.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from tern.backbones.halves import is_dual_encoder, text_half, tuned_image_half
from tern.backbones.image import ImageBackbone
from tern.backbones.text import TextBackbone
from tern.backbones.tuning import Tuning, is_lora_input_factor, is_tuned
from tern.backbones.weights import extractor_source
from tern.data.collection import Collection
from tern.data.regions import READY_FEATURES
from tern.data.store import FeatureSpec
from tern.errors import TernError
from tern.models.architecture import Architecture
from tern.models.dual_encoder import DualEncoder, EncodeImages
from tern.models.head_scorers import Fused, HeadCosine
from tern.models.head_towers import ImageHeads, Residual, TextHeads
from tern.models.hubness import HubnessCorrection, MeanShiftCorrection
from tern.models.inference import encode_captions
from tern.models.rotation import Rotation, ordered_basis
from tern.models.scorer import Scorer
from tern.models.settings import HeadSettings
from tern.models.towers import ImageTower, TextTower
from tern.runtime.distributed import from_leader

T = TypeVar("T")

_PAIRS_FOR_A_ROTATION = 8192


class Heads(Architecture):
    """Both backbones are the halves of the pretrained model that `features` names."""

    def __init__(self, features: FeatureSpec, text_files: str | None, **settings: Any) -> None:
        super().__init__(features, text_files)
        self.settings = HeadSettings.of(settings, "model")
        self.name = extractor_source(features)
        if self.name == READY_FEATURES or not is_dual_encoder(self.name):
            raise TernError(
                f"This experiment starts from a CLIP or SigLIP model, and not from {features}. Give such a "
                "model.pretrained, or prepare a store with the extractor siglip2, or train with experiment=small."
            )
        image_layers = self.settings.unfrozen_image_layers
        self.text_tuning = self._tuning_of(self.settings.unfrozen_layers)
        self.image_tuning = self.text_tuning if image_layers is None else self._tuning_of(image_layers)

    @property
    def word_weight(self) -> float:
        """The weight of the late-interaction term, relative to the cosine of the single vectors."""
        return self.settings.word_weight

    def scorer(self) -> Scorer:
        return Fused() if self.settings.pooling == "fused" else HeadCosine()

    def image_backbone(self) -> ImageBackbone:
        if self.image_tuning is None:
            return super().image_backbone()
        return tuned_image_half(self.name, self.image_tuning, self.features, only_encodes=self.only_encodes)

    def text_backbone(self) -> TextBackbone:
        return text_half(self.name, self.text_tuning, only_encodes=self.only_encodes)

    def image_tower(self, backbone: ImageBackbone, scorer: Scorer) -> ImageTower:
        if is_tuned(backbone):
            backbone.gives_tokens = scorer.uses_tokens
        return ImageHeads(backbone, scorer, self.image_hubness(backbone.width), self.settings)

    def text_tower(self, backbone: TextBackbone, scorer: Scorer) -> TextTower:
        if is_tuned(backbone):
            backbone.gives_tokens = scorer.uses_tokens
        return TextHeads(backbone, scorer, self.text_hubness(backbone.width), self.settings)

    def image_hubness(self, width: int) -> nn.Module:
        return MeanShiftCorrection(self.settings, width) if self.settings.hubness else nn.Identity()

    def text_hubness(self, width: int) -> nn.Module:
        return MeanShiftCorrection(self.settings, width) if self.settings.hubness else nn.Identity()

    def assemble(self, image: ImageTower, text: TextTower, scorer: Scorer) -> DualEncoder:
        return HeadsModel(image, text, scorer, self)

    def _tuning_of(self, layers: int | Literal["all"]) -> Tuning | None:
        settings = self.settings
        if layers or settings.unfrozen_projections:
            return Tuning(layers, settings.lora_rank, settings.unfrozen_projections)
        return None


class HeadsModel(DualEncoder):
    """The model that `Heads` builds. Either tower may be a custom one, which calibration then leaves unchanged."""

    is_pretrained = True

    def __init__(self, image: ImageTower, text: TextTower, scorer: Scorer, architecture: Heads) -> None:
        super().__init__(image, text, scorer, architecture.features)
        self.architecture = architecture
        self.needs_calibration = bool(architecture.settings.hubness) or isinstance(scorer, Fused)

    @torch.no_grad()
    def calibrate(self, training: Collection, encode_images: EncodeImages) -> None:
        """Turn on the late-interaction term, and fit the hubness corrections to a sample of the training data."""
        if isinstance(self.text, TextHeads) and self.text.importance is not None:
            self.text.strength.fill_(self.architecture.word_weight)
        settings = self.architecture.settings
        corrections = self._hubness_corrections()
        if not corrections or not settings.hubness:
            return
        for correction in corrections.values():
            correction.reset()
        sample = replace(training, images=tuple(_evenly_spaced(training.images, settings.remembered)))
        images = torch.cat([encoding.vectors for encoding in encode_images(sample)])
        captions = _evenly_spaced(training.captions, settings.remembered)
        texts = torch.cat([encoding.vectors for encoding in encode_captions(self, captions)])
        if "image" in corrections:
            corrections["image"].fit(queries=texts, items=images)
        if "text" in corrections:
            corrections["text"].fit(queries=images, items=texts)

    @torch.no_grad()
    def order_dimensions(self, training: Collection, encode_images: EncodeImages) -> None:
        """Fit both towers' rotation to a sample of the training pairs."""
        image, text = self.image, self.text
        if not (isinstance(image, ImageHeads) and isinstance(text, TextHeads) and isinstance(image.rotation, Rotation)):
            return
        if not image.rotation.is_identity:  # inherited through `init_from`, and the prefixes were trained with it
            return
        corrections = self._hubness_corrections().values()
        was_calibrated = any(correction.queries.any() for correction in corrections)
        for correction in corrections:
            correction.reset()

        captioned = [item for item in training.images if item.captions]
        sample = replace(training, images=tuple(_evenly_spaced(captioned, _PAIRS_FOR_A_ROTATION)))
        captions = sample.first_captions(1).captions
        width = image.backbone.width  # excludes any dimensions that the hubness correction appends
        images = torch.cat([encoding.vectors[:, :width] for encoding in encode_images(sample)])
        texts = torch.cat([encoding.vectors[:, :width] for encoding in encode_captions(self, captions)])
        basis = from_leader(partial(ordered_basis, texts, images))
        for tower in (image, text):
            tower.get_buffer("rotation.basis").copy_(basis)
        if was_calibrated:
            self.calibrate(training, encode_images)

    def pretrained_weights(self) -> dict[str, Tensor]:
        """The initial values of all trainable weights that affect the single vectors.

        LoRA's A is left out, because interpolating B alone interpolates the product BA.
        """
        weights: dict[str, Tensor] = {}
        for modality, tower in self._built_in_towers().items():
            if isinstance(tower.head, Residual):
                weights |= Residual(tower.backbone.width).state_dict(prefix=f"{modality}.head.")
        if is_tuned(self.image.backbone):
            weights |= self.architecture.image_backbone().state_dict(prefix="image.backbone.")
        if is_tuned(self.text.backbone):
            weights |= self.architecture.text_backbone().state_dict(prefix="text.backbone.")
        return {
            name: weight
            for name, weight in weights.items()
            if weight.is_floating_point() and not is_lora_input_factor(name)
        }

    def _built_in_towers(self) -> dict[str, ImageHeads | TextHeads]:
        """The towers that the user has not replaced, under "image" and "text"."""
        towers = {"image": self.image, "text": self.text}
        return {modality: tower for modality, tower in towers.items() if isinstance(tower, ImageHeads | TextHeads)}

    def _hubness_corrections(self) -> dict[str, HubnessCorrection]:
        """The corrections of those towers that have one, under "image" and "text"."""
        layers = {modality: tower.hubness for modality, tower in self._built_in_towers().items()}
        return {modality: layer for modality, layer in layers.items() if isinstance(layer, HubnessCorrection)}


def _evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    places = np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    return [items[place] for place in places]
