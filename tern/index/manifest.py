"""An index's manifest, `index.json`, as typed records: its model, its source and its segments. See docs/formats.md.

These are plain dataclasses so that an update which finds no change does not have to import pydantic, which is slow.
"""

import dataclasses
import logging
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tern.data.reranker_data import RerankerOrigins, origin_fields, read_origins
from tern.index.format import INDEX, MANIFEST_FILE, MODEL_FOLDER, SPARE_MANIFEST_FILE, has_sizes, segment_folder
from tern.index.version_1.manifest import upgrade_manifest
from tern.index.version_2 import with_conventions
from tern.io.files import replacing_file
from tern.models.run import RUN

log = logging.getLogger(__name__)

T = TypeVar("T")

RecordedPath = dict[str, str]  # from `record_path`, for `locate_path`


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    """The model that encoded the index."""

    path: str  # the model's folder, or its name on the hub
    sha256: str
    dimensions: int | None = None  # set if the vectors are truncated to this many dimensions (Matryoshka)

    def as_json(self) -> dict[str, Any]:
        return _without_nulls(asdict(self))


@dataclass(frozen=True, kw_only=True)
class SourceRecord:
    """What the index was last updated from, and the options that it was read with."""

    kind: str | None  # folder, table, store or embeddings; None if that is not known
    path: RecordedPath | None
    images: RecordedPath | None = None  # the folder of a table's photos
    encoding: str | None = None
    id_field: str | None = None
    image_field: str | None = None
    caption_field: str | None = None
    has_real_folders: bool = False  # whether the folders that the table names have been found on disk
    digest: str | None = None  # `Listing.digest` at the last update; None once the index has been edited
    unread: list[str] = field(default_factory=list)  # the files of the photos that were skipped


@dataclass(frozen=True, kw_only=True)
class SegmentRecord:
    """One segment: a folder of rows that never change."""

    generation: int  # the change that wrote it
    id: str
    rows: int  # including deleted rows
    deleted: str | None = None  # the file that lists its deleted rows
    sizes: dict[str, int] = field(default_factory=dict)  # each file's size in bytes


