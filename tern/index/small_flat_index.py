"""Exact search in a small segment with PyTorch alone, so that a small index never loads FAISS; see `load_faiss`.

Its file is that of FAISS's `IndexFlatIP`, byte for byte, so either can read what the other wrote.
"""

import struct
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

_MAX_VALUES = 1 << 23  # vectors times width. A CPU scans this many in about two milliseconds
_SCORES_PER_BLOCK = 1 << 22
_UNUSED = 1 << 20  # what FAISS writes in two fields that it no longer reads
_INNER_PRODUCT = 0


def is_small(count: int, width: int) -> bool:
    return count * width <= _MAX_VALUES


class SmallFlatIndex:
    """The part of a FAISS index's interface that a shortlist uses."""

    def __init__(self, vectors: np.ndarray) -> None:
        """`vectors`, [rows, width], may be memory-mapped."""
        self._vectors = vectors
        self.ntotal = len(vectors)

    def is_saved_in(self, data: np.ndarray) -> bool:
        """Whether a file's bytes are a whole flat index of this shape."""
        header = self._header()
        return data.size == len(header) + 4 * self._vectors.size and data[: len(header)].tobytes() == header

    def write(self, file: Path) -> None:
        file.write_bytes(self._header() + self._vectors.astype("<f4").tobytes())

    def search(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The best inner products and their rows, [queries, count] each."""
        blocks = torch.tensor(queries, dtype=torch.float32).split(max(1, _SCORES_PER_BLOCK // self.ntotal))
        best = [(block @ self._float32.T).topk(count) for block in blocks]
        return torch.cat([top.values for top in best]).numpy(), torch.cat([top.indices for top in best]).numpy()

    @cached_property
    def _float32(self) -> torch.Tensor:
        """[rows, width], at most 32 MiB. The file's own copy is not aligned for a matrix product."""
        return torch.tensor(self._vectors).float()

    def _header(self) -> bytes:
        count, width = self._vectors.shape
        is_trained = True
        return struct.pack(
            "<4siqqq?iQ", b"IxFI", width, count, _UNUSED, _UNUSED, is_trained, _INNER_PRODUCT, count * width
        )
