"""For fine-tuning: caches each photo's hidden states after the frozen blocks of the image backbone."""

import os
from collections.abc import Callable, Iterator

import numpy as np
import safetensors.torch

from tern.backbones.cached_outputs import CachedOutputs
from tern.backbones.tunable_image import TunableImageBackbone
from tern.data.batches import ActivationBatch, PixelBatch
from tern.data.collection import Collection
from tern.data.photos import photo_stamp
from tern.runtime.devices import device_of

_BATCH_SIZE = 8


class CachedImageActivations(CachedOutputs):
    """The output of `backbone.frozen_part` for a collection's photos, keyed by each file's path, size and mtime.

    `read_pixels(rows, batch_size)` gives the preprocessed photos in some rows of the collection, in batches.
    """

    kind = "activations"
    noun = "photos"

    def __init__(
        self,
        backbone: TunableImageBackbone,
        collection: Collection,
        read_pixels: Callable[[np.ndarray, int], Iterator[PixelBatch]],
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.collection = collection
        self.read_pixels = read_pixels

    def __getitem__(self, rows: np.ndarray) -> ActivationBatch:
        return ActivationBatch.of([safetensors.torch.load(output) for output in self._read(rows)])

    def size(self, rows: np.ndarray) -> int:
        return 2 * len(rows) * self.backbone.hidden_values_per_photo()  # 2 bytes per fp16 value

    def _network_key(self) -> str:
        return self.backbone.frozen_part_key

    def _item_keys(self, rows: np.ndarray) -> list[bytes]:
        keys = []
        for row in rows:
            image = self.collection.images[row]
            path = self.collection.photo(image)
            keys.append(os.fsencode(f"{path and path.absolute()} {photo_stamp(self.collection, image)}"))
        return keys

    def _compute(self, rows: np.ndarray) -> Iterator[list[bytes]]:
        device = device_of(self.backbone)
        for batch in self.read_pixels(rows, _BATCH_SIZE):
            pixels = batch.map(lambda tensor: tensor.to(device))
            activations = self.backbone.frozen_part(pixels.photos)
            yield [
                safetensors.torch.save({name: tensor.cpu().clone() for name, tensor in photo.items()})
                for photo in activations
            ]
