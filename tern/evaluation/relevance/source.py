"""A relevance as evaluation reads it: a few rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from tern.data.scores import ROWS_AT_ONCE
from tern.io.arrays import read_cells
from tern.runtime.batching import batches_of

Rows = Callable[[np.ndarray], Iterator[np.ndarray]]  # gives these rows of a matrix, in blocks of any size


@dataclass(frozen=True)
class Relevance:
    variant: str  # the definition, parser or file behind the numbers
    whole: Callable[[], np.ndarray]
    rows: Rows

    @staticmethod
    def of(variant: str, matrix: np.ndarray) -> "Relevance":
        return replace(Relevance.from_rows(variant, len(matrix), partial(read_cells, matrix)), whole=lambda: matrix)

    @staticmethod
    def from_rows(variant: str, count: int, read: Callable[[np.ndarray], np.ndarray]) -> "Relevance":
        """`read` gives any of the `count` rows, as [rows, images]."""
        return Relevance(
            variant, lambda: read(np.arange(count)), lambda rows: map(read, batches_of(rows, ROWS_AT_ONCE))
        )

    @cached_property
    def matrix(self) -> np.ndarray:
        """float32 [captions, images], read-only."""
        return self.whole()

    def reader(self, order: np.ndarray) -> Callable[[int], np.ndarray]:
        """A function that gives the next so many of the rows in `order`, as [rows, images]."""
        blocks, pending = self.rows(order), list[np.ndarray]()

        def read(count: int) -> np.ndarray:
            while sum(map(len, pending)) < count:
                pending.append(next(blocks))
            rows = np.concatenate(pending) if len(pending) > 1 else pending[0]
            pending[:] = [rows[count:]] * (len(rows) > count)
            return rows[:count]

        return read
