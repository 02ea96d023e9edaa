"""`.npy` files that are written and read a few rows at a time."""

import ctypes
import mmap
import os
import sys
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class ArrayWriter:
    """Appends rows to a `.npy` file in constant memory.

    It uses plain writes rather than a memory map, so a full disk is an OSError and not a bus error.
    `rows` continues a file from that row on.
    """

    def __init__(self, path: Path, dtype: DTypeLike, row_shape: tuple[int, ...] = (), rows: int = 0) -> None:
        self.dtype, self.row_shape, self.rows = np.dtype(dtype), row_shape, rows
        self._stream = path.open("rb+" if rows else "wb")
        self._write_header()
        self._stream.truncate(self._stream.tell() + rows * self.dtype.itemsize * int(np.prod(row_shape)))
        self._stream.seek(0, os.SEEK_END)

    def __enter__(self) -> "ArrayWriter":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._stream:
            if error_type is None:
                self.commit()

    def append(self, rows: np.ndarray) -> None:
        """Add [n, *row_shape]."""
        assert rows.shape[1:] == self.row_shape
        self._stream.write(rows.astype(self.dtype, copy=False).tobytes())
        self.rows += len(rows)

    def commit(self) -> None:
        """Make the file on disk a valid array of all rows so far."""
        self._stream.seek(0)
        self._write_header()
        self._stream.seek(0, os.SEEK_END)
        self._stream.flush()
        os.fsync(self._stream.fileno())

    def _write_header(self) -> None:
        # NumPy pads the header so that its length stays the same as the first axis grows.
        shape = (self.rows, *self.row_shape)
        header = {"descr": npy.dtype_to_descr(self.dtype), "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(self._stream, header)


def map_array(path: Path) -> np.ndarray:
    """A read-only view of a `.npy` file, whose rows are read when they are used."""
    return np.asarray(np.load(path, mmap_mode="r"))


def release_pages(*arrays: np.ndarray | None) -> None:
    """Drop what has been read of mapped arrays from this process, so that a pass over a large file stays small."""
    for array in arrays:
        owner: object = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        # A writable map may be copy-on-write, and would lose its changes.
        if isinstance(owner, mmap.mmap) and memoryview(owner).readonly and hasattr(mmap, "MADV_DONTNEED"):
            owner.madvise(mmap.MADV_DONTNEED)


def release_heap() -> None:
    """Hand freed memory back to the system. glibc keeps it, and batches of changing shapes leave gigabytes of holes."""
    if _malloc_trim:
        _malloc_trim(0)


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """[sum of lengths]: the ranges start .. start + length, end to end.

    >>> spans(np.array([10, 3]), np.array([2, 3]))
    array([10, 11,  3,  4,  5])
    """
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
