"""The image half of an open_clip model: the whole image's embedding, and overlapping windows in the same space."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from tern.backbones.image import ImageBackbone
from tern.backbones.open_clip.loading import load_open_clip
from tern.backbones.transforms import REDUCING_GAP, Normalize
from tern.backbones.windows import boxes_in_photos, coverage, windows
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.io.photo_workers import InputSize

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _OpenClipResize:
    """The steps of open_clip's transform that work on a Pillow image. They stretch, crop or pad it, as `mode` says."""

    steps: Sequence[Callable[[Image.Image], Image.Image]]
    mode: str

    def __call__(self, photo: Image.Image) -> dict[str, Tensor]:
        """Gives "pixels", uint8 [height, width, 3], and "seen", [2]: how much of the photo's sides they show."""
        resized = photo
        for step in self.steps:
            resized = step(resized)
        scales_to_fill = torch.tensor(resized.size) / torch.tensor(photo.size)
        scales_by_mode = {"squash": scales_to_fill, "shortest": scales_to_fill.max(), "longest": scales_to_fill.min()}
        return {"pixels": torch.from_numpy(np.array(resized)), "seen": scales_to_fill / scales_by_mode[self.mode]}


class OpenClipWindows(ImageBackbone):
    """Pools each window of patches with the same head as the whole image.

    The network is open_clip's own vision transformer, or a timm model, which open_clip calls a `trunk`. If the head
    cannot pool a part of the image, the whole image is the only region.
    """

    has_boxes = True
    has_whole = True

    def __init__(self, name: str) -> None:
        super().__init__()
        model, transform = load_open_clip(name)
        self.model = model.visual
        *resizing, _to_tensor, normalize = transform.transforms
        self.photo_transform = _OpenClipResize(resizing, self.model.preprocess_cfg["resize_mode"])
        self.normalize = Normalize(255 * torch.tensor(normalize.mean), 255 * torch.tensor(normalize.std))
        blank = self._normalized([self.preprocess(Image.new("RGB", (64, 64)))])
        height, width = blank.shape[2:]
        self.input_size = InputSize(width, height, reducing_gap=REDUCING_GAP)
        self.grid = self._find_grid(blank)
        if self.grid is None:
            log.warning("The image tower of %s cannot pool a part of a photo, so each photo is one region.", name)
            self.boxes = torch.tensor([[0.0, 0.0, 1.0, 1.0]])
        else:
            self.boxes = windows(*self.grid)
        whole, _ = self._encode(blank)
        self.width = whole.shape[1]

    def forward(self, photos: Sequence[dict[str, Tensor]]) -> ImageBatch:
        whole, regions = self._encode(self._normalized(photos))
        boxes = boxes_in_photos(self.boxes, torch.stack([photo["seen"] for photo in photos]))
        return ImageBatch(Ragged.of(regions), Ragged.of(boxes), whole)

    def _normalized(self, photos: Sequence[dict[str, Tensor]]) -> Tensor:
        """[photos, 3, height, width], in fp32."""
        return self.normalize(torch.stack([photo["pixels"] for photo in photos])).permute(0, 3, 1, 2).contiguous()

    def _find_grid(self, blank: Tensor) -> tuple[int, int] | None:
        """The rows and columns of patches, if windows of them can be pooled."""
        if not hasattr(self.model, "trunk"):
            is_plain_transformer = hasattr(self.model, "attn_pool") and self.model.attn_pool is None
            return self.model.grid_size if is_plain_transformer else None
        trunk = self.model.trunk
        states = trunk.forward_features(blank)
        if states.ndim == 4:
            rows, columns = states.shape[2:]
            layout_is_known = states.shape[1] == trunk.num_features
        else:
            patch_embedding = getattr(trunk, "patch_embed", None)
            rows, columns = getattr(patch_embedding, "grid_size", None) or (0, 0)
            layout_is_known = states.shape[1] == rows * columns + getattr(trunk, "num_prefix_tokens", 0)
        if not layout_is_known:
            return None
        try:
            self._pool_in_timm(states, (rows, columns), windows(rows, columns)[0])
        except RuntimeError:  # a head with a position embedding for each patch needs the full grid
            return None
        return rows, columns

    def _encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """[photos, 3, height, width] -> the whole images, [photos, width], and regions, [photos, regions, width]."""
        model = self.model
        if self.grid is None:
            whole = model(pixels)
            if isinstance(whole, dict):
                whole = whole["pooled"]
            elif isinstance(whole, tuple):
                whole = whole[0]
            return whole, whole[:, None]
        if hasattr(model, "trunk"):
            states = model.trunk.forward_features(pixels)
            regions = [self._pool_in_timm(states, self.grid, box) for box in self.boxes]
            return model.head(model.trunk.forward_head(states)), torch.stack(regions, dim=1)
        output = model.forward_intermediates(pixels, indices=1, output_fmt="NLC")
        window_means = F.normalize(coverage(self.boxes, *self.grid), p=1).to(pixels.device)
        return output["image_features"], model.ln_post(window_means @ output["image_intermediates"][0]) @ model.proj

    def _pool_in_timm(self, states: Tensor, grid: tuple[int, int], box: Tensor) -> Tensor:
        """[photos, channels, rows, columns] or [photos, tokens, channels] states -> [photos, width] of one window."""
        rows, columns = grid
        left, top, right, bottom = (box * torch.tensor([columns, rows, columns, rows])).round().int().tolist()
        if states.ndim == 4:
            window = states[:, :, top:bottom, left:right]
        else:
            all_patches = states[:, -rows * columns :].unflatten(1, grid)
            patches = all_patches[:, top:bottom, left:right].flatten(1, 2)
            # The window's mean replaces any class token, since that represents the whole image.
            prefix_tokens = patches.mean(1, keepdim=True).expand(-1, states.shape[1] - rows * columns, -1)
            window = torch.cat([prefix_tokens, patches], dim=1)
        return self.model.head(self.model.trunk.forward_head(window))
