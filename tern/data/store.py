"""Reads a store: a folder of images' precomputed region features, with their captions. See docs/formats.md."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tern.data.collection import CaptionedImage, Collection
from tern.data.digests import UNKNOWN, short_digest
from tern.data.field_roles import with_roles
from tern.data.image_set import ImageSet
from tern.data.provenance import Weights, recorded_weights
from tern.data.regions import READY_FEATURES
from tern.data.reranker_data import FILE_PATTERNS, RerankerData, read_origins
from tern.errors import TernError
from tern.io.arrays import map_array, release_pages, spans
from tern.io.files import locate_path
from tern.io.manifest import FolderFormat
from tern.runtime.batching import batches_of

_CONTENTS = ("images.jsonl", "counts.npy", "features.npy", "boxes.npy", "whole.npy", "digests.npy", *FILE_PATTERNS)
STORE = FolderFormat(kind="store", version=2, made_by="`tern prepare`", contents=_CONTENTS)
_IMAGES_HASHED_AT_ONCE = 64
_ALWAYS_WRITTEN = ("id", "captions", "caption_ids", "split", "file", "size")


@dataclass(frozen=True, kw_only=True)
class FeatureSpec:
    """What made a set of region features, and what they hold."""

    extractor: str | None  # None where a model does not say what it was trained on
    width: int
    has_boxes: bool
    has_whole: bool
    weights: Weights | None = field(default=None, compare=False)  # the extractor's, where they were recorded

    @staticmethod
    def of(manifest: dict[str, Any], folder: Path) -> "FeatureSpec":
        """Read the spec from the manifest of the store or run in `folder`."""
        record = manifest["features"]
        return FeatureSpec(**record, weights=recorded_weights(manifest, folder).get(record["extractor"]))

    @property
    def record(self) -> dict[str, Any]:
        """The entry `features` of a manifest. It omits the weights, which belong in the entry `pretrained`."""
        return {name: value for name, value in vars(self).items() if name != "weights"}

    @property
    def pretrained(self) -> dict[str, Weights]:
        """The extractor's weights by its name, if they were recorded."""
        return {str(self.extractor): self.weights} if self.weights else {}

    def has_extractor_of(self, other: "FeatureSpec") -> bool:
        """Whether the same extractor made both. Compares weights if both record them, since a folder may move."""
        if self.weights and other.weights:
            return self.weights.sha256 == other.weights.sha256
        return self.extractor == other.extractor

    def __str__(self) -> str:
        weights = f", weights {self.weights.sha256:.12}" if self.weights else ""
        return f"{self.extractor or 'any extractor'} (width {self.width}{weights})"


class _FeatureHashes(NamedTuple):
    files: str  # a SHA-256 of the files of features, boxes and whole-image vectors
    images: np.ndarray  # uint64 [images]: each image's shortened `rows_digest`


