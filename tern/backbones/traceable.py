"""Image preprocessing in plain tensor operations, so that an exported ONNX graph can take decoded photos as they are.

The resizing gives exactly the same pixels as Pillow or torchvision. ONNX's Resize operator rounds differently, and an
error of one intensity level in a fifth of the pixels moves SigLIP 2's regions by 1e-2.
"""

from collections.abc import Callable

import PIL
import torch
from PIL import Image
from torch import Tensor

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


def run_resize(transform: FixedResize, photos: Tensor, sizes: Tensor) -> Tensor:
    """The "pixels" that `transform` gives for each photo. The arguments and the result are as for `resize`."""
    if isinstance(transform.size, int):
        new_sizes = transform.size * sizes // sizes.amin(1, keepdim=True)
    elif transform.size is not None:
        new_sizes = torch.tensor(transform.size).expand_as(sizes)
    else:
        new_sizes = sizes
    crop = transform.crop or transform.size
    assert isinstance(crop, tuple)  # the model takes one size
    return resize(photos, sizes, new_sizes, crop, transform.resample, as_pillow=False)


def resize(
    photos: Tensor,
    sizes: Tensor,
    new_sizes: Tensor,
    crop: tuple[int, int],
    resample: Image.Resampling,
    *,
    as_pillow: bool,
) -> Tensor:
    """Resize padded photos, [photos, rows, columns, 3], with antialiasing, and crop their centres.

    `sizes` and `new_sizes`, [photos, 2], are each photo's height and width before and after the resizing. The result is
    [photos, *crop, 3], as whole numbers in fp32. `resample` must be one of `FILTERS`.

    Pillow and torchvision both resize one axis at a time, and round after each. `as_pillow` selects Pillow's rounding
    over torchvision's.
    """

    def matrices(axis: int) -> Tensor:
        """[photos, 1, padded length, the crop's length]"""
        before, after = sizes[:, axis], new_sizes[:, axis]
        weights = _resampling_matrices(photos.shape[axis + 1], before, after, FILTERS[resample])
        return _central_columns(_in_fixed_point(weights, as_pillow), after, crop[axis])[:, None]

    pixels = photos.permute(0, 3, 1, 2).double()  # fp64 holds both libraries' fixed-point sums exactly
    down, across = matrices(0).mT, matrices(1)
    result = _round_to_bytes(down @ _round_to_bytes(pixels @ across))
    if as_pillow and _PILLOW_MAY_START_VERTICALLY:
        rows_lost, columns_lost = (sizes - new_sizes).unbind(1)
        is_tall = rows_lost > (2 * columns_lost).clamp(min=0)
        vertically_first = _round_to_bytes(_round_to_bytes(down @ pixels) @ across)
        result = torch.where(is_tall[:, None, None, None], vertically_first, result)
    return result.float().permute(0, 2, 3, 1)


def _round_to_bytes(pixels: Tensor) -> Tensor:
    return (pixels + 0.5).floor().clamp(0, 255)


def _resampling_matrices(length: int, before: Tensor, after: Tensor, kernel: Callable[[Tensor], Tensor]) -> Tensor:
    """[photos, length, the largest of `after`]: the weight of each old pixel in each new one, and 0 for padding.

    `before` and `after`, [photos], are the lengths of each photo's side.
    """
    old_centres = torch.arange(length).double()[:, None] + 0.5
    new_centres = torch.arange(after.max().item()).double() + 0.5
    before, after = before.double()[:, None, None], after.double()[:, None, None]
    scale = before / after
    weights = kernel((old_centres - new_centres * scale).abs() / scale.clamp(min=1)) * (old_centres < before)
    return torch.where(new_centres < after, weights / weights.sum(1, keepdim=True), 0)


def _in_fixed_point(weights: Tensor, as_pillow: bool) -> Tensor:
    """Round each photo's weights, [photos, old pixels, new pixels], as the library does."""
    units = torch.tensor([2.0**bits for bits in range(_PILLOW_BITS + 1)], dtype=torch.float64)
    if as_pillow:
        unit = units[-1]
    else:
        is_usable = weights.amax((1, 2))[:, None] * units + 0.5 < 2**15
        unit = (units * is_usable).amax(1)[:, None, None]
    return weights.sign() * (weights.abs() * unit + 0.5).floor() / unit


def _central_columns(weights: Tensor, widths: Tensor, count: int) -> Tensor:
    """[photos, rows, count]: the middle of each photo's first `widths` columns. Where there are too few, zeros pad."""
    first = torch.div(widths - count, 2, rounding_mode="trunc")
    columns = first[:, None] + torch.arange(count)
    existing = columns.clamp(min=0).minimum(widths[:, None] - 1)
    chosen = weights.gather(2, existing[:, None].expand(-1, weights.shape[1], -1))
    return chosen * (existing == columns)[:, None]
