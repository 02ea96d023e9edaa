"""Gives an export its batches of embeddings: by encoding a source's split or photos, or from an index or a folder."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tern.backbones.readable import find_readable
from tern.data.captions import read_photo_folder
from tern.data.collection import Collection
from tern.data.embeddings_parquet import open_export_folder
from tern.data.export_folder import is_export_folder
from tern.data.export_record import ExportRecord
from tern.data.field_columns import FieldColumn, choose_columns
from tern.data.image_set import ImageSet
from tern.data.photos import photo_stamp
from tern.data.store import Store
from tern.errors import TernError
from tern.export.record import record_of_model, widths_of
from tern.index.format import INDEX
from tern.index.items import Entries, Item
from tern.index.sources.base import IndexSource
from tern.index.sources.embeddings import encoding_of, items_of
from tern.index.sources.photos import PhotoFilesSource, encode_photos
from tern.index.sources.store import StoreIndexSource
from tern.models.dual_encoder import DualEncoder
from tern.models.formulas import floors_regions, pooling_of
from tern.models.saving import load_model, model_identity
from tern.runtime.batching import batches_of
from tern.runtime.distributed import from_leader
from tern.runtime.progress import progress

_IN_OTHER_SPLITS = "they are in other splits, which `split=all` includes"
_IDS_AT_ONCE = 65_536


@dataclass(frozen=True, kw_only=True)
class ExportSource:
    """Encoded images and captions, each to be read once, with what a file, a database and the log say about them."""

    name: str  # as a message calls it
    location: Path  # absolute. It tells one source's collection in a database from another's
    identity: dict[str, Any]  # the model's `path` and `sha256`, and any `dimensions`
    model: DualEncoder | None  # None where the vectors are read without it
    pooling: str  # one of `FORMULAS`, or the class's name of a custom scorer
    floor_regions: bool  # whether a region's cosine with its best word counts as at least 0
    widths: list[int]  # of the single vectors, and then of the regions and words if there are any
    images: Iterator[Entries]
    captions: Iterator[Entries]
    image_ids: Callable[[], Iterator[Sequence[str]]]  # in batches, without reading a vector
    image_count: int  # exported or not
    caption_count: int
    why_left_out: str = ""  # of the images that are not
    photo_folder: Path | None  # absolute: what an item's `file` is relative to, unless an index keeps the photo
    path: Callable[[Item], Path | None]  # of an item's photo
    columns: Sequence[FieldColumn] = ()  # one for each field that an image has
    precision: str | None = None  # in which the photos were encoded, if known
    text_fields: Sequence[str] = ()  # those that keywords search
    group_field: str | None = None  # the field by which images count as the same thing
    id_field: str | None = None  # the field with a catalogue's ids, where an id may have several images

    @property
    def field_kinds(self) -> dict[str, str]:
        """By field: text, number, date or boolean."""
        return {column.field: column.kind for column in self.columns}

    @property
    def list_fields(self) -> frozenset[str]:
        """Those in which any image has a list. Another image may have a single value there."""
        return frozenset(column.field for column in self.columns if column.is_list)

    def record(self, tokens: bool) -> ExportRecord:
        """What Parquet files say of it, that hold its regions and words or not."""
        # An index may have no photos but those in its own folder.
        photo_folder = self.photo_folder or (self.location if INDEX.holds(self.location) else None)
        return replace(
            record_of_model(self.identity, self.pooling, self.floor_regions, self.widths, tokens),
            precision=self.precision,
            columns=self.columns,
            photo_folder=photo_folder,
            text_fields=self.text_fields,
            group_field=self.group_field,
            id_field=self.id_field,
        )

    def with_portable_files(self, entries: Entries) -> Entries:
        """The entries with each `file` relative to the record's photo folder, or else absolute."""
        items = []
        for item in entries.items:
            if item.is_copied and self.photo_folder:
                item = item._replace(file=str(self.path(item)))
            elif not self.photo_folder and not self.path(item):
                item = item._replace(file=None)
            items.append(item)
        return replace(entries, items=items)


def open_encoded(source: Path, trust_code: bool = False) -> ExportSource:
    """Open a source whose vectors are encoded already: an index, or a folder that `tern export` wrote."""
    if is_export_folder(source):
        return from_folder(source)
    INDEX.check(source)
    return from_index(source, trust_code)


def from_split(
    images: ImageSet, split: str, run: Path, device: torch.device, trust_code: bool, dimensions: int | None
) -> ExportSource:
    """The images and captions of one split of a store, or of any other source."""
    collection = images.collection.split(split)
    rows = images.rows(collection.images)
    model = load_model(run, device, trust_code=trust_code, dimensions=dimensions)
    encoder: IndexSource
    if isinstance(images, Store):
        if not model.reads_stored_regions:
            from_leader(lambda: images.check_photos(rows))
        encoder = StoreIndexSource(images, collection, model)
        why_left_out = _IN_OTHER_SPLITS
    else:
        collection = collection.where(from_leader(lambda: find_readable(images, rows)))
        stamps = {image.id: photo_stamp(collection, image) for image in collection.images}
        encoder = PhotoFilesSource(collection, model, stamps)
        encoder.fields = {image.id: image.fields_with_split for image in collection.images}
        why_left_out = _IN_OTHER_SPLITS if len(collection) == len(rows) else f"{_IN_OTHER_SPLITS}, or are unreadable"
    is_whole = split == "all" or not images.collection.has_splits
    return ExportSource(
        name=f"all of {images.name}" if is_whole else f"the {split} split of {images.name}",
        location=Path(images.name).resolve(),
        identity=model_identity(run, model),
        **_of_model(model),
        **_of_collection(collection),
        images=encoder.images(),
        captions=encoder.captions(),
        image_count=len(images),
        why_left_out=why_left_out,
        precision=encoder.precision,
    )


