"""Sets of rows as bitmaps, and sums over them.

A bitmap is uint8 [bytes], as `np.packbits` gives it, padded to whole 64-bit words. One of a million rows fits in a
processor's cache, so combining two takes microseconds.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np


def empty_bitmap(row_count: int) -> np.ndarray:
    return np.zeros((row_count + 63) // 64 * 8, np.uint8)


def bitmap_of(mask: np.ndarray) -> np.ndarray:
    """From bool [rows]."""
    bitmap = empty_bitmap(len(mask))
    add_packed(bitmap, np.packbits(mask), 0)
    return bitmap


def add_rows(bitmap: np.ndarray, rows: np.ndarray) -> None:
    np.bitwise_or.at(bitmap, rows // 8, (128 >> (rows % 8)).astype(np.uint8))


def add_packed(bitmap: np.ndarray, packed: np.ndarray, start: int) -> None:
    """Add the rows of another bitmap, whose first row is the row `start` of this one."""
    first_byte, shift = divmod(start, 8)
    if shift:
        packed = np.packbits(np.pad(np.unpackbits(packed), (shift, 0)))
    packed = packed[: len(bitmap) - first_byte]  # what is cut off is padding
    bitmap[first_byte : first_byte + len(packed)] |= packed


def count_rows(bitmap: np.ndarray) -> int:
    return int(np.bitwise_count(bitmap.view(np.uint64)).sum(dtype=np.uint32))


def first_rows(bitmap: np.ndarray, count: int) -> np.ndarray:
    words = np.flatnonzero(bitmap.view(np.uint64) != 0)[:count]  # NumPy finds True faster than other values
    positions, bits = np.nonzero(np.unpackbits(bitmap.reshape(-1, 8)[words], axis=1))
    return (64 * words[positions] + bits)[:count]


class BitSlicedSums:
    """A sum for each row, as a bit-sliced index: plane i is the bitmap of the rows whose sum has bit i.

    >>> sums = BitSlicedSums([(5, bitmap_of(np.array([0, 1, 1, 1], bool))), (3, bitmap_of(np.arange(4) == 2))])
    >>> sums.at(np.arange(4)).tolist(), sums.top_rows(2).tolist()
    ([0, 5, 8, 5], [2, 1])
    """

    def __init__(self, terms: Sequence[tuple[int, np.ndarray]]) -> None:
        """Each term is a value, and the bitmap of the rows that get it.

        They are added as on paper, one bit at a time. Any three bitmaps of a bit become one and a carry.
        """
        self._planes: dict[int, np.ndarray] = {}  # by bit, from the lowest. A bit that no sum can have is left out
        carries: list[np.ndarray] = []
        for bit in range(sum(value for value, _ in terms).bit_length()):
            addends = carries + [bitmap for value, bitmap in terms if (value >> bit) & 1]
            carries = []
            while len(addends) > 1:
                first, second = addends.pop(), addends.pop()
                total = first ^ second
                carry = first & second
                if addends:
                    third = addends.pop()
                    carry |= total & third
                    total ^= third
                addends.append(total)
                carries.append(carry)
            if addends:
                self._planes[bit] = addends[0]

    def at(self, rows: np.ndarray) -> np.ndarray:
        """int [rows]"""
        if not self._planes:
            return np.zeros(len(rows), int)
        positions = rows // 8
        packed = np.array([plane[positions] for plane in self._planes.values()])  # [planes, rows]
        return 2 ** np.array(list(self._planes)) @ ((packed >> (7 - rows % 8)) & 1)

    def top_rows(self, count: int, among: np.ndarray | None = None) -> np.ndarray:
        """The `count` rows with the highest sums above 0, highest first. Ties keep their order."""
        if not self._planes:
            return np.arange(0)
        tied = reduce(np.bitwise_or, self._planes.values())  # the rows that the higher bits have not decided on
        if among is not None:
            tied = tied & among
        chosen = np.zeros_like(tied)
        remaining = count
        for plane in reversed(self._planes.values()):
            higher = tied & plane
            higher_count = count_rows(higher)
            if higher_count > remaining:
                tied = higher
            elif higher_count:
                chosen |= higher
                tied = tied ^ higher
                remaining -= higher_count
        rows = np.concatenate([first_rows(chosen, count), first_rows(tied, remaining)])
        return rows[np.argsort(-self.at(rows), kind="stable")]
