"""The order in which an epoch shows a collection's captions. It follows from the seed and the epoch's number."""

import copy
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tern.data.relation import Relation
from tern.io.arrays import spans
from tern.training.settings import DataSettings
from tern.training.sources.neighbours import beside_neighbours, pool_size

VectorsOf = Callable[[np.ndarray], np.ndarray]  # [images], as indices into the collection -> [images, width]


class _Shuffle(NamedTuple):
    captions: np.ndarray  # [captions]: those that are shown, shuffled within each image
    bundles: np.ndarray  # [bundles]: a permutation, before similar images are grouped
    random: np.random.Generator  # the generator that drew them, in its state afterwards


class EpochOrder:
    """An epoch shows each of the `shown` captions once, except in an incomplete last batch, which is dropped.

    `shown`, [captions], holds rows of the relation, in rising order.

    Captions come in bundles: up to `captions_per_image` captions of one image, which is encoded once for all of them.
    `vectors_of` is used for `similar_images` only.
    """

    def __init__(
        self, shown: np.ndarray, relation: Relation, settings: DataSettings, seed: list[int], vectors_of: VectorsOf
    ) -> None:
        self.relation = relation
        self.seed = seed
        self.vectors_of = vectors_of
        self.group_size = settings.similar_images or 0
        self.shown = shown
        self.caption_images = relation.pair_images[shown]
        caption_count = len(shown)
        place_in_image = np.arange(caption_count) - np.searchsorted(self.caption_images, self.caption_images)
        self.bundle_starts = np.flatnonzero(place_in_image % settings.captions_per_image == 0)
        self.bundle_sizes = np.diff(self.bundle_starts, append=caption_count)
        self.bundles_per_step = min(settings.batch_size // settings.captions_per_image, len(self.bundle_starts))
        self.steps_per_epoch = len(self.bundle_starts) // self.bundles_per_step
        self._shuffled = lru_cache(maxsize=2)(self._shuffle)
        self._grouped = lru_cache(maxsize=2)(self._group_similar)

    def captions(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """A step's captions, [captions], bundle by bundle; and the size of each bundle, [bundles]."""
        epoch, place = divmod(step, self.steps_per_epoch)
        shuffle = self._shuffled(epoch)
        start = place * self.bundles_per_step
        order = shuffle.bundles
        if self.group_size:
            pools = self._pools(step)
            order = np.concatenate([self._grouped(epoch, pool) for pool in pools])
            start -= pools[0] * pool_size(self.group_size)
        bundles = order[start : start + self.bundles_per_step]
        sizes = self.bundle_sizes[bundles]
        return shuffle.captions[spans(self.bundle_starts[bundles], sizes)], sizes

    def compared_images(self, steps: range) -> np.ndarray:
        """The images whose vectors decide the order of these steps: all those in the pools that the steps touch."""
        pools = {(step // self.steps_per_epoch, pool) for step in steps for pool in self._pools(step)}
        bundles = np.concatenate([self._bundles_in(epoch, pool) for epoch, pool in sorted(pools)])
        return np.unique(self.caption_images[self.bundle_starts[bundles]])

    def _shuffle(self, epoch: int) -> _Shuffle:
        random = np.random.default_rng([*self.seed, epoch])
        captions = np.lexsort((random.random(len(self.caption_images)), self.caption_images))
        return _Shuffle(self.shown[captions], random.permutation(len(self.bundle_starts)), random)

    def _pools(self, step: int) -> range:
        """The numbers, within its epoch, of the pools that a step draws from."""
        first = step % self.steps_per_epoch * self.bundles_per_step
        last = first + self.bundles_per_step - 1
        return range(first // pool_size(self.group_size), last // pool_size(self.group_size) + 1)

    def _bundles_in(self, epoch: int, pool: int) -> np.ndarray:
        size = pool_size(self.group_size)
        return self._shuffled(epoch).bundles[pool * size : (pool + 1) * size]

    def _group_similar(self, epoch: int, pool: int) -> np.ndarray:
        """A pool's bundles, arranged in groups of similar images."""
        shuffle = self._shuffled(epoch)
        bundles = self._bundles_in(epoch, pool)
        captions = shuffle.captions[self.bundle_starts[bundles]]
        images = self.relation.pair_images[captions]
        is_right = self.relation.weights(captions, images) > 0
        random = copy.deepcopy(shuffle.random)  # so that it does not matter which pools were asked for before
        return bundles[beside_neighbours(self.vectors_of(images), is_right, self.group_size, random)]
