"""Overlapping windows of SigLIP's patches, each pooled by the model's own attention head."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor, SiglipVisionModel

from tern.data.regions import Regions
from tern.pretrained import load_pretrained

_WINDOWS_A_SIDE = 6


class WindowRegions:
    """The head that pools the whole image pools each window too, so regions lie in the space of SigLIP's texts."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.processor = load_pretrained(AutoImageProcessor, name)
        self.model = load_pretrained(SiglipVisionModel, name, dtype=torch.float32).to(device).eval()
        inside, boxes = windows(self.model.config.image_size // self.model.config.patch_size)
        self.outside, self.boxes = ~inside.to(device), boxes.numpy()

    @torch.inference_mode()
    def __call__(self, photos: Sequence[Image.Image]) -> list[Regions]:
        pixels = self.processor(images=list(photos), return_tensors="pt").pixel_values
        output = self.model(pixel_values=pixels.to(self.model.device))
        features, wholes = self._pool(output.last_hidden_state).cpu(), output.pooler_output.cpu()
        return [Regions(own.numpy(), self.boxes, whole.numpy()) for own, whole in zip(features, wholes, strict=True)]

    def _pool(self, patches: Tensor) -> Tensor:
        """[photos, patches, width] -> [photos, windows, width], with one masked probe per window."""
        head = self.model.head
        probes = head.probe.expand(len(patches), len(self.outside), -1)
        pooled, _ = head.attention(probes, patches, patches, attn_mask=self.outside, need_weights=False)
        return pooled + head.mlp(head.layernorm(pooled))


def windows(side: int) -> tuple[Tensor, Tensor]:
    """Lay 6 x 6 half-overlapping windows over side x side patches, row by row.

    Returns which patches each holds, [36, side * side], and their boxes, [36, 4].
    """
    cuts = torch.linspace(0, side, _WINDOWS_A_SIDE + 2)
    starts, ends = (cuts[:-2] + 1e-3).floor(), (cuts[2:] - 1e-3).ceil()
    (y1, x1), (y2, x2) = (torch.cartesian_prod(edges, edges).T[..., None] for edges in (starts, ends))
    rows, columns = torch.cartesian_prod(torch.arange(side), torch.arange(side)).T
    inside = (y1 <= rows) & (rows < y2) & (x1 <= columns) & (columns < x2)
    return inside, torch.cat([x1, y1, x2, y2], dim=1) / side
