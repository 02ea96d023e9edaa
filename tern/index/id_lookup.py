"""Finds a segment's rows by id, with a binary search among the ids' hashes."""

from functools import cached_property
from pathlib import Path

import numpy as np

from tern.io.arrays import map_array, spans

HASH_ORDER_FILE = "hash_order.npy"


def write_hash_order(folder: Path, hashes: np.ndarray) -> None:
    np.save(folder / HASH_ORDER_FILE, np.argsort(hashes))


class IdLookup:
    """Searches `hashes`, uint64 [rows], in the order that `write_hash_order` has saved in `folder`.

    A draft has no such file, nor has a segment that format 1 or 2 wrote. Theirs are sorted on first use.
    """

    def __init__(self, hashes: np.ndarray, folder: Path | None = None) -> None:
        self._hashes = hashes
        # Mapped now, since an update may remove the file before the first lookup.
        self._saved_order = map_array(folder / HASH_ORDER_FILE) if folder else None

    def rows_with_hashes(self, hashes: np.ndarray) -> np.ndarray:
        """The rows whose id has one of these hashes, in order. Two ids may share a hash, and a draft may repeat one."""
        wanted = np.unique(hashes)
        starts = np.searchsorted(self._hashes, wanted, "left", sorter=self.order)
        ends = np.searchsorted(self._hashes, wanted, "right", sorter=self.order)
        return np.sort(self.order[spans(starts, ends - starts)])

    @cached_property
    def order(self) -> np.ndarray:
        """[rows]: all rows, sorted by hash."""
        return np.argsort(self._hashes) if self._saved_order is None else self._saved_order
