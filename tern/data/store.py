"""The store: every image's regions once, memory-mapped, with its captions. See docs/formats.md."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tern.data.collection import CaptionedImage, Collection
from tern.data.graphs import Graphs
from tern.data.provenance import Weights, recorded_weights
from tern.errors import TernError
from tern.io.arrays import map_array, release_pages, spans
from tern.io.files import locate_path
from tern.io.manifest import FolderFormat
from tern.runtime.batching import batches_of

_CONTENTS = ("images.jsonl", "counts.npy", "features.npy", "boxes.npy", "whole.npy", "graph_*.npy")
STORE = FolderFormat(kind="store", version=1, made_by="`tern prepare`", contents=_CONTENTS)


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
        """From the manifest of the store or run in `folder`."""
        own = manifest["features"]
        return FeatureSpec(**own, weights=recorded_weights(manifest, folder).get(own["extractor"]))

    @property
    def record(self) -> dict[str, Any]:
        """A manifest's `features`. The weights go under its `pretrained`."""
        return {name: value for name, value in vars(self).items() if name != "weights"}

    @property
    def pretrained(self) -> dict[str, Weights]:
        return {str(self.extractor): self.weights} if self.weights else {}

    def has_extractor_of(self, other: "FeatureSpec") -> bool:
        """By their weights where both have recorded them, since a folder may move; else by name."""
        if self.weights and other.weights:
            return self.weights.sha256 == other.weights.sha256
        return self.extractor == other.extractor

    def __str__(self) -> str:
        weights = f", weights {self.weights.sha256:.12}" if self.weights else ""
        return f"{self.extractor or 'any extractor'} (width {self.width}{weights})"


class Store:
    """An open store. Features stay on disk until their rows are asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with STORE.opening(folder) as manifest:
            self.spec = FeatureSpec.of(manifest, folder)
            self.collection = Collection(
                images=_read_images(folder / "images.jsonl"),
                photo_folder=locate_path(manifest["photo_folder"], folder),
            )
            self.counts = np.load(folder / "counts.npy")
            images, regions = manifest["images"], int(self.counts.sum())
            if not len(self.collection) == len(self.counts) == images:
                raise ValueError(f"it should hold {images} images")
            self.features = self._map("features", (regions, self.spec.width))
            self.boxes = self._map("boxes", (regions, 4)) if self.spec.has_boxes else None
            self.whole = self._map("whole", (images, self.spec.width)) if self.spec.has_whole else None
            self.graph_origin: dict[str, Any] | None = manifest.get("graphs")
            self.graphs = Graphs.open(folder, images) if self.graph_origin else None

    @cached_property
    def starts(self) -> np.ndarray:
        """[images]: the row of each one's first region."""
        return np.cumsum(self.counts) - self.counts

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {image_id: row for row, image_id in enumerate(self.collection.image_ids)}

    def rows(self, images: Iterable[CaptionedImage]) -> np.ndarray:
        """[images]: where these images lie in the store."""
        return np.array([self._rows[image.id] for image in images], dtype=np.int64)

    def region_rows(self, rows: np.ndarray) -> np.ndarray:
        """[regions]: the rows of `features` and `boxes` that belong to these images, image by image."""
        return spans(self.starts[rows], self.counts[rows])

    def check_finite(self, rows: np.ndarray) -> None:
        """Name the first of these images that has a NaN or an infinity in its features."""
        for row in rows:
            whole_is_finite = self.whole is None or np.isfinite(self.whole[row]).all()
            if not (whole_is_finite and np.isfinite(self.features[self.region_rows(row[None])]).all()):
                raise TernError(
                    f"Image {self.collection.image_ids[row]} in {self.folder} has a NaN or infinite feature. "
                    "Run `tern prepare` again."
                )

    def features_digest(self) -> str:
        """Changes when any feature or box does. It reads them all."""
        digest = hashlib.sha256(self.counts.tobytes())
        for name in ("features", "boxes", "whole"):
            if getattr(self, name) is not None:
                with (self.folder / f"{name}.npy").open("rb") as stream:
                    hashlib.file_digest(stream, lambda: digest)
        return digest.hexdigest()

    def rows_digest(self, rows: np.ndarray) -> str:
        """Changes when any feature or box of these images does."""
        digest = hashlib.sha256(self.counts[rows].tobytes())
        for part in batches_of(rows, 64):
            regions = self.region_rows(part)
            for array, own in ((self.features, regions), (self.boxes, regions), (self.whole, part)):
                digest.update(b"" if array is None else array[own].tobytes())
            self.release()
        return digest.hexdigest()

    def release(self) -> None:
        """Forget the pages that have been read, so that a pass over a large store stays small."""
        release_pages(self.features, self.boxes, self.whole)

    def _map(self, name: str, shape: tuple[int, int]) -> np.ndarray:
        array = map_array(self.folder / f"{name}.npy")
        if array.shape != shape:
            raise ValueError(f"{name}.npy has shape {array.shape}, not {shape}")
        return array


def write_images(file: Path, images: Iterable[CaptionedImage]) -> None:
    with file.open("w", encoding="utf-8") as stream:
        stream.writelines(json.dumps(asdict(image)) + "\n" for image in images)


def _read_images(file: Path) -> tuple[CaptionedImage, ...]:
    with file.open(encoding="utf-8") as stream:
        return tuple(json.loads(line, object_hook=_image) for line in stream)


def _image(fields: dict[str, Any]) -> CaptionedImage:
    tuples: dict[str, Any] = {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
    return CaptionedImage(**fields | tuples)
