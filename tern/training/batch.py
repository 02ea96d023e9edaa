"""A training batch: the model's inputs, and the labels that say which captions go with which images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from tern.errors import TernError
from tern.models.inputs import ImageInput, TextInput
from tern.runtime import distributed


@dataclass(frozen=True, kw_only=True)
class Pairs:
    """The labels of one step, for all ranks together. Captions are grouped by image, in the images' order.

    Each rank encodes a consecutive shard of the images, with their captions.
    """

    caption_counts: np.ndarray  # [images]: each image's number of captions in this batch. An image may occur twice
    weights: np.ndarray  # [captions, images], in fp32: above 0 where the image is right for the caption
    pair_weights: np.ndarray  # [captions]: each caption's weight with its paired image; 0 for a hard negative
    image_ids: Sequence[str] = ()
    caption_ids: Sequence[str | None] = ()  # None for a hard negative
    fields: Sequence[Mapping[str, Any]] = ()  # [captions]: the fields of each caption and its image, for a loss
    region_counts: np.ndarray | None = None  # [images], where they are known before the images are encoded
    rank: int = field(default_factory=distributed.rank)
    ranks: int = field(default_factory=distributed.world_size)

    def __post_init__(self) -> None:
        if len(self.caption_counts) < self.ranks:
            raise TernError(
                f"A batch has {len(self.caption_counts)} images, too few for {self.ranks} processes. "
                "Its source should leave out so short a batch."
            )

    @staticmethod
    def one_to_one(
        image_ids: Sequence[str], caption_ids: Sequence[str], fields: Sequence[Mapping[str, Any]] = ()
    ) -> "Pairs":
        """The usual contrastive batch: caption n belongs to image n, and is wrong for the images with other ids."""
        ids = np.array(image_ids)
        return Pairs(
            caption_counts=np.ones(len(ids), np.int64),
            weights=(ids[:, None] == ids).astype(np.float32),
            pair_weights=np.ones(len(ids)),
            image_ids=image_ids,
            caption_ids=caption_ids,
            fields=fields,
        )

    def __len__(self) -> int:
        """The number of right pairs, each of which is a term of the loss."""
        return int(np.count_nonzero(self.pair_weights))

    @cached_property
    def caption_images(self) -> np.ndarray:
        """[captions]: the column of each caption's image."""
        return np.repeat(np.arange(len(self.caption_counts)), self.caption_counts)

    @cached_property
    def positives(self) -> np.ndarray:
        """[captions, images]: True where the image is right for the caption, and so must not serve as a negative."""
        return self.weights > 0

    def importance(self, weights: np.ndarray) -> np.ndarray:
        """The factors of the loss terms with these weights: log(1 + weight), divided by its mean over the right pairs.

        The logarithm keeps a pair with thousands of clicks from dominating. The mean preserves the loss's scale.
        """
        mean = np.log1p(self.pair_weights).sum() / len(self)
        return (np.log1p(weights) / mean).astype(np.float32)

    @property
    def local_images(self) -> slice:
        """The images that this rank encodes."""
        bounds = self._shard_bounds.tolist()
        return slice(bounds[self.rank], bounds[self.rank + 1])

    @property
    def local_captions(self) -> slice:
        """The captions of `local_images`."""
        images = self.local_images
        start, stop = np.searchsorted(self.caption_images, [images.start, images.stop]).tolist()
        return slice(start, stop)

    @property
    def images_per_rank(self) -> list[int]:
        return np.diff(self._shard_bounds).tolist()

    @property
    def captions_per_rank(self) -> list[int]:
        return np.add.reduceat(self.caption_counts, self._shard_bounds[:-1]).tolist()

    @property
    def _shard_bounds(self) -> np.ndarray:
        return shard_bounds(len(self.caption_counts), self.ranks)


def shard_bounds(images: int, ranks: int) -> np.ndarray:
    """[ranks + 1]: the index of each rank's first image in a batch, followed by the number of images."""
    return np.arange(ranks + 1) * images // ranks


@dataclass(frozen=True)
class Batch:
    """What one rank gets for one step. The tensors are on the CPU."""

    step: int  # counts the batches of all epochs, from 0
    images: ImageInput  # `pairs.local_images`, as region features or pixels
    texts: TextInput  # `pairs.local_captions`, as token ids or a backbone's cached states
    pairs: Pairs

    def pin_memory(self) -> "Batch":
        """Called by torch's `DataLoader`."""
        return replace(self, images=self.images.map(Tensor.pin_memory), texts=self.texts.map(Tensor.pin_memory))
