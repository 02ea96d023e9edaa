"""`embeddings.npz`: any model's single vectors for a collection's images and captions."""

import zipfile
from collections import Counter
from pathlib import Path

import numpy as np

from tern.data.collection import Collection
from tern.errors import TernError, abridge
from tern.files import replacing_file

_ROWS_AT_ONCE = 2048


def write_embeddings(
    file: Path, images: np.ndarray, captions: np.ndarray, collection: Collection, model_hash: str
) -> None:
    """`images` is [images, width] and `captions` [captions, width], in the collection's order."""
    ids = {"image_ids": np.array(collection.image_ids), "caption_ids": np.array(collection.caption_ids)}
    with replacing_file(file) as draft, draft.open("wb") as stream:
        np.savez(stream, images=images, captions=captions, model_sha256=model_hash, allow_pickle=False, **ids)


def read_image_vectors(file: Path) -> tuple[list[str], np.ndarray, str | None]:
    """The images' ids (else their row numbers), unit vectors [images, width], and the hash of the model if given."""
    arrays = _read(file)
    count = len(_vectors(file, arrays, "image"))
    ids = _ids(file, arrays.get("image_ids", np.arange(count)), "image", count)
    made_by = str(arrays["model_sha256"]) if "model_sha256" in arrays else None
    return ids, _unit(_aligned(file, arrays, "image", ids, ids)).astype(np.float32), made_by


def score_embeddings(file: Path, split: Collection, evaluated: Collection) -> np.ndarray:
    """[captions, images]: the cosines for `evaluated`, which is `split` or a protocol's part of it."""
    arrays = _read(file)
    images = _aligned(file, arrays, "image", evaluated.image_ids, split.image_ids)
    captions = _aligned(file, arrays, "caption", evaluated.caption_ids, split.caption_ids)
    if images.shape[1] != captions.shape[1]:
        raise TernError(f"In {file}, images have width {images.shape[1]} but captions {captions.shape[1]}.")
    # Summed in fp64, so that equal vectors get equal scores wherever they fall in a matrix product.
    unit_images = _unit(images)
    scores = np.empty((len(captions), len(images)), dtype=np.float32)
    for start in range(0, len(captions), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        scores[rows] = _unit(captions[rows]) @ unit_images.T
    return scores


def _read(file: Path) -> dict[str, np.ndarray]:
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            names = ("images", "captions", "image_ids", "caption_ids", "model_sha256")
            return {name: archive[name] for name in names if name in archive}
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise TernError(
            f"{file} is not a readable .npz file ({error}). Save plain arrays of numbers or text with numpy.savez."
        ) from error


def _aligned(
    file: Path, arrays: dict[str, np.ndarray], kind: str, wanted: list[str], in_split: list[str]
) -> np.ndarray:
    """[wanted, width]: matched by the file's ids, or else by its order."""
    vectors = _vectors(file, arrays, kind)
    if f"{kind}_ids" in arrays:
        ids = _ids(file, arrays[f"{kind}_ids"], kind, len(vectors))
    elif len(vectors) in (len(wanted), len(in_split)):
        ids = wanted if len(vectors) == len(wanted) else in_split
    else:
        raise TernError(
            f"{file} has {len(vectors):,} {kind}s, but the split has {len(wanted):,}. "
            f"Choose the right split, or add `{kind}_ids` to the file."
        )
    if ids != wanted:
        rows = {item: row for row, item in enumerate(ids)}
        if missing := [item for item in wanted if item not in rows]:
            raise TernError(f"`{kind}_ids` in {file} lacks {len(missing):,} of the split's: {abridge(missing)}.")
        vectors = vectors[[rows[item] for item in wanted]]
    broken = np.flatnonzero(~(np.isfinite(vectors).all(axis=1) & vectors.any(axis=1)))
    if broken.size:
        raise TernError(f"In {file}, the vector of {kind} {wanted[broken[0]]} is all zero, NaN or infinite.")
    return vectors


def _vectors(file: Path, arrays: dict[str, np.ndarray], kind: str) -> np.ndarray:
    vectors = arrays.get(f"{kind}s")
    if vectors is None or vectors.ndim != 2 or not vectors.size or vectors.dtype.kind not in "fiu":
        raise TernError(f"{file} needs an array `{kind}s` of numbers, with shape [{kind}s, width].")
    return vectors


def _ids(file: Path, array: np.ndarray, kind: str, count: int) -> list[str]:
    if array.shape != (count,):
        raise TernError(f"{file} has {count:,} {kind}s but `{kind}_ids` of shape {array.shape}.")
    ids: list[str] = array.astype(str).tolist()
    if repeated := [item for item, times in Counter(ids).items() if times > 1]:
        raise TernError(f"`{kind}_ids` in {file} repeats {abridge(repeated)}. Give each {kind} its own id, once.")
    return ids


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
