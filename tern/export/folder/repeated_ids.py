"""Finds the ids that several shards use, in memory that does not depend on their number.

It decides as a read of the whole source does. A photo with an earlier one's id and bytes is a copy, and is written
once. One with other bytes is known by its place in its shard, since two shards may each have their own 0.jpg.
"""

import math
import tempfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np

from tern.export.folder.blocks import Block, PhotoRow

# The verdict on a row of the listing. COPY_OF_ROW + n marks a copy of row n, where that row's id is its place.
KEEPS_ID, RENAMED, COPY, COPY_OF_ROW = range(4)

_ENTRY = np.dtype([("id", "<u8", 2), ("stamp", "<u8"), ("row", "<i8")])
_ROWS_PER_BUCKET = 2**18
_MOST_BUCKETS = 256  # each is an open file


class RepeatedIds:
    """The verdict on each row of `blocks`, in a file that every rank can read."""

    def __init__(self, blocks: Sequence[Block], file: Path) -> None:
        self.blocks = blocks
        self.file = file
        self.starts = [0, *accumulate(block.size for block in blocks)]  # each block's first row, and the end

    def find(self) -> None:
        """Write the file. Ids are spread over buckets on disk by their hashes, and each bucket is sorted alone."""
        total = self.starts[-1]
        bucket_count = min(math.ceil(total / _ROWS_PER_BUCKET), _MOST_BUCKETS)
        self.file.unlink(missing_ok=True)
        verdicts = np.memmap(self.file, np.int64, "w+", shape=total)  # sparse, so most of it takes no room
        with ExitStack() as stack:
            buckets = [stack.enter_context(tempfile.TemporaryFile(dir=self.file.parent)) for _ in range(bucket_count)]
            for entries in self._entries(verdicts):
                numbers = entries["id"][:, 1] % bucket_count
                order = np.argsort(numbers, kind="stable")
                ends = np.searchsorted(numbers[order], np.arange(1, bucket_count))
                for bucket, some in zip(buckets, np.split(entries[order], ends), strict=True):
                    bucket.write(some.tobytes())
            for bucket in buckets:
                bucket.seek(0)
                _judge(np.frombuffer(bucket.read(), _ENTRY), verdicts)
        verdicts.flush()

    def verdicts(self, block: int) -> np.ndarray:
        """int64 [the block's photos]."""
        return np.fromfile(self.file, np.int64, self.blocks[block].size, offset=8 * self.starts[block])

    def photo(self, row: int) -> PhotoRow:
        block = bisect_right(self.starts, row) - 1
        return _cached_photos(self.blocks[block])[row - self.starts[block]]

    def _entries(self, verdicts: np.ndarray) -> Iterator[np.ndarray]:
        """Each block's rows, as _ENTRY. It also marks a nameless photo that repeats the last of the block before."""
        last_stamp, original = None, 0
        for block, start in zip(self.blocks, self.starts, strict=False):
            hashes = block.hashes()
            if hashes["is_nameless"][0] and hashes["stamp"][0] == last_stamp:
                verdicts[start] = COPY_OF_ROW + original
            if block.size > 1 or verdicts[start] == KEEPS_ID:
                original = start + block.size - 1
            last_stamp = hashes["stamp"][-1] if hashes["is_nameless"][-1] else None
            entries = np.empty(block.size, _ENTRY)
            entries["id"], entries["stamp"] = hashes["id"], hashes["stamp"]
            entries["row"] = np.arange(start, start + block.size)
            yield entries


def _judge(entries: np.ndarray, verdicts: np.ndarray) -> None:
    """`entries` are in the order of their rows, and hold all the rows of any id among them."""
    halves, counts = np.unique(entries["id"][:, 0], return_counts=True)
    entries = entries[np.isin(entries["id"][:, 0], halves[counts > 1])]
    if not len(entries):
        return
    rows = entries["row"]
    first_with_id = rows[_first_equal(entries["id"])]
    first_with_bytes = rows[_first_equal(np.column_stack([entries["id"], entries["stamp"]]))]
    conditions = [rows == first_with_id, rows == first_with_bytes, first_with_bytes == first_with_id]
    verdicts[rows] = np.select(conditions, [verdicts[rows], RENAMED, COPY], COPY_OF_ROW + first_with_bytes)


def _first_equal(keys: np.ndarray) -> np.ndarray:
    """For each row of `keys`, [rows, parts], the index of the first row that equals it."""
    _, firsts, inverse = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return firsts[inverse.ravel()]


@lru_cache(maxsize=2)
def _cached_photos(block: Block) -> list[PhotoRow]:
    """A shard's block is never rewritten: its folder is named after the shard's state."""
    return block.photos()
