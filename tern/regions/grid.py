"""Any vision backbone's feature map, averaged over a grid."""

import math
from collections.abc import Sequence

import numpy as np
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
        # Processors crop, each in its own way, and the grid should cover the whole photo. So photos are squeezed
        # here, to the size and with the colour scaling that the processor gives four plain swatches.
        swatches = [Image.new("RGB", (224, 224), colour) for colour in ("#000", "#f00", "#0f0", "#00f")]
        pixels = load_pretrained(AutoImageProcessor, name)(images=swatches, return_tensors="pt").pixel_values
        height, width = pixels.shape[-2:]
        colours = pixels[:, :, height // 2, width // 2]
        self.size, self.black, self.primaries = (width, height), colours[0], (colours[1:] - colours[0]) / 255

    @torch.inference_mode()
    def __call__(self, photos: Sequence[Image.Image]) -> list[Regions]:
        squeezed = np.stack([np.asarray(photo.resize(self.size, Image.Resampling.BICUBIC)) for photo in photos])
        pixels = (self.black + torch.from_numpy(squeezed).float() @ self.primaries).permute(0, 3, 1, 2)
        maps = _as_map(self.model(pixel_values=pixels.to(self.model.device)).last_hidden_state).cpu()
        side = min(_CELLS_A_SIDE, maps.shape[-1])
        cells = F.adaptive_avg_pool2d(maps, side).flatten(2).mT
        corners = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1)
        boxes = (torch.cat([corners, corners + 1], dim=1) / side).numpy()
        wholes = maps.mean((2, 3))
        return [Regions(own.numpy(), boxes, whole.numpy()) for own, whole in zip(cells, wholes, strict=True)]


def _as_map(states: Tensor) -> Tensor:
    """[photos, width, rows, columns], from that or from a transformer's [photos, tokens, width]."""
    if states.ndim == 4:
        return states
    side = math.isqrt(states.shape[1])  # class and register tokens come first, and are fewer than two rows
    return states[:, -side * side :].mT.unflatten(2, (side, side))
