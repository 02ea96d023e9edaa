"""Resizes a photo to the very pixels that Pillow or torchvision gives, in steps that any ONNX runtime has.

ONNX's own Resize rounds otherwise, and one level in a fifth of the pixels moves SigLIP 2's regions by 1e-2.
"""

from collections.abc import Callable

import PIL
import torch
from PIL import Image
from torch import Tensor

_PILLOW_BITS = 22  # of a weight, after the point. torchvision keeps as many as let the largest fit an int16
_PILLOW_SHORTENS_FIRST = int(PIL.__version__.partition(".")[0]) >= 13  # a photo that loses far more rows than columns


def _triangle(distances: Tensor) -> Tensor:
    return (1 - distances).clamp(min=0)


def _cubic(distances: Tensor) -> Tensor:
    near = (1.5 * distances - 2.5) * distances * distances + 1
    far = -0.5 * (((distances - 5) * distances + 8) * distances - 4)
    return torch.where(distances < 1, near, far * (distances < 2))


FILTERS = {Image.Resampling.BILINEAR: _triangle, Image.Resampling.BICUBIC: _cubic}


def resized(photo: Tensor, height: int, width: int, resample: Image.Resampling, as_pillow: Tensor) -> Tensor:
    """[rows, columns, 3] -> [3, height, width], as whole numbers in fp32. Both libraries round after each axis.

    `as_pillow` is a tensor, since the library may depend on the photo's size.
    """
    pixels = photo.permute(2, 0, 1).double()  # which holds their fixed-point sums exactly
    _, rows, columns = pixels.shape
    across, down = (_weights(*sizes, FILTERS[resample], as_pillow) for sizes in ((columns, width), (rows, height)))
    result = _rounded(down.T @ _rounded(pixels @ across))
    if _PILLOW_SHORTENS_FIRST:
        is_tall = torch.scalar_tensor(rows - height - torch.sym_max(0, 2 * (columns - width))) > 0
        result = torch.where(as_pillow & is_tall, _rounded(_rounded(down.T @ pixels) @ across), result)
    return result.float()


def _rounded(pixels: Tensor) -> Tensor:
    return (pixels + 0.5).floor().clamp(0, 255)


def _weights(before: int, after: int, weigh: Callable[[Tensor], Tensor], as_pillow: Tensor) -> Tensor:
    """[before, after]: each old pixel's share in each new one."""
    old, new = (torch.arange(size).double() + 0.5 for size in (before, after))
    scale = (old[-1] + 0.5) / (new[-1] + 0.5)
    weights = weigh((old[:, None] - new * scale).abs() / scale.clamp(min=1))
    weights = weights / weights.sum(0)
    units = torch.tensor([2.0**bits for bits in range(_PILLOW_BITS + 1)], dtype=torch.float64)
    unit = (units * (as_pillow | (weights.max() * units + 0.5 < 2**15))).max()
    return weights.sign() * (weights.abs() * unit + 0.5).floor() / unit