def from_photos(
    folder: Path, run: Path, device: torch.device, trust_code: bool, dimensions: int | None
) -> ExportSource:
    photos = read_photo_folder(folder)
    model = load_model(run, device, trust_code=trust_code, dimensions=dimensions)
    model.check_reads_photos()
    return ExportSource(
        name=f"all of {folder}",
        location=folder.resolve(),
        identity=model_identity(run, model),
        **_of_model(model),
        **_of_collection(photos),
        images=encode_photos(photos, model),
        captions=iter(()),
        image_count=len(photos),
        why_left_out="they could not be read",
        precision="fp32",
    )


def from_index(folder: Path, trust_code: bool) -> ExportSource:
    from tern.index.snapshot import IndexSnapshot  # imports FAISS, which the other sources do without

    index = IndexSnapshot(folder, trust_code=trust_code)
    if not len(index.images):
        raise TernError(f"{folder} holds no images, so there is nothing to export.")
    kinds = {field.name: field.kind for field in index.fields}
    segments = index.images.segments
    return ExportSource(
        name=f"all of {folder}",
        location=folder.resolve(),
        identity=index.identity,
        **_of_model(index.model),
        images=_with_progress("Exporting images", len(index.images), index.images.batches()),
        captions=_with_progress("Exporting captions", len(index.captions), index.captions.batches()),
        image_ids=lambda: map(segments.ids, batches_of(segments.live_rows, _IDS_AT_ONCE)),
        image_count=len(index.images),
        caption_count=len(index.captions),
        photo_folder=index.photo_folder and index.photo_folder.resolve(),
        path=index.path,
        columns=choose_columns((item.fields for item in index.images), kinds) if kinds else (),
        precision=index.manifest.precision,
        text_fields=index.manifest.text_fields,
        group_field=index.manifest.group_field,
        id_field=index.manifest.id_field,
    )


def from_folder(folder: Path) -> ExportSource:
    """A folder that `tern export` wrote. Its model is not loaded."""
    files = open_export_folder(folder)
    record = files.record
    assert record is not None
    if record.lacks_tokens:
        raise TernError(f"{folder} lacks the regions by which its model ranks. Export it again, with `tokens=True`.")

    def batches(kind: str) -> Iterator[Entries]:
        if files.holds(kind):
            entries = (Entries(items_of(rows), encoding_of(rows)) for rows in files.rows(kind))
            yield from _with_progress(f"Exporting {kind}s", files.count(kind), entries)

    cut = {"dimensions": record.dimensions} if record.dimensions else {}
    photo_folder = record.photo_folder
    return ExportSource(
        name=f"all of {folder}",
        location=folder.resolve(),
        identity={"path": str(record.model_path), "sha256": record.model_sha256} | cut,
        model=None,
        pooling=record.pooling,
        floor_regions=bool(record.floor_regions),
        widths=list(record.widths),
        images=batches("image"),
        captions=batches("caption"),
        image_ids=lambda: files.id_batches("image"),
        image_count=files.count("image"),
        caption_count=files.count("caption"),
        photo_folder=photo_folder,
        path=lambda item: photo_folder / item.file if photo_folder and item.file else None,
        columns=record.columns,
        precision=record.precision,
        text_fields=record.text_fields,
        group_field=record.group_field,
        id_field=record.id_field,
    )


def _with_progress(label: str, total: int, batches: Iterator[Entries]) -> Iterator[Entries]:
    with progress(label, total) as advance:
        for entries in batches:
            yield entries
            advance(len(entries.items))


def _of_model(model: DualEncoder) -> dict[str, Any]:
    """The attributes of an `ExportSource` that follow from its model."""
    return {
        "model": model,
        "pooling": pooling_of(model.scorer),
        "floor_regions": floors_regions(model.scorer),
        "widths": widths_of(model),
    }


def _of_collection(collection: Collection) -> dict[str, Any]:
    """The attributes of an `ExportSource` that follow from its collection."""
    folder = collection.photo_folder and collection.photo_folder.resolve()
    fields = (image.fields_with_split for image in collection.images)
    kinds = {**collection.kinds, "split": "text"}
    return {
        "image_ids": lambda: iter([collection.image_ids]),
        "caption_count": len(collection.captions),
        "photo_folder": folder,
        "path": lambda item: folder / item.file if folder and item.file else None,
        "columns": choose_columns(fields, kinds),
        "group_field": collection.group_field,
        "id_field": collection.id_field,
    }
