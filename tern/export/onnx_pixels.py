"""Each image backbone's `preprocess` as steps of an ONNX graph, so that an application only decodes its photos."""

from collections.abc import Callable
from functools import partial

import torch
from PIL import Image
from torch import Tensor

from tern.backbones.clip import ClipWindows
from tern.backbones.grid import FeatureGrid
from tern.backbones.image import ImageBackbone
from tern.backbones.siglip import SiglipWindows
from tern.export.onnx_resize import FILTERS, resized

Preprocess = Callable[[Tensor], dict[str, Tensor]]  # of a uint8 photo, [height, width, 3]


def preprocessing(backbone: ImageBackbone) -> Preprocess | None:
    """None for a backbone whose input has no fixed size, or whose steps are not known."""
    if isinstance(backbone, FeatureGrid):
        return partial(_for_grid, backbone)
    if isinstance(backbone, ClipWindows) and backbone.processor.resample in FILTERS:
        return partial(_for_clip, backbone)
    if isinstance(backbone, SiglipWindows) and not backbone.keeps_shape and backbone.processor.resample in FILTERS:
        return lambda photo: {"pixel_values": _processed(backbone, photo)}
    return None


def _for_grid(backbone: FeatureGrid, photo: Tensor) -> dict[str, Tensor]:
    width, height, _ = backbone.input_size
    squeezed = resized(photo, height, width, Image.Resampling.BICUBIC, torch.tensor(True)).permute(1, 2, 0)
    return {"pixels": backbone.black + squeezed @ backbone.primaries}


def _for_clip(backbone: ClipWindows, photo: Tensor) -> dict[str, Tensor]:
    size = torch.stack([torch.scalar_tensor(photo.shape[axis]) for axis in (1, 0)])
    return {"pixels": _processed(backbone, photo), "boxes": backbone.boxes_in(size)}


def _processed(backbone: ClipWindows | SiglipWindows, photo: Tensor) -> Tensor:
    """[1, 3, height, width]: what its processor gives. Pillow squeezes a large photo first, in `InputSize.fit`."""
    processor, size, shorter = backbone.processor, backbone.input_size, torch.sym_min(*photo.shape[:2])
    assert size is not None
    as_pillow = torch.tensor(False) if size.squeeze is None else torch.scalar_tensor(shorter) >= size.short_side
    if side := processor.size.get("shortest_edge"):
        height, width = (side * own // shorter for own in photo.shape[:2])
    else:
        height, width = processor.size["height"], processor.size["width"]
    pixels = resized(photo, height, width, processor.resample, as_pillow)[None]
    for axis, name in ((2, "height"), (3, "width")) if processor.do_center_crop else ():
        kept = processor.crop_size[name]
        pixels = pixels.index_select(axis, torch.arange(kept) + (pixels.shape[axis] - kept) // 2)
    scaled = pixels * (processor.rescale_factor if processor.do_rescale else 1)
    mean, deviation = (torch.tensor(own).view(-1, 1, 1) for own in (processor.image_mean, processor.image_std))
    return (scaled - mean) / deviation if processor.do_normalize else scaled
