"""The preprocessing of transformers' CLIP and SigLIP processors, in two steps.

A resize turns a photo into uint8 pixels on the CPU. It holds only a few numbers, so that it can be sent to a worker
process. `Normalize` turns those pixels into floats on the model's device, so that a quarter of the bytes travel there.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from tern.errors import TernError

# The largest difference from the processor's own pixels, in levels of 255. Pillow would round otherwise.
_TOLERANCE = 3
# Scaling a photo down before its resize changes its vector slightly, so it is done only to a very large one.
REDUCING_GAP = 3


@dataclass(frozen=True)
class FixedResize:
    """Resizes a photo, and crops its centre, for a model that takes one size. Sizes are (height, width)."""

    size: tuple[int, int] | int | None  # a number is the shorter side's length, and None leaves the size as it is
    resample: Image.Resampling
    crop: tuple[int, int] | None = None

    @classmethod
    def of(cls, processor: Any) -> Self:
        size = None
        if processor.do_resize:
            size = processor.size.get("shortest_edge") or (processor.size["height"], processor.size["width"])
        crop = (processor.crop_size["height"], processor.crop_size["width"]) if processor.do_center_crop else None
        return cls(size, Image.Resampling(processor.resample), crop)

    def __call__(self, photo: Image.Image) -> dict[str, Tensor]:
        """Gives "pixels", uint8 [height, width, 3], and "seen", [2]: see `seen_fraction`."""
        height, width = photo.height, photo.width
        if isinstance(self.size, int):
            height, width = (self.size * side // min(photo.size) for side in (height, width))
        elif self.size is not None:
            height, width = self.size
        pixels = _resized(photo, height, width, self.resample)
        if self.crop is not None:
            pixels = _centre(pixels, *self.crop)
        return {"pixels": pixels, "seen": self.seen_fraction(torch.tensor(photo.size))}

    def seen_fraction(self, photo_size: Tensor) -> Tensor:
        """A photo's width and height, [..., 2] -> the fraction of each that is left after the crop, [..., 2]."""
        if self.crop is None:
            return torch.ones_like(photo_size, dtype=torch.float32)
        resized = photo_size.float()
        if isinstance(self.size, int):
            resized = self.size * resized / resized.amin(-1, keepdim=True)
        elif self.size is not None:
            resized = torch.tensor(self.size[::-1]).expand_as(resized)
        return torch.tensor(self.crop[::-1]) / resized


@dataclass(frozen=True)
class NaflexResize:
    """Resizes a photo to as many whole patches as NaFlex SigLIP 2 takes, at about the photo's own aspect ratio."""

    patch_size: int
    max_patches: int
    resample: Image.Resampling

    @classmethod
    def of(cls, processor: Any) -> Self:
        return cls(processor.patch_size, processor.max_num_patches, Image.Resampling(processor.resample))

    def __call__(self, photo: Image.Image) -> dict[str, Tensor]:
        """Gives "pixels", uint8 [patches, values of a patch], padded to `max_patches`, and "grid": rows and columns."""
        from transformers.models.siglip2.image_processing_siglip2 import get_image_size_for_max_num_patches

        side = self.patch_size
        height, width = get_image_size_for_max_num_patches(photo.height, photo.width, side, self.max_patches)
        rows, columns = height // side, width // side
        pixels = _resized(photo, height, width, self.resample)
        patches = pixels.reshape(rows, side, columns, side * 3).transpose(1, 2).reshape(rows * columns, -1)
        padded = F.pad(patches, (0, 0, 0, self.max_patches - len(patches)))
        return {"pixels": padded, "grid": torch.tensor([rows, columns])}


class Normalize(nn.Module):
    """Pixels from 0 to 255, [..., 3] -> (pixels - mean) / deviation, in fp32. Both are on that scale of 255 too."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("deviation", deviation, persistent=False)

    @classmethod
    def of(cls, processor: Any) -> Self:
        scale = 1 / processor.rescale_factor if processor.do_rescale else 1.0
        mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        return cls(torch.tensor(mean) * scale, torch.tensor(deviation) * scale)

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean).div_(self.deviation)

    def extra_repr(self) -> str:
        return f"mean={self.mean.tolist()}, deviation={self.deviation.tolist()}"


def fixed_size_transforms(name: str, processor: Any, sides: Sequence[int]) -> tuple[FixedResize, Normalize]:
    """The two steps for the model `name`, whose input's height and width must be among `sides`.

    They are tried on one photo, and the model is refused if its processor gives other pixels.
    """
    side = sides[0]
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8))
    photo = photo.resize((2 * side + 3, side + 5))
    try:
        resize, normalize = FixedResize.of(processor), Normalize.of(processor)
        found = normalize(resize(photo)["pixels"])
        expected = processor(images=photo, return_tensors="pt").pixel_values[0].permute(1, 2, 0)
        is_same = found.shape == expected.shape and all(length in sides for length in found.shape[:2])
        is_same = is_same and bool(((found - expected) * normalize.deviation).abs().max() < _TOLERANCE)
    except (AttributeError, KeyError, NotImplementedError, TypeError, ValueError):
        is_same = False
    if not is_same:
        raise TernError(
            f"Cannot load the model {name!r}: its {type(processor).__name__} must resize a photo, crop its centre or "
            f"both, to the model's {side} x {side} pixels, and then only rescale and normalise it. "
            "Correct its preprocessor_config.json."
        )
    return resize, normalize


def _resized(photo: Image.Image, height: int, width: int, resample: Image.Resampling) -> Tensor:
    """uint8 [height, width, 3]. It uses torchvision, as transformers does: Pillow is slower, and rounds otherwise."""
    from torchvision.transforms.v2.functional import InterpolationMode, resize  # slow to import

    mode = InterpolationMode["NEAREST_EXACT" if resample == Image.Resampling.NEAREST else resample.name]
    pixels = torch.from_numpy(np.array(photo)).permute(2, 0, 1)
    return resize(pixels, [height, width], mode, antialias=True).permute(1, 2, 0)


def _centre(pixels: Tensor, height: int, width: int) -> Tensor:
    """The central [height, width, 3] of the pixels. A side that is too short is padded with black."""
    rows, columns = height - pixels.shape[0], width - pixels.shape[1]  # to add; `pad` crops by a negative number
    top, left = int(rows / 2), int(columns / 2)
    return F.pad(pixels, (0, 0, left, columns - left, top, rows - top))