class Store(ImageSet):
    """An open store. Features stay on disk until their rows are asked for.

    It has the groups and weights that it was prepared with, unless `group_field` or `weight_field` names a field.
    `photo_folder` says where its photos are, if they have moved.

    Attributes:
        counts: [images], the number of regions in each image.
        features, boxes: [regions, width] and [regions, 4], one image after another. `boxes` may be None.
        whole: [images, width], a vector of each whole image; or None.
        digests: [images], a hash of each photo's file; or None.
        reranker_data: the arrays that rerankers keep for each image. `reranker_origins` says what made them.
    """

    since = "the store was prepared"
    remedy = "Put it back, or prepare the store again."

    def __init__(
        self,
        folder: Path,
        group_field: str | None = None,
        weight_field: str | None = None,
        photo_folder: Path | None = None,
    ) -> None:
        self.folder = folder
        self._arguments: tuple[Any, ...] = (folder, group_field, weight_field, photo_folder)
        with STORE.opening(folder) as stored:
            manifest = _upgrade_version_1(stored) if stored["version"] == 1 else stored
            self.spec = FeatureSpec.of(manifest, folder)
            collection = Collection(
                images=_read_images(folder / "images.jsonl"),
                photo_folder=photo_folder or locate_path(manifest["photo_folder"], folder),
                kinds=manifest["fields"],
                group_field=manifest["group_field"],
                weight_field=manifest["weight_field"],
                id_field=manifest["id_field"],
            )
            self.counts = np.load(folder / "counts.npy")
            images = manifest["images"]
            regions = int(self.counts.sum())
            if not len(collection) == len(self.counts) == images:
                raise ValueError(f"it should hold {images} images")
            self.features = self._map("features", (regions, self.spec.width))
            self.boxes = self._map("boxes", (regions, 4)) if self.spec.has_boxes else None
            self.whole = self._map("whole", (images, self.spec.width)) if self.spec.has_whole else None
            self.reranker_origins = read_origins(manifest)
            self.reranker_data = RerankerData.open(folder, images)
            if self.reranker_data.arrays.keys() != self.reranker_origins.keys():
                raise ValueError("its rerankers' arrays are not those that store.json lists")
            self.digests = self._map("digests", (images,)) if manifest["has_digests"] else None
        super().__init__(str(folder), with_roles(collection, group_field, weight_field), self.digests)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the store itself, since pickling the memory maps would copy all features."""
        return type(self), self._arguments

    @cached_property
    def starts(self) -> np.ndarray:
        """[images]: the row of each image's first region."""
        return np.cumsum(self.counts) - self.counts

    def region_rows(self, rows: np.ndarray) -> np.ndarray:
        """[regions]: the rows of `features` and `boxes` that belong to these images, image by image."""
        return spans(self.starts[rows], self.counts[rows])

    def check_finite(self, rows: np.ndarray) -> None:
        """Raise an error that names the first of these images with a NaN or an infinity in its features."""
        for row in rows:
            whole_is_finite = self.whole is None or np.isfinite(self.whole[row]).all()
            if not (whole_is_finite and np.isfinite(self.features[self.region_rows(row[None])]).all()):
                raise TernError(
                    f"Image {self.collection.image_ids[row]} in {self.folder} has a NaN or infinite feature. "
                    "Run `tern prepare` again."
                )

    def features_digest(self) -> str:
        """A SHA-256 that changes when any feature or box does. Computing it reads them all."""
        return self._feature_hashes.files

    def rows_digest(self, rows: np.ndarray) -> str:
        """A SHA-256 that changes when any feature or box of these images does."""
        digest = hashlib.sha256(self.counts[rows].tobytes())
        for batch in batches_of(rows, _IMAGES_HASHED_AT_ONCE):
            digest.update(self.features[self.region_rows(batch)].tobytes())
            digest.update(self._boxes_and_whole(batch))
            self.release()
        return digest.hexdigest()

    def all_digests(self, rows: np.ndarray, *, reads_photos: bool = True) -> np.ndarray:
        """uint64 [images, 2]: each image's photo digest and feature digest.

        Ready features seldom need their photos, which may be many. Without `reads_photos`, those are not hashed.
        """
        if self.spec.extractor == READY_FEATURES and not reads_photos:
            photos = np.full(len(rows), UNKNOWN, np.uint64)
        else:
            photos = self.photo_digests(rows)
        return np.stack([photos, self.feature_digests(rows)], axis=1)

    def feature_digests(self, rows: np.ndarray) -> np.ndarray:
        """uint64 [images]: each image's shortened `rows_digest`, which recognises it without its photo."""
        if len(rows) == len(self):  # as in training, which then gets `features_digest` without reading them again
            return self._feature_hashes.images[rows]
        digests = []
        for batch in batches_of(rows, _IMAGES_HASHED_AT_ONCE):
            digests += [self._image_digest(row, self.features[self.region_rows(row[None])].tobytes()) for row in batch]
            self.release()
        return np.array(digests, np.uint64)

    @cached_property
    def _feature_hashes(self) -> _FeatureHashes:
        """Both kinds of hash, from one pass over the features."""
        of_files = hashlib.sha256(self.counts.tobytes())
        of_images = np.empty(len(self), np.uint64)
        file = self.folder / "features.npy"
        with file.open("rb") as stream:
            of_files.update(stream.read(file.stat().st_size - self.features.nbytes))  # the header
            for row in np.arange(len(self)):
                features = stream.read(int(self.counts[row]) * self.features[0].nbytes)
                of_files.update(features)
                of_images[row] = self._image_digest(row, features)
        for name in ("boxes", "whole"):
            if getattr(self, name) is not None:
                with (self.folder / f"{name}.npy").open("rb") as stream:
                    hashlib.file_digest(stream, lambda: of_files)
        self.release()
        return _FeatureHashes(of_files.hexdigest(), of_images)

    def _image_digest(self, row: np.int64, features: bytes) -> int:
        content = self.counts[row].tobytes() + features + self._boxes_and_whole(np.array([row]))
        return short_digest(hashlib.sha256(content).hexdigest())

    def release(self) -> None:
        """Free the memory-mapped pages that have been read, so that a pass over a large store uses little RAM."""
        release_pages(self.features, self.boxes, self.whole)

    def _boxes_and_whole(self, rows: np.ndarray) -> bytes:
        """The bytes of these images' boxes and whole-image vectors."""
        boxes = b"" if self.boxes is None else self.boxes[self.region_rows(rows)].tobytes()
        whole = b"" if self.whole is None else self.whole[rows].tobytes()
        return boxes + whole

    def _map(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        array = map_array(self.folder / f"{name}.npy")
        if array.shape != shape:
            raise ValueError(f"{name}.npy has shape {array.shape}, not {shape}")
        return array


def _upgrade_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """The manifest of a version 1 store, with the fields that version 2 added."""
    added: dict[str, Any] = {
        "fields": {},
        "group_field": None,
        "weight_field": None,
        "id_field": None,
        "has_digests": False,
    }
    return added | manifest


def write_images(file: Path, images: Iterable[CaptionedImage]) -> None:
    """Write a store's images.jsonl: one line per image, with its captions and fields."""
    with file.open("w", encoding="utf-8") as stream:
        for image in images:
            stream.write(json.dumps(image_as_json(image)) + "\n")


def _read_images(file: Path) -> tuple[CaptionedImage, ...]:
    with file.open(encoding="utf-8") as stream:
        return tuple(image_from_json(json.loads(line)) for line in stream)


def image_as_json(image: CaptionedImage) -> dict[str, Any]:
    return {key: value for key, value in asdict(image).items() if value or key in _ALWAYS_WRITTEN}


def image_from_json(fields: dict[str, Any]) -> CaptionedImage:
    tuples: dict[str, Any] = {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
    return CaptionedImage(**fields | tuples)
