"""Image preprocessing in plain tensor operations, so that an exported ONNX graph can take a decoded photo as it is.

The resizing gives exactly the same pixels as Pillow or torchvision. ONNX's Resize operator rounds differently, and an
error of one intensity level in a fifth of the pixels moves SigLIP 2's regions by 1e-2.
"""

from collections.abc import Callable

import PIL
import torch
from PIL import Image
from torch import Tensor

from tern.backbones.image import TraceablePreprocess
from tern.backbones.transforms import FixedResize

# The fractional bits of Pillow's fixed-point weights. torchvision uses the most with which every weight fits an int16.
_PILLOW_BITS = 22
# From version 13, Pillow resizes vertically first if a photo loses far more rows than columns.
_PILLOW_MAY_START_VERTICALLY = int(PIL.__version__.partition(".")[0]) >= 13


def _triangle(distances: Tensor) -> Tensor:
    return (1 - distances).clamp(min=0)


def _cubic(distances: Tensor) -> Tensor:
    """Keys' cubic convolution kernel, with a = -0.5."""
    near = (1.5 * distances - 2.5) * distances * distances + 1
    far = -0.5 * (((distances - 5) * distances + 8) * distances - 4)
    return torch.where(distances < 1, near, far * (distances < 2))


FILTERS = {Image.Resampling.BILINEAR: _triangle, Image.Resampling.BICUBIC: _cubic}


def traceable_resize(transform: FixedResize) -> TraceablePreprocess | None:
    """`transform` in tensor operations, or None if its filter is not one of `FILTERS`."""

    def preprocess(photo: Tensor) -> dict[str, Tensor]:
        height, width = photo.shape[:2]
        seen = transform.seen_fraction(torch.stack([torch.scalar_tensor(width), torch.scalar_tensor(height)]))
        if isinstance(transform.size, int):
            height, width = (transform.size * side // torch.sym_min(*photo.shape[:2]) for side in (height, width))
        elif transform.size is not None:
            height, width = transform.size
        pixels = resize(photo, height, width, transform.resample, torch.tensor(False)).permute(1, 2, 0)
        if transform.crop is not None:
            pixels = _crop_centre(_crop_centre(pixels, 0, transform.crop[0]), 1, transform.crop[1])
        return {"pixels": pixels, "seen": seen}

    return preprocess if transform.resample in FILTERS else None


def resize(photo: Tensor, height: int, width: int, resample: Image.Resampling, as_pillow: Tensor) -> Tensor:
    """Resize with antialiasing: [rows, columns, 3] -> [3, height, width], as whole numbers in fp32.

    Pillow and torchvision both resize one axis at a time, and round after each. `as_pillow` selects Pillow's rounding
    over torchvision's. It is a tensor, since the choice may depend on the photo's size.
    """
    pixels = photo.permute(2, 0, 1).double()  # fp64 holds both libraries' fixed-point sums exactly
    _, rows, columns = pixels.shape
    across = _resampling_matrix(columns, width, FILTERS[resample], as_pillow)
    down = _resampling_matrix(rows, height, FILTERS[resample], as_pillow)
    result = _round_to_bytes(down.T @ _round_to_bytes(pixels @ across))
    if _PILLOW_MAY_START_VERTICALLY:
        is_tall = torch.scalar_tensor(rows - height - torch.sym_max(0, 2 * (columns - width))) > 0
        vertically_first = _round_to_bytes(_round_to_bytes(down.T @ pixels) @ across)
        result = torch.where(as_pillow & is_tall, vertically_first, result)
    return result.float()


def _crop_centre(pixels: Tensor, axis: int, length: int) -> Tensor:
    return pixels.index_select(axis, torch.arange(length) + (pixels.shape[axis] - length) // 2)


def _round_to_bytes(pixels: Tensor) -> Tensor:
    return (pixels + 0.5).floor().clamp(0, 255)


def _resampling_matrix(before: int, after: int, kernel: Callable[[Tensor], Tensor], as_pillow: Tensor) -> Tensor:
    """[before, after]: the weight of each old pixel in each new one, rounded to the library's fixed point."""
    old_centres = torch.arange(before).double() + 0.5
    new_centres = torch.arange(after).double() + 0.5
    scale = (old_centres[-1] + 0.5) / (new_centres[-1] + 0.5)  # before / after, as a tensor that can be traced
    weights = kernel((old_centres[:, None] - new_centres * scale).abs() / scale.clamp(min=1))
    weights = weights / weights.sum(0)
    units = torch.tensor([2.0**bits for bits in range(_PILLOW_BITS + 1)], dtype=torch.float64)
    is_usable = as_pillow | (weights.max() * units + 0.5 < 2**15)
    unit = (units * is_usable).max()
    return weights.sign() * (weights.abs() * unit + 0.5).floor() / unit
