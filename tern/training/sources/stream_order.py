"""The order in which a stream reads its shards. It follows from the seed and the epoch, by arithmetic on counts.

Each epoch puts the shards in a new order, end to end, and cuts that sequence into `LANES` parts of equal length. Every
lane is read from its start to its end. A *window*, which is one filling of the shuffle buffer, takes the next stretch
of every lane, so it mixes distant parts of the data even if that is a single sorted file:

    lane 0   | window 0 | window 1 | window 2 |
    lane 1   | window 0 | window 1 | window 2 |
    ...

Lengths are counted in bundles, of up to `data.captions_per_image` captions of one image, since a batch holds a fixed
number of those. So every window is a whole number of batches, whatever the number and the sizes of the shards.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

LANES = 16


class Stretch(NamedTuple):
    """Consecutive bundles within one page of a shard's listing."""

    lane: int
    shard: int
    page: int
    bundles: range  # counted from the page's first


class StreamOrder:
    """Divides each epoch into windows of at most `most_steps` steps.

    `bundle_counts` has an array for each shard, [pages], with the number of training bundles in each page.
    """

    def __init__(self, bundle_counts: Sequence[np.ndarray], bundles_per_step: int, most_steps: int, seed: int) -> None:
        self.bundle_counts = bundle_counts
        self.bundles_per_step = bundles_per_step
        self.seed = seed
        self.shard_sizes = np.array([counts.sum() for counts in bundle_counts], np.int64)
        self.steps_per_epoch = int(self.shard_sizes.sum()) // bundles_per_step
        self.windows = math.ceil(self.steps_per_epoch / most_steps)

    def steps(self, window: int) -> range:
        """A window's steps, counted from the start of the epoch."""
        start, stop = (self.steps_per_epoch * edge // self.windows for edge in (window, window + 1))
        return range(start, stop)

    def window_of(self, step: int) -> int:
        """The window that holds this step of an epoch."""
        return bisect_right(range(self.windows), step, key=lambda window: self.steps(window).stop)

    def stretches(self, epoch: int, window: int) -> Iterator[Stretch]:
        """The contents of a window, lane by lane, and within a lane in the order of the files."""
        random = np.random.default_rng([self.seed, epoch])
        shards = random.permutation(len(self.shard_sizes))
        shard_ends = np.cumsum(self.shard_sizes[shards])
        total = int(shard_ends[-1])
        # The sequence is a ring that starts at a random place, so the bundles that fill no batch differ between epochs.
        lane_start = int(random.integers(total))
        steps = self.steps(window)
        for lane in range(LANES):
            place, stop = (lane_start + self._read_before(step, lane) for step in (steps.start, steps.stop))
            while place < stop:
                turn, in_shard = _locate(shard_ends, place % total)
                counts = self.bundle_counts[shards[turn]]
                page, in_page = _locate(np.cumsum(counts), in_shard)
                length = min(stop - place, int(counts[page]) - in_page)
                yield Stretch(lane, int(shards[turn]), page, range(in_page, in_page + length))
                place += length
            lane_start += self._read_before(self.steps_per_epoch, lane)

    def _read_before(self, step: int, lane: int) -> int:
        """How many of the bundles of the first `step` steps a lane gives, if they are dealt to the lanes in turn."""
        return (step * self.bundles_per_step + lane) // LANES


def _locate(ends: np.ndarray, place: int) -> tuple[int, int]:
    """Of consecutive parts with these `ends`, the one that holds `place`, and the place within that part."""
    part = int(np.searchsorted(ends, place, side="right"))
    return part, place - (int(ends[part - 1]) if part else 0)
