"""The image half of a CLIP or SigLIP model, with last blocks that train."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tern.backbones.clip import ClipWindows
from tern.backbones.frozen import leave_out_frozen
from tern.backbones.image import ImageBackbone
from tern.backbones.siglip import SiglipWindows, whole_and_windows
from tern.backbones.tuning import Tuned, Tuning
from tern.backbones.windows import windows
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged

Photo = dict[str, Tensor]


class TunedImage(Tuned, ImageBackbone):
    processor: Any
    pixels: str  # their key in a preprocessed photo

    def cut(self, tuning: Tuning, ending: Sequence[nn.Module]) -> None:
        leave_out_frozen(self.requires_grad_(False).train(False))
        super().cut(tuning, ending)

    def forward(self, photos: Sequence[Photo]) -> ImageBatch:
        return self.trained_part(self.frozen_part(photos)) if self.is_training else super().forward(photos)

    @property
    def cached_bytes(self) -> int:
        """For one photo."""
        return 2 * int(self.model.embeddings.position_embedding.weight.numel())

    @torch.no_grad()
    def frozen_part(self, photos: Sequence[Photo]) -> list[Photo]:
        """The photos with `states`, [positions, width], in place of their pixels."""
        with self._precision():
            states = self._through_frozen(self._embed(torch.cat([photo[self.pixels] for photo in photos])))
        rest = ({name: own for name, own in photo.items() if name != self.pixels} for photo in photos)
        return [photo | {"states": own} for photo, own in zip(rest, states, strict=True)]

    def trained_part(self, photos: Sequence[Photo]) -> ImageBatch:
        """Without `gives_parts`, the whole image is its only region."""
        states = torch.stack([photo["states"].float() for photo in photos])
        with self._precision():
            vectors = self._pooled(self._through_trained(states))
        if not self.gives_parts:
            return ImageBatch(Ragged.of(vectors), None, vectors[:, 0])
        return ImageBatch(Ragged.of(vectors[:, 1:]), self._boxes(photos).to(vectors.device), vectors[:, 0])

    def train(self, mode: bool = True) -> "TunedImage":
        """Never with dropout, which these models were not trained with."""
        return super().train(False)

    def _preprocessing(self) -> str:
        return str(self.processor.to_json_string())

    def _embed(self, pixels: Tensor) -> Tensor:
        """[photos, 3, height, width] -> [photos, positions, width]"""
        raise NotImplementedError

    def _pooled(self, states: Tensor) -> Tensor:
        """[photos, positions, width] -> [photos, 1 + windows, width]: the whole image, and then any windows."""
        raise NotImplementedError

    def _boxes(self, photos: Sequence[Photo]) -> Ragged:
        raise NotImplementedError


class TunedSiglip(TunedImage, SiglipWindows):  # type: ignore[misc]  # in training, it gives no patches
    pixels = "pixel_values"

    def __init__(self, name: str, tuning: Tuning) -> None:
        super().__init__(name)
        side = self.model.config.image_size // self.model.config.patch_size
        self.boxes, self.shares = windows(side, side), whole_and_windows((side, side), side**2)[None]
        self.cut(tuning, [self.model.post_layernorm, self.model.head])

    def _embed(self, pixels: Tensor) -> Tensor:
        return self.model.embeddings(pixels)

    def _pooled(self, states: Tensor) -> Tensor:
        return self.pooled(self.model.post_layernorm(states), self.shares if self.gives_parts else self.shares[:, :1])

    def _boxes(self, photos: Sequence[Photo]) -> Ragged:
        return Ragged.of([self.boxes] * len(photos))


class TunedClip(TunedImage, ClipWindows):
    pixels = "pixels"

    def __init__(self, name: str, tuning: Tuning) -> None:
        super().__init__(name)
        self.cut(tuning, [self.model.post_layernorm, self.projection])

    def _embed(self, pixels: Tensor) -> Tensor:
        return self.model.pre_layrnorm(self.model.embeddings(pixels))

    def _pooled(self, states: Tensor) -> Tensor:
        parts = [self.means.to(states.device, non_blocking=True) @ states[:, 1:]] if self.gives_parts else []
        return self.projection(self.model.post_layernorm(torch.cat([states[:, :1], *parts], dim=1)))

    def _boxes(self, photos: Sequence[Photo]) -> Ragged:
        return Ragged.of([photo["boxes"] for photo in photos])
