"""Any model's vectors for a collection's images and captions, as a file. See docs/formats.md."""

import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from tern.errors import TernError, abridge
from tern.io.npy import ARCHIVE_DAMAGE, ArrayHeader, read_header
from tern.runtime.batching import batches_of

TOKEN_OF = {"image": "region", "caption": "word"}
ROWS_AT_ONCE = 2048


def open_embeddings(path: Path) -> "EmbeddingsFile":
    if path.suffix == ".parquet":
        from tern.data.embeddings_parquet import ParquetEmbeddings

        return ParquetEmbeddings(path)
    return NpzEmbeddings(path)


class EmbeddingsFile:
    """Reads the vectors of one `kind`, "image" or "caption". A subclass writes the methods that raise."""

    path: Path

    def setting(self, name: str) -> Any:
        """`model_sha256`, `pooling` or `floor_regions`; None where the file does not say."""
        raise NotImplementedError

    def holds(self, kind: str) -> bool:
        raise NotImplementedError

    def holds_tokens(self, kind: str) -> bool:
        raise NotImplementedError

    def shape(self, kind: str) -> tuple[int, ...]:
        raise NotImplementedError

    def tokens(self, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """All regions or words end to end, [tokens, width], and how many each image or caption has."""
        raise NotImplementedError

    def _ids(self, kind: str) -> list[str] | None:
        raise NotImplementedError

    def _blocks(self, kind: str) -> Iterator[np.ndarray]:
        raise NotImplementedError

    def ids(self, kind: str) -> list[str] | None:
        ids = self._ids(kind)
        if repeated := [item for item, times in Counter(ids).items() if times > 1]:
            raise TernError(
                f"`{kind}_ids` in {self.path} repeats {abridge(repeated)}. Give each {kind} its own id, once."
            )
        return ids

    def unit_blocks(self, kind: str, ids: list[str] | None = None) -> Iterator[tuple[list[str], np.ndarray]]:
        """Ids with their vectors, [rows, width] in fp64 and of unit length. The ids default to the file's, or else
        to row numbers."""
        count, start = self.shape(kind)[0], 0
        if len(ids := ids or self.ids(kind) or [str(row) for row in range(count)]) != count:
            raise TernError(f"{self.path} has {count:,} {kind}s but {len(ids):,} `{kind}_ids`.")
        for block in self._blocks(kind):
            own, block, start = ids[start : start + len(block)], block.astype(np.float64), start + len(block)
            lengths = np.linalg.norm(block, axis=1, keepdims=True)
            if (broken := np.flatnonzero(~np.isfinite(lengths) | (lengths == 0))).size:
                raise TernError(f"In {self.path}, the vector of {kind} {own[broken[0]]} is all zero, NaN or infinite.")
            yield own, block / lengths


class NpzEmbeddings(EmbeddingsFile):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._archive() as archive:
            self._names = {name.removesuffix(".npy") for name in archive.namelist()}
        self.setting("model_sha256")  # so that a pickle there is refused at once

    def setting(self, name: str) -> Any:
        return self._array(name).squeeze().tolist() if name in self._names else None

    def holds(self, kind: str) -> bool:
        return f"{kind}s" in self._names

    def holds_tokens(self, kind: str) -> bool:
        return {f"{TOKEN_OF[kind]}s", f"{TOKEN_OF[kind]}_counts"} <= self._names

    def shape(self, kind: str) -> tuple[int, ...]:
        with self._vectors(kind) as (_, header):
            return header.shape

    def tokens(self, kind: str) -> tuple[np.ndarray, np.ndarray]:
        noun = TOKEN_OF[kind]
        values, counts = self._array(f"{noun}s"), self._array(f"{noun}_counts")
        if counts.ndim != 1 or not counts.size or counts.dtype.kind not in "iu" or counts.min() < 1:
            raise TernError(f"`{noun}_counts` in {self.path} must hold a whole number of at least 1 for each {kind}.")
        if values.ndim == 3 and len(values) == len(counts) and counts.max() <= values.shape[1]:
            values = values[np.arange(values.shape[1]) < counts[:, None]]
        if values.ndim != 2 or len(values) != counts.sum() or values.dtype.kind not in "fiu":
            raise TernError(
                f"`{noun}s` in {self.path} has shape {values.shape}. For its `{noun}_counts`, it must hold numbers of "
                f"shape [{counts.sum()}, width], or padded as [{len(counts)}, {counts.max()} or more, width]."
            )
        return values, counts.astype(np.int64)

    def _ids(self, kind: str) -> list[str] | None:
        if f"{kind}_ids" not in self._names:
            return None
        if (array := self._array(f"{kind}_ids")).ndim != 1:
            raise TernError(f"`{kind}_ids` in {self.path} has shape {array.shape}. Give one id for each {kind}.")
        return list(array.astype(str).tolist())

    def _blocks(self, kind: str) -> Iterator[np.ndarray]:
        with self._vectors(kind) as (stream, header):
            if header.fortran_order:
                yield from batches_of(self._array(f"{kind}s"), ROWS_AT_ONCE)
                return
            count, width = header.shape
            for rows in batches_of(range(count), ROWS_AT_ONCE):
                values = stream.read(len(rows) * width * header.dtype.itemsize)
                yield np.frombuffer(values, header.dtype).reshape(len(rows), width)

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except TernError:
            raise
        except (*ARCHIVE_DAMAGE, KeyError) as error:
            raise TernError(
                f"{self.path} is not a readable .npz file ({error}). Save plain arrays with numpy.savez."
            ) from error

    @contextmanager
    def _member(self, name: str) -> Iterator[tuple[IO[bytes], ArrayHeader]]:
        """Open the array `name`: yields a stream positioned at its first value, and its header."""
        with self._archive() as archive, archive.open(f"{name}.npy") as stream:
            try:
                header = read_header(stream, or_text=True)
            except ValueError as error:
                raise ValueError(f"`{name}`: {error}") from error
            if header.file_bytes > archive.getinfo(f"{name}.npy").file_size:
                raise ValueError(f"`{name}` is cut short")
            yield stream, header

    def _array(self, name: str) -> np.ndarray:
        with self._member(name) as (stream, header):
            stream.seek(0)
            array = npy.read_array(stream, allow_pickle=False)
            if header.dtype.kind == "U":  # NumPy takes any four bytes for a character, and Python does not
                array.astype(array.dtype.newbyteorder("<")).tobytes().decode("utf-32-le", "surrogatepass")
            return np.char.decode(array, "utf-8") if header.dtype.kind == "S" else array

    @contextmanager
    def _vectors(self, kind: str) -> Iterator[tuple[IO[bytes], ArrayHeader]]:
        refusal = TernError(f"{self.path} needs an array `{kind}s` of numbers, with shape [{kind}s, width].")
        if not self.holds(kind):
            raise refusal
        with self._member(f"{kind}s") as (stream, header):
            if len(header.shape) != 2 or 0 in header.shape or header.dtype.kind not in "fiu":
                raise refusal
            yield stream, header
