"""The cached states of photos, after the frozen blocks of a backbone that trains."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import safetensors.torch
from torch import Tensor

from tern.backbones.cached_outputs import CachedOutputs
from tern.data.batches import PixelBatch
from tern.data.collection import Collection
from tern.data.photos import photo_stamp
from tern.runtime.devices import device_of

if TYPE_CHECKING:
    from tern.backbones.tuned_image import TunedImage


class CachedImageActivations(CachedOutputs):
    """A photo is known by its path, size and time. `read_pixels` gives those in some rows of the collection."""

    kind, noun, batch = "activations", "photos", 8

    def __init__(
        self, backbone: "TunedImage", collection: Collection, read_pixels: Callable[[np.ndarray], PixelBatch]
    ) -> None:
        super().__init__()
        self.backbone, self.collection, self.read_pixels = backbone, collection, read_pixels

    def __getitem__(self, rows: np.ndarray) -> list[dict[str, Tensor]]:
        """What the backbone's `frozen_part` gives for these photos."""
        return list(map(safetensors.torch.load, self._read(rows)))

    def size(self, rows: np.ndarray) -> int:
        return len(rows) * self.backbone.cached_bytes

    def _name(self) -> str:
        return self.backbone.cache_name

    def _keys(self, rows: np.ndarray) -> list[bytes]:
        images = [self.collection.images[row] for row in rows]
        paths = (path and path.absolute() for path in map(self.collection.photo, images))
        stamps = (photo_stamp(self.collection, image) for image in images)
        return [os.fsencode(f"{path} {stamp}") for path, stamp in zip(paths, stamps, strict=True)]

    def _compute(self, rows: np.ndarray) -> list[bytes]:
        pixels = self.read_pixels(rows).map(lambda tensor: tensor.to(device_of(self.backbone)))
        photos = PixelBatch(self.backbone.frozen_part(pixels.photos)).map(lambda tensor: tensor.cpu().contiguous())
        return list(map(safetensors.torch.save, photos.photos))
