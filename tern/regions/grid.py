"""Any vision backbone's feature map, averaged over a grid."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor, AutoModel

from tern.data.regions import Regions
from tern.errors import TernError
from tern.pretrained import load_pretrained

_CELLS_A_SIDE = 6


class GridRegions:
    """6 x 6 cells, or the backbone's own cells where it has fewer. The whole image is the map's mean."""

    def __init__(self, name: str, device: torch.device) -> None:
        model = load_pretrained(AutoModel, name, dtype=torch.float32)
        self.model = getattr(model, "vision_model", model).to(device).eval()
        if self.model.main_input_name != "pixel_values":
            raise TernError(f"{name} is not a vision model. Use siglip2, detr or a vision backbone's name.")
        self.processor = load_pretrained(AutoImageProcessor, name)
        *_, height, width = self._prepare([Image.new("RGB", (224, 224))]).shape
        self.size = (width, height)

    @torch.inference_mode()
    def __call__(self, photos: Sequence[Image.Image]) -> list[Regions]:
        # Squeezed rather than cropped, so that the grid covers the whole photo.
        squeezed = [photo.resize(self.size, Image.Resampling.BICUBIC) for photo in photos]
        pixels = self._prepare(squeezed, do_resize=False, do_center_crop=False)
        maps = _as_map(self.model(pixel_values=pixels.to(self.model.device)).last_hidden_state).cpu()
        side = min(_CELLS_A_SIDE, maps.shape[-1])
        cells = F.adaptive_avg_pool2d(maps, side).flatten(2).mT
        corners = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1)
        boxes = (torch.cat([corners, corners + 1], dim=1) / side).numpy()
        wholes = maps.mean((2, 3))
        return [Regions(own.numpy(), boxes, whole.numpy()) for own, whole in zip(cells, wholes, strict=True)]

    def _prepare(self, photos: list[Image.Image], **options: bool) -> Tensor:
        return self.processor(images=photos, return_tensors="pt", **options).pixel_values


def _as_map(states: Tensor) -> Tensor:
    """[photos, width, rows, columns], from that or from a transformer's [photos, tokens, width]."""
    if states.ndim == 4:
        return states
    side = math.isqrt(states.shape[1])  # class and register tokens come first, and are fewer than two rows
    return states[:, -side * side :].mT.unflatten(2, (side, side))
