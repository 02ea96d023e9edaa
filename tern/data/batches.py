"""Batches of images as tensors: preprocessed photos, which an image backbone takes, and the regions that it gives."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tern.data.ragged import Ragged
from tern.data.regions import Regions
from tern.data.store import Store
from tern.io.arrays import spans

_ALIGNMENT = 64  # bytes. Each tensor of a `PixelBatch` starts at a multiple of this, as kernels expect


@dataclass(frozen=True)
class ImageBatch:
    """The region features of several images: an image backbone's output, and an image tower's input.

    Features from a store stay in fp16 until they reach the model, which halves what is copied to a GPU.
    """

    features: Ragged  # [regions, width]
    boxes: Ragged | None = None  # [regions, 4]: x1, y1, x2, y2 as fractions of the photo
    whole: Tensor | None = None  # [images, width]: each whole image's vector

    @staticmethod
    def read(store: Store, rows: np.ndarray, keep: np.ndarray | None = None) -> "ImageBatch":
        """The images in these rows of a store. `keep`, [regions], marks the regions to read."""
        regions = store.region_rows(rows)
        counts = store.counts[rows]
        if keep is not None:
            regions = regions[keep]
            counts = np.add.reduceat(keep, np.cumsum(counts) - counts)
        return ImageBatch(
            Ragged(torch.from_numpy(store.features[regions]), counts),
            None if store.boxes is None else Ragged(torch.from_numpy(store.boxes[regions]), counts),
            None if store.whole is None else torch.from_numpy(store.whole[rows]),
        )

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: slice) -> "ImageBatch":
        boxes = None if self.boxes is None else self.boxes[rows]
        whole = None if self.whole is None else self.whole[rows]
        return ImageBatch(self.features[rows], boxes, whole)

    def map(self, change: Callable[[Tensor], Tensor]) -> "ImageBatch":
        """The batch with `change` applied to each of its tensors."""
        boxes = None if self.boxes is None else self.boxes.map(change)
        whole = None if self.whole is None else change(self.whole)
        return ImageBatch(self.features.map(change), boxes, whole)

    def unbind(self) -> list[Regions]:
        """Each image's regions as NumPy arrays."""
        on_cpu = self.map(Tensor.cpu)
        images = (on_cpu[row : row + 1] for row in range(len(self)))
        return [
            Regions(
                image.features.values.numpy(),
                None if image.boxes is None else image.boxes.values.numpy(),
                None if image.whole is None else image.whole[0].numpy(),
            )
            for image in images
        ]


class _TensorSpec(NamedTuple):
    """What is needed to read a tensor back from its bytes."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def aligned_size(self) -> int:
        return math.ceil(self.size / _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class PixelBatch:
    """Photos as a backbone's `preprocess` gives them, with the bytes of all their tensors laid end to end.

    So a batch costs one file descriptor on its way from a worker process, and one copy on its way to a GPU, whatever
    the shapes and types of its tensors.

    The photos' regions exist only once the backbone has run, so the batch carries the settings for region dropout.
    """

    data: Tensor  # uint8 [bytes]
    specs: Sequence[Mapping[str, _TensorSpec]]  # for each photo, its tensors in the order of `data`
    region_dropout: float = 0.0  # the fraction of each photo's regions to leave out
    seeds: Sequence[int] = ()  # one for each photo, which decides the regions that it loses

    @classmethod
    def of(cls, photos: Sequence[Mapping[str, Tensor]]) -> Self:
        """Copy each photo's tensors into one, on the CPU."""
        specs = [
            {name: _TensorSpec(tensor.dtype, tuple(tensor.shape)) for name, tensor in photo.items()} for photo in photos
        ]
        batch = cls(torch.zeros(_total_size(specs), dtype=torch.uint8), specs)
        for views, photo in zip(batch.photos, photos, strict=True):
            for name, view in views.items():
                view.copy_(photo[name].detach())
        return batch

    @property
    def photos(self) -> list[dict[str, Tensor]]:
        """Each photo's tensors, as views of `data`."""
        photos = []
        start = 0
        for specs in self.specs:
            photo = {}
            for name, spec in specs.items():
                photo[name] = self.data[start : start + spec.size].view(spec.dtype).view(spec.shape)
                start += spec.aligned_size
            photos.append(photo)
        return photos

    def __len__(self) -> int:
        return len(self.specs)

    def __getitem__(self, rows: slice) -> Self:
        """Consecutive photos, as a view."""
        first, _, _ = rows.indices(len(self))
        start = _total_size(self.specs[:first])
        data = self.data[start : start + _total_size(self.specs[rows])]
        return replace(self, data=data, specs=self.specs[rows], seeds=self.seeds[rows])

    def map(self, move: Callable[[Tensor], Tensor]) -> Self:
        """The batch with its bytes moved, as to a device or to pinned memory."""
        return replace(self, data=move(self.data))

    def drop_regions(self, images: ImageBatch) -> ImageBatch:
        """Apply region dropout to `images`, the backbone's output for these photos."""
        return drop_regions(images, self.region_dropout, self.seeds)


class ActivationBatch(PixelBatch):
    """Photos that have been through the frozen blocks of a backbone: each holds hidden `states` in place of pixels."""


def _total_size(specs: Sequence[Mapping[str, _TensorSpec]]) -> int:
    """The bytes that these photos take in a `PixelBatch`."""
    return sum(spec.aligned_size for photo in specs for spec in photo.values())


def drop_regions(images: ImageBatch, dropout: float, seeds: Sequence[int]) -> ImageBatch:
    """Leave out the fraction `dropout` of each image's regions, as its seed decides."""
    if not dropout:
        return images
    masks = [
        sample_regions(np.array([count]), dropout, np.random.default_rng(seed))
        for count, seed in zip(images.features.lengths, seeds, strict=True)
    ]
    keep = np.concatenate(masks)
    boxes = None if images.boxes is None else images.boxes.select(keep)
    return ImageBatch(images.features.select(keep), boxes, images.whole)


def sample_regions(counts: np.ndarray, dropout: float, random: np.random.Generator) -> np.ndarray:
    """Region dropout for images with `counts` regions: each loses the fraction `dropout` of them, but never all.

    Returns a mask, [regions], that is True for the regions that stay.
    """
    staying = np.maximum(counts - np.round(dropout * counts), 1)
    image_of_region = np.repeat(np.arange(len(counts)), counts)
    place_in_image = spans(np.zeros_like(counts), counts)
    shuffled_within_images = np.lexsort((random.random(len(image_of_region)), image_of_region))
    return (place_in_image < staying[image_of_region])[shuffled_within_images]