@dataclass(frozen=True, kw_only=True)
class GalleryRecord:
    """All images, or all captions. The FAISS structure described is that of the oldest segment, the largest."""

    factory: str = "Flat"
    # An exact structure is not tuned, and has none of these four.
    parameters: str | None = None  # such as "nprobe=8"
    recall: float | None = None  # as measured, against exact search
    depth: int | None = None  # the k of that recall@k
    queries: str | None = None  # what it was measured with: "captions", "images" or "stock sentences"
    count: int = 0  # the number of rows that are not deleted
    segments: tuple[SegmentRecord, ...] = ()  # oldest first


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The contents of `index.json`. The defaults describe an empty index."""

    version: int = INDEX.version
    generation: int | None = None  # the number of the last change; None until the first build has finished
    state: str | None = None  # a token that differs after every change, and after a rebuild
    model: ModelRecord
    model_sizes: dict[str, int] = field(default_factory=dict)  # the size of each file in the model's copy
    precision: str | None = "fp32"  # the lowest precision in which photos were encoded, if known
    default_precision: str | None = None  # set if only some update was asked for that lower one
    reranker_origins: RerankerOrigins = field(default_factory=dict)  # what made each reranker's data
    source: SourceRecord | None = None
    photo_folder: RecordedPath | None = None
    factory: str | None = None  # the FAISS factory string that the user chose, if any
    recall: float | None = None  # the recall target that the user chose, if any
    fields: dict[str, str] = field(default_factory=dict)  # the kind of each field
    chosen_kinds: dict[str, str] = field(default_factory=dict)  # as the user wrote them, such as date:%d/%m/%Y
    conventions: dict[str, str] = field(default_factory=dict)  # by field, such as day-first, for a table in doubt
    text_fields: list[str] = field(default_factory=list)  # those that keywords search, the most important first
    caption_fields: list[str] = field(default_factory=list)  # the fields whose columns are also the captions
    group_field: str | None = None
    id_field: str | None = None
    has_added: bool = False  # whether `Index.add` has ever been used
    has_overrides: bool = False  # whether `Index.update` has ever changed a field of the source
    absent_edits: str | None = None  # the file of the `AbsentEdits`
    reencoded: dict[str, str | int] | None = None  # the index that this one was made `from`, and in which `generation`
    discarded: list[str] = field(default_factory=list)  # copies of photos that the last change deleted
    images: GalleryRecord = GalleryRecord()
    captions: GalleryRecord = GalleryRecord()

    @property
    def galleries(self) -> dict[str, GalleryRecord]:
        return {"images": self.images, "captions": self.captions}

    @property
    def usual_precision(self) -> str | None:
        """That of new photos, unless another is asked for."""
        return self.default_precision or self.precision

    @property
    def next_generation(self) -> int:
        return (self.generation or 0) + 1


def read_manifest(index: Path) -> Manifest:
    with INDEX.opening(index) as stored:
        values = with_conventions(upgrade_manifest(stored, index / MANIFEST_FILE))
        values["model"] = _from_json(ModelRecord, values["model"])
        values["reranker_origins"] = read_origins(stored)
        if values.get("source"):
            values["source"] = _from_json(SourceRecord, values["source"])
        for name in values.keys() & {"images", "captions"}:
            segments = tuple(_from_json(SegmentRecord, segment) for segment in values[name]["segments"])
            values[name] = _from_json(GalleryRecord, values[name] | {"segments": segments})
        return _from_json(Manifest, values)


def read_manifest_if_any(folder: Path) -> Manifest | None:
    return read_manifest(folder) if INDEX.holds(folder) else None


def write_manifest(index: Path, manifest: Manifest) -> None:
    """Replace `index.json` atomically. It gets a new `state`, by which readers notice the change."""
    values = asdict(manifest)
    del values["version"]
    values["state"] = uuid.uuid4().hex
    values["model"] = manifest.model.as_json()
    values.update(origin_fields(values.pop("reranker_origins")))
    values["images"] = _without_nulls(values["images"])
    values["captions"] = _without_nulls(values["captions"])
    if manifest.generation is None:
        del values["images"]
    if not manifest.captions.count:
        del values["captions"]
    INDEX.write(index, values)


def write_spare_manifest(index: Path) -> None:
    with replacing_file(index / SPARE_MANIFEST_FILE) as draft:
        shutil.copyfile(index / MANIFEST_FILE, draft)


def mend_manifest(index: Path) -> None:
    """Restore a damaged or missing manifest from its spare. The caller must hold the write lock (`sole_writer`)."""
    if not INDEX.holds(index) and (index / SPARE_MANIFEST_FILE).is_file():
        log.warning("%s is damaged, so its spare copy takes its place.", index / MANIFEST_FILE)
        with replacing_file(index / MANIFEST_FILE) as draft:
            shutil.copyfile(index / SPARE_MANIFEST_FILE, draft)


def has_whole_model(index: Path, manifest: Manifest) -> bool:
    """Whether the files of the model's copy have the sizes that the manifest records."""
    return RUN.holds(index / MODEL_FOLDER) and has_sizes(index / MODEL_FOLDER, manifest.model_sizes)


def has_whole_segments(index: Path, manifest: Manifest, gallery: str) -> bool:
    """Whether the files of the images, or of the captions, have the sizes that the manifest records."""
    segments = manifest.galleries[gallery].segments
    return all(has_sizes(segment_folder(index, gallery, segment.generation), segment.sizes) for segment in segments)


def _from_json(record_type: type[T], values: Mapping[str, Any]) -> T:
    """Keys that the record has no field for are ignored."""
    names = {attribute.name for attribute in dataclasses.fields(record_type)}  # type: ignore[arg-type]
    return record_type(**{name: values[name] for name in values if name in names})


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
