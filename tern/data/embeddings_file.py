"""What every format of an embeddings file offers: ids, pooled vectors, and perhaps a vector for each region or word."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tern.data.export_record import ExportRecord
from tern.errors import TernError, abridge

TOKEN_OF = {"image": "region", "caption": "word"}  # names the token arrays, such as `regions` and `region_counts`
ROWS_AT_ONCE = 2048
_ROUNDING = 1e-6  # of a unit vector's length in fp32


@dataclass(frozen=True)
class EmbeddingRows:
    """Consecutive images or captions of a file, with all that it holds of them."""

    ids: list[str]
    vectors: np.ndarray  # [rows, width], of unit length
    texts: dict[str, list[str | None]] = field(default_factory=dict)  # its other columns of text, such as `file`
    fields: list[dict[str, Any]] | None = None
    tokens: np.ndarray | None = None  # [regions or words, width]: every row's, end to end
    token_counts: np.ndarray | None = None  # [rows]
    boxes: np.ndarray | None = None  # [regions, 4]


class EmbeddingsFile(ABC):
    """An open file of embeddings. The methods' `kind` is "image" or "caption"."""

    path: Path
    record: ExportRecord | None = None  # None for a .npz, and for Parquet from another tool or from tern 0.2

    @abstractmethod
    def setting(self, name: str) -> Any:
        """The value of `model_sha256`, `pooling` or `floor_regions`, or None if the file does not record it."""

    @abstractmethod
    def holds(self, kind: str) -> bool:
        """Whether the file has a pooled vector for each item of this kind."""

    @abstractmethod
    def holds_tokens(self, kind: str) -> bool:
        """Whether the file has a vector for each region or word, for late interaction."""

    @abstractmethod
    def shape(self, kind: str) -> tuple[int, ...]:
        """The shape of the pooled vectors: (items, width)."""

    @abstractmethod
    def tokens(self, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """All regions or words end to end, [tokens, width], and how many each image or caption has, [items]."""

    @abstractmethod
    def _ids(self, kind: str) -> list[str] | None: ...

    @abstractmethod
    def _blocks(self, kind: str) -> Iterator[np.ndarray]:
        """The pooled vectors as they are stored, [up to ROWS_AT_ONCE, width] at a time."""

    def ids(self, kind: str) -> list[str] | None:
        """The items' ids, or None if the file has none. Refuses a repeated id."""
        ids = self._ids(kind)
        if repeated := [item for item, times in Counter(ids).items() if times > 1]:
            raise TernError(
                f"`{kind}_ids` in {self.path} repeats {abridge(repeated)}. Give each {kind} its own id, once."
            )
        return ids

    def unit_blocks(self, kind: str, ids: list[str] | None = None) -> Iterator[tuple[list[str], np.ndarray]]:
        """Ids with their L2-normalised vectors, [rows, width] in fp64, a block at a time.

        The ids default to the file's, or else to row numbers.
        """
        count = self.shape(kind)[0]
        ids = ids or self.ids(kind) or [str(row) for row in range(count)]
        if len(ids) != count:
            raise TernError(f"{self.path} has {count:,} {kind}s but {len(ids):,} `{kind}_ids`.")
        start = 0
        for block in self._blocks(kind):
            block_ids = ids[start : start + len(block)]
            start += len(block)
            yield block_ids, self._normalised(kind, block_ids, block.astype(np.float64))

    def rows(self, kind: str, *, with_tokens: bool = True) -> Iterator[EmbeddingRows]:
        """All the items, a block at a time. Only a file with a `record` gives more than ids and vectors."""
        for ids, vectors in self.unit_blocks(kind):
            yield EmbeddingRows(ids, vectors)

    def _normalised(self, kind: str, ids: list[str], vectors: np.ndarray) -> np.ndarray:
        """`vectors` is [rows, width]."""
        norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        broken = np.flatnonzero(~np.isfinite(norms) | (norms == 0))
        if broken.size:
            raise TernError(f"In {self.path}, the vector of {kind} {ids[broken[0]]} is all zero, NaN or infinite.")
        norms[abs(norms - 1) < _ROUNDING] = 1  # so that a vector which is read and written again keeps its bits
        return vectors / norms[:, None]
