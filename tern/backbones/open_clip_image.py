"""The image half of an open_clip model: the whole image as it encodes it, and overlapping windows in the same space."""

import logging
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from tern.backbones.image import ImageBackbone
from tern.backbones.open_clip_model import load_open_clip
from tern.backbones.windows import coverage, windows
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.io.photo_workers import InputSize

log = logging.getLogger(__name__)


class OpenClipWindows(ImageBackbone):
    """Each window goes through the head that the whole image takes. Where a head cannot take a part of the image,
    the whole image is the only region."""

    has_boxes = has_whole = True

    def __init__(self, name: str) -> None:
        super().__init__()
        model, self.transform = load_open_clip(name)
        self.model = model.visual
        blank = self.transform(Image.new("RGB", (64, 64)))[None]
        self.size = torch.tensor([blank.shape[3], blank.shape[2]])
        self.input_size = InputSize(blank.shape[3], blank.shape[2])
        self.grid = self._find_grid(blank)
        if self.grid is None:
            log.warning("The image tower of %s cannot pool a part of a photo, so each photo is one region.", name)
        self.boxes = windows(*self.grid) if self.grid else torch.tensor([[0.0, 0.0, 1.0, 1.0]])
        self.width = self._encode(blank)[0].shape[1]

    def preprocess(self, photo: Image.Image) -> dict[str, Tensor]:
        """The boxes are fractions of the whole photo, which the model sees squeezed, cropped or padded."""
        scales, mode = self.size / torch.tensor(photo.size), self.model.preprocess_cfg["resize_mode"]
        seen = scales / {"squash": scales, "shortest": scales.max(), "longest": scales.min()}[mode]
        return {"pixels": self.transform(photo), "boxes": (0.5 + (self.boxes - 0.5) * seen.repeat(2)).clamp(0, 1)}

    def forward(self, photos: Sequence[dict[str, Tensor]]) -> ImageBatch:
        whole, regions = self._encode(torch.stack([photo["pixels"] for photo in photos]))
        return ImageBatch(Ragged.of(regions), Ragged.of([photo["boxes"] for photo in photos]), whole)

    def _find_grid(self, blank: Tensor) -> tuple[int, int] | None:
        """The rows and columns of patches, if windows of them can be pooled."""
        if not hasattr(self.model, "trunk"):
            return self.model.grid_size if getattr(self.model, "attn_pool", True) is None else None
        trunk = self.model.trunk
        states = trunk.forward_features(blank)
        if states.ndim == 4:
            (rows, columns), is_known = states.shape[2:], states.shape[1] == trunk.num_features
        else:
            rows, columns = getattr(getattr(trunk, "patch_embed", None), "grid_size", None) or (0, 0)
            is_known = states.shape[1] == rows * columns + getattr(trunk, "num_prefix_tokens", 0)
        if not is_known:
            return None
        try:
            self._pool_in_timm(states, (rows, columns), windows(rows, columns)[0])
        except RuntimeError:  # a head with a position for each patch needs them all
            return None
        return rows, columns

    def _encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """[photos, 3, height, width] -> the whole images, [photos, width], and regions, [photos, regions, width]."""
        model = self.model
        if self.grid is None:
            output = model(pixels)
            whole = output["pooled"] if isinstance(output, dict) else output[0] if isinstance(output, tuple) else output
            return whole, whole[:, None]
        if hasattr(model, "trunk"):
            states = model.trunk.forward_features(pixels)
            regions = [self._pool_in_timm(states, self.grid, box) for box in self.boxes]
            return model.head(model.trunk.forward_head(states)), torch.stack(regions, dim=1)
        output = model.forward_intermediates(pixels, indices=1, output_fmt="NLC")
        means = F.normalize(coverage(self.boxes, *self.grid), p=1).to(pixels.device)
        return output["image_features"], model.ln_post(means @ output["image_intermediates"][0]) @ model.proj

    def _pool_in_timm(self, states: Tensor, grid: Sequence[int], box: Tensor) -> Tensor:
        """[photos, channels, rows, columns] or [photos, tokens, channels] states -> [photos, width] of one window."""
        (rows, columns), trunk = grid, self.model.trunk
        left, top, right, bottom = (box * torch.tensor([columns, rows] * 2)).round().int().tolist()
        if states.ndim == 4:
            return self.model.head(trunk.forward_head(states[:, :, top:bottom, left:right]))
        patches = states[:, -rows * columns :].unflatten(1, (rows, columns))[:, top:bottom, left:right].flatten(1, 2)
        # The window's mean stands in for a class token, which speaks for the whole image.
        leading = patches.mean(1, keepdim=True).expand(-1, states.shape[1] - rows * columns, -1)
        return self.model.head(trunk.forward_head(torch.cat([leading, patches], dim=1)))
