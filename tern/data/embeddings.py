"""`embeddings.npz`: any model's single vectors for a collection's images and captions."""

import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from tern.data.collection import Collection
from tern.errors import TernError, abridge
from tern.io.files import replacing_file
from tern.io.npy import ARCHIVE_DAMAGE, ArrayHeader, read_header

_ROWS_AT_ONCE = 2048


def write_embeddings(
    file: Path, images: np.ndarray, captions: np.ndarray, collection: Collection, model_hash: str
) -> None:
    """Save `images`, [images, width], and `captions`, [captions, width], which are in the collection's order."""
    ids = {"image_ids": np.array(collection.image_ids), "caption_ids": np.array(collection.caption_ids)}
    with replacing_file(file) as draft, draft.open("wb") as stream:
        np.savez(stream, images=images, captions=captions, model_sha256=model_hash, allow_pickle=False, **ids)


class EmbeddingsFile:
    """Reads the vectors of one `kind`, "image" or "caption", a block at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._archive() as archive:
            self._names = {name.removesuffix(".npy") for name in archive.namelist()}
        self.model_hash = str(self._array("model_sha256")) if "model_sha256" in self._names else None

    def holds(self, kind: str) -> bool:
        return f"{kind}s" in self._names

    def shape(self, kind: str) -> tuple[int, ...]:
        with self._vectors(kind) as (_, header):
            return header.shape

    def ids(self, kind: str) -> list[str] | None:
        if f"{kind}_ids" not in self._names:
            return None
        array, count = self._array(f"{kind}_ids"), self.shape(kind)[0]
        if array.shape != (count,):
            raise TernError(f"{self.path} has {count:,} {kind}s but `{kind}_ids` of shape {array.shape}.")
        ids: list[str] = array.astype(str).tolist()
        if repeated := [item for item, times in Counter(ids).items() if times > 1]:
            raise TernError(
                f"`{kind}_ids` in {self.path} repeats {abridge(repeated)}. Give each {kind} its own id, once."
            )
        return ids

    def unit_blocks(self, kind: str, ids: list[str] | None = None) -> Iterator[tuple[list[str], np.ndarray]]:
        """Ids with their vectors, [rows, width] in fp64 and of unit length. The ids default to the file's, or else
        to row numbers."""
        ids = ids or self.ids(kind) or [str(row) for row in range(self.shape(kind)[0])]
        with self._vectors(kind) as (stream, header):
            (count, width), dtype = header.shape, header.dtype
            whole = self._array(f"{kind}s") if header.fortran_order else None
            for start in range(0, count, _ROWS_AT_ONCE):
                own = ids[start : start + _ROWS_AT_ONCE]
                if whole is None:
                    values = stream.read(len(own) * width * dtype.itemsize)
                    block = np.frombuffer(values, dtype).reshape(len(own), width)
                else:
                    block = whole[start : start + _ROWS_AT_ONCE]
                block = block.astype(np.float64)
                lengths = np.linalg.norm(block, axis=1, keepdims=True)
                if (broken := np.flatnonzero(~np.isfinite(lengths) | (lengths == 0))).size:
                    raise TernError(
                        f"In {self.path}, the vector of {kind} {own[broken[0]]} is all zero, NaN or infinite."
                    )
                yield own, block / lengths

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


def score_embeddings(path: Path, split: Collection, evaluated: Collection) -> np.ndarray:
    """[captions, images]: cosine similarities for `evaluated`, which is `split` or a protocol's subset of it."""
    file = EmbeddingsFile(path)
    images = _aligned(file, "image", evaluated.image_ids, split.image_ids)
    captions = _aligned(file, "caption", evaluated.caption_ids, split.caption_ids)
    if images.shape[1] != captions.shape[1]:
        raise TernError(f"In {path}, images have width {images.shape[1]} but captions {captions.shape[1]}.")
    return _cosines(captions, images)


def score_image_embeddings(path: Path, split: Collection) -> np.ndarray:
    """[query images, images]: the cosine similarities between the split's images."""
    images = _aligned(EmbeddingsFile(path), "image", split.image_ids, split.image_ids)
    return _cosines(images, images)


def _cosines(queries: np.ndarray, images: np.ndarray) -> np.ndarray:
    # Summed in fp64, so that equal vectors get equal scores wherever they fall in a matrix product.
    scores = np.empty((len(queries), len(images)), dtype=np.float32)
    for start in range(0, len(queries), _ROWS_AT_ONCE):
        scores[start : start + _ROWS_AT_ONCE] = queries[start : start + _ROWS_AT_ONCE] @ images.T
    return scores


def _aligned(file: EmbeddingsFile, kind: str, wanted: list[str], in_split: list[str]) -> np.ndarray:
    """[wanted, width]: the unit vectors of the `wanted` ids, matched by the file's ids or else by its row order."""
    (count, width), ids = file.shape(kind), file.ids(kind)
    if ids is None and count not in (len(wanted), len(in_split)):
        raise TernError(
            f"{file.path} has {count:,} {kind}s, but the split has {len(wanted):,}. "
            f"Choose the right split, or add `{kind}_ids` to the file."
        )
    ids = ids or (wanted if count == len(wanted) else in_split)
    places = {item: place for place, item in enumerate(wanted)}
    if missing := sorted(places.keys() - ids, key=places.__getitem__):
        raise TernError(f"`{kind}_ids` in {file.path} lacks {len(missing):,} of the split's: {abridge(missing)}.")
    vectors = np.empty((len(wanted), width))
    for own, block in file.unit_blocks(kind, ids):
        vectors[[places[item] for item in own if item in places]] = block[[item in places for item in own]]
    return vectors
