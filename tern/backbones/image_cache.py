"""Caches what a frozen image backbone gives for each photo, or the frozen blocks of one that is fine-tuned.

A photo's cache key is the digest of its bytes, so it keeps its states under any name, and loses them if it changes.
"""

from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from tern.backbones.cached_outputs import CachedOutputs, Output, custom_arguments
from tern.backbones.feed import PhotoFeed
from tern.backbones.frozen import fingerprint
from tern.backbones.image import ImageBackbone
from tern.backbones.photos import Photos
from tern.backbones.stored import StoredBackbone
from tern.backbones.tunable_image import TunableImageBackbone
from tern.backbones.tuning import Tunable
from tern.data.batches import ActivationBatch, ImageBatch, PixelBatch
from tern.data.image_set import ImageSet
from tern.data.ragged import Ragged
from tern.io.photos import DECODER_VERSION
from tern.runtime.batching import batches_of
from tern.runtime.devices import device_of

_SMALLEST_BATCH = 8


class CachedPhotos(CachedOutputs[Output]):
    """Caches some output for the photos of an image set."""

    kind = "activations"
    noun = "photos"

    def __init__(self, images: ImageSet) -> None:
        super().__init__()
        self.images = images

    def _item_keys(self, rows: np.ndarray) -> list[bytes]:
        return [bytes([DECODER_VERSION]) + digest.tobytes() for digest in self.images.photo_digests(rows)]


class CachedImageActivations(CachedPhotos[ActivationBatch]):
    """The output of `backbone.frozen_part`."""

    def __init__(self, backbone: TunableImageBackbone, images: ImageSet) -> None:
        super().__init__(images)
        self.backbone = backbone

    def _size(self, rows: np.ndarray) -> int:
        return 2 * len(rows) * self.backbone.hidden_values_per_photo()  # 2 bytes per fp16 value

    def _network_key(self) -> str:
        return self.backbone.frozen_part_key + custom_arguments(self.backbone)

    def _compute(self, rows: np.ndarray) -> Iterator[list[bytes]]:
        for pixels in read_pixels(self.backbone, self.images, rows):
            yield [_as_bytes(photo) for photo in self.backbone.frozen_part(pixels.photos)]

    def _decoder(self, rows: np.ndarray) -> Callable[[list[bytes]], ActivationBatch]:
        return _decode_activations


class CachedRegions(CachedPhotos[ImageBatch]):
    """The output of a frozen `backbone`, for photos that have no store. It is rounded as a store's is."""

    def __init__(self, backbone: StoredBackbone, images: ImageSet) -> None:
        super().__init__(images)
        self.backbone = backbone

    def _size(self, rows: np.ndarray) -> int:
        blank = Photos([Image.new("RGB", (64, 64))]).through(self.backbone)
        return len(rows) * blank.features.values.nbytes

    def _network_key(self) -> str:
        return f"regions {network_key(self.backbone.network)}"

    def _compute(self, rows: np.ndarray) -> Iterator[list[bytes]]:
        for pixels in read_pixels(self.backbone, self.images, rows):
            batch = self.backbone(pixels.photos)
            yield [_regions_as_bytes(batch[place : place + 1]) for place in range(len(batch))]

    def _decoder(self, rows: np.ndarray) -> Callable[[list[bytes]], ImageBatch]:
        return _decode_regions


def read_pixels(backbone: ImageBackbone, images: ImageSet, rows: np.ndarray) -> Iterator[PixelBatch]:
    """The backbone's input for these photos, in batches on its device. Workers decode ahead of the caller."""
    device = device_of(backbone)
    feed = PhotoFeed([backbone], device)
    with closing(feed.read(batches_of(rows.tolist(), max(feed.batch_size, _SMALLEST_BATCH)), images.photo)) as batches:
        for batch in batches:
            for error in batch.failures.values():
                raise images.photo_error(error)
            # Checked after the reading, so that no other photo's output is ever cached under this one's digest.
            images.check_photos(np.array(batch.keys))
            yield batch.photos.pixels(backbone.network).map(lambda tensor: tensor.to(device, non_blocking=True))


def network_key(network: ImageBackbone) -> str:
    """A cache key for the output of a whole frozen network."""
    preprocessing = network.preprocessing_key() if isinstance(network, Tunable) else str(network.input_size)
    label = f"{type(network).__qualname__} {custom_arguments(network)} {preprocessing}"
    return fingerprint([*network.parameters(), *network.buffers()], label).hex()


def _as_bytes(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()})


def _regions_as_bytes(image: ImageBatch) -> bytes:
    tensors = {"features": image.features.values}
    if image.boxes is not None:
        tensors["boxes"] = image.boxes.values
    if image.whole is not None:
        tensors["whole"] = image.whole
    return _as_bytes(tensors)


def _decode_activations(outputs: list[bytes]) -> ActivationBatch:
    return ActivationBatch.of([safetensors.torch.load(output) for output in outputs])


def _decode_regions(outputs: list[bytes]) -> ImageBatch:
    images = [safetensors.torch.load(output) for output in outputs]
    features = Ragged.of([image["features"] for image in images])
    boxes = Ragged.of([image["boxes"] for image in images]) if "boxes" in images[0] else None
    whole = torch.cat([image["whole"] for image in images]) if "whole" in images[0] else None
    return ImageBatch(features, boxes, whole)
