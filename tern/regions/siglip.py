"""Overlapping windows of SigLIP's patches, each pooled by the model's own attention head."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor, Siglip2VisionModel, SiglipVisionModel

from tern.data.regions import Regions
from tern.pretrained import load_pretrained
from tern.regions.last_batch import LastBatch
from tern.regions.windows import coverage, windows


class _Seen(NamedTuple):
    patches: Tensor  # [rows * columns, width]
    grid: tuple[int, int]  # rows, columns
    whole: Tensor  # [width]


class WindowRegions:
    """The head that pools the whole image pools each window too, so regions lie in the space of SigLIP's texts.

    `keeps_shape` is for the NaFlex models, whose grid follows the photo.
    """

    def __init__(self, name: str, device: torch.device, *, keeps_shape: bool) -> None:
        self.processor, self.keeps_shape = load_pretrained(AutoImageProcessor, name), keeps_shape
        kind = Siglip2VisionModel if keeps_shape else SiglipVisionModel
        self.model = load_pretrained(kind, name, dtype=torch.float32).to(device).eval()
        self._see = LastBatch(self._run)

    def __call__(self, photos: Sequence[Image.Image]) -> list[Regions]:
        return self.describe(photos, [windows(*seen.grid).numpy() for seen in self._see(photos)])

    @torch.inference_mode()
    def describe(self, photos: Sequence[Image.Image], boxes: Sequence[np.ndarray]) -> list[Regions]:
        """The regions in any boxes, [boxes, 4] for each photo."""
        return [
            Regions(
                self.pool(seen.patches, seen.grid, torch.from_numpy(own).float()).cpu().numpy(),
                own,
                seen.whole.cpu().numpy(),
            )
            for seen, own in zip(self._see(photos), boxes, strict=True)
        ]

    @torch.inference_mode()
    def _run(self, photos: Sequence[Image.Image]) -> list[_Seen]:
        inputs = self.processor(images=list(photos), return_tensors="pt")
        if self.keeps_shape:
            grids = inputs.spatial_shapes.tolist()
        else:
            grids = [[self.model.config.image_size // self.model.config.patch_size] * 2] * len(photos)
        output = self.model(**inputs.to(self.model.device))
        return [
            _Seen(patches[: rows * columns], (rows, columns), whole)
            for patches, (rows, columns), whole in zip(
                output.last_hidden_state, grids, output.pooler_output, strict=True
            )
        ]

    def pool(self, patches: Tensor, grid: tuple[int, int], boxes: Tensor) -> Tensor:
        """[boxes, width], with one probe a box. It attends to each patch in proportion to the share in the box."""
        if not len(boxes):
            return patches[:0]
        head, patches = self.model.head, patches[None]
        mask = coverage(boxes, *grid).log().to(patches.device)
        probes = head.probe.expand(1, len(boxes), -1)
        pooled = head.attention(probes, patches, patches, attn_mask=mask, need_weights=False)[0][0]
        return pooled + head.mlp(head.layernorm(pooled))
