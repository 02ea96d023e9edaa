"""Turns photos into a batch for one backbone, in the calling process. It is what a `DataLoader` worker runs."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from tern.backbones.image import ImageBackbone
from tern.data.batches import PixelBatch
from tern.io.photo_workers import PhotoFile, decode, fetch
from tern.io.photos import Photo


class Preprocessor:
    """Decodes, crops and preprocesses photos. It is pickled without any weights, for a worker that `spawn` starts."""

    def __init__(self, backbone: ImageBackbone) -> None:
        network = backbone.network
        self._input_size = network.input_size
        self._preprocess = network.photo_transform or _CustomPreprocess(network)

    def __call__(self, photo: Photo | PhotoFile, crop: np.ndarray | None = None) -> dict[str, Tensor]:
        """The backbone's tensors for one photo. An unreadable photo raises a TernError.

        `crop`, [4], is the box of the photo to use, as fractions.
        """
        size = self._input_size
        if size is not None and crop is not None:  # only the crop may be squeezed to the input size
            size = size._replace(squeeze=None)
        (image,) = decode(photo if isinstance(photo, PhotoFile) else fetch(photo), [size]).images
        return self._preprocess(image if crop is None else _cropped(image, crop))

    def batch(self, photos: Sequence[Photo | PhotoFile], crops: np.ndarray | None = None) -> PixelBatch:
        """`crops`, [photos, 4], gives the box of each photo to use."""
        boxes = [None] * len(photos) if crops is None else list(crops)
        return PixelBatch.of([self(photo, box) for photo, box in zip(photos, boxes, strict=True)])


class _CustomPreprocess:
    """The `preprocess` method of a backbone that has no `photo_transform`."""

    def __init__(self, backbone: ImageBackbone) -> None:
        self.backbone = backbone

    def __call__(self, photo: Image.Image) -> dict[str, Tensor]:
        return self.backbone.preprocess(photo)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle a copy of the backbone, with parameters that have only shapes, and with buffers on the CPU."""
        stand_ins: dict[int, Any] = {id(buffer): buffer.cpu() for buffer in self.backbone.buffers()}
        for weight in self.backbone.parameters():
            stand_ins[id(weight)] = nn.Parameter(weight.detach().to("meta"), requires_grad=False)
        return {"backbone": copy.deepcopy(self.backbone, stand_ins)}


def _cropped(photo: Image.Image, box: np.ndarray) -> Image.Image:
    """`box` is x1, y1, x2, y2 as fractions. It is rounded outwards, so that it is never empty."""
    left, top = np.floor(box[:2] * photo.size)
    right, bottom = np.ceil(box[2:] * photo.size)
    return photo.crop((left, top, right, bottom))
