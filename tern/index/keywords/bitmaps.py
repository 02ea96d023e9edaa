"""Sets of rows as bitmaps, and sums over them.

A bitmap is uint8 [bytes], as `np.packbits` gives it, padded to whole 64-bit words. One of a million rows fits in a
processor's cache, so combining two takes microseconds.
"""

import numpy as np

_PLANES = 8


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
    return int(np.bitwise_count(bitmap.view(np.uint64)).sum())


def first_rows(bitmap: np.ndarray, count: int) -> np.ndarray:
    words = np.flatnonzero(bitmap.view(np.uint64))[:count]
    positions, bits = np.nonzero(np.unpackbits(bitmap.reshape(-1, 8)[words], axis=1))
    return (64 * words[positions] + bits)[:count]


class BitSlicedSums:
    """A sum from 0 to 255 for each row, as a bit-sliced index: plane i is the bitmap of the rows whose sum has bit i.

    >>> sums = BitSlicedSums(4)
    >>> sums.add(5, bitmap_of(np.array([0, 1, 1, 1], bool)))
    >>> sums.add(3, bitmap_of(np.array([0, 0, 1, 0], bool)))
    >>> sums.at(np.arange(4)).tolist(), sums.top_rows(2).tolist()
    ([0, 5, 8, 5], [2, 1])
    """

    def __init__(self, row_count: int) -> None:
        self._planes = np.zeros((_PLANES, len(empty_bitmap(row_count))), np.uint8)

    def add(self, value: int, bitmap: np.ndarray) -> None:
        """Add `value` to the sums of these rows, bit by bit with a carry, as on paper."""
        carry: np.ndarray | None = None  # none below the lowest bit of `value`
        for bit, plane in enumerate(self._planes):
            has_bit = (value >> bit) & 1
            if carry is None:
                if has_bit:
                    carry = plane & bitmap
                    plane ^= bitmap
            elif has_bit:
                next_carry = bitmap & (plane | carry)
                plane ^= bitmap ^ carry
                carry = next_carry
            else:
                next_carry = plane & carry
                plane ^= carry
                carry = next_carry

    def at(self, rows: np.ndarray) -> np.ndarray:
        """int [rows]"""
        bits = (self._planes[:, rows // 8] >> (7 - rows % 8)) & 1  # [planes, rows]
        return 2 ** np.arange(_PLANES) @ bits

    def top_rows(self, count: int, among: np.ndarray | None = None) -> np.ndarray:
        """The `count` rows with the highest sums above 0, highest first. Ties keep their order."""
        tied = np.bitwise_or.reduce(self._planes)  # the rows that the higher bits have not decided on
        if among is not None:
            tied &= among
        chosen = np.zeros_like(tied)
        remaining = count
        for plane in self._planes[::-1]:
            higher = tied & plane
            higher_count = count_rows(higher)
            if higher_count > remaining:
                tied = higher
            else:
                chosen |= higher
                tied ^= higher
                remaining -= higher_count
        rows = np.concatenate([first_rows(chosen, count), first_rows(tied, remaining)])
        return rows[np.argsort(-self.at(rows), kind="stable")]
