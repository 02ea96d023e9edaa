"""Tells what kind of source a path is, and lists its photos, without loading a model or decoding a photo."""

import hashlib
import json
import logging
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tern.data.export_folder import is_export_folder
from tern.data.kinds.choices import check_are_fields, choices_by_field
from tern.data.kinds.field_type import FieldType
from tern.data.kinds.reading import Fields
from tern.data.kinds.retyping import retyped
from tern.data.summary import warn_of_skipped
from tern.errors import TernError, abridge, counted
from tern.index.format import INDEX, SPARE_MANIFEST_FILE
from tern.index.kinds import earlier_kinds, merged_choices, settled_conventions
from tern.index.location import refuse_urls
from tern.index.manifest import Manifest, SourceRecord, read_manifest_if_any
from tern.index.options import IndexOptions
from tern.io.files import locate_path, record_path
from tern.io.packed import is_present
from tern.io.photo_files import walk_photos
from tern.io.photo_metadata import PHOTO_KINDS

if TYPE_CHECKING:  # the readers of tables are slow to import
    from tern.data.catalogue import Catalogue
    from tern.data.store import Store

log = logging.getLogger(__name__)

_CONTAINER_SUFFIXES = (
    ".tar",
    ".parquet",
    ".pq",
    ".arrow",
    ".feather",
    ".tgz",
    ".gz",
    ".xls",
)  # files that may have photos inside


@dataclass(frozen=True)
class Listing:
    """A source of an index, with the options by which it is read."""

    kind: str  # folder, table, store, embeddings or index
    path: Path
    options: IndexOptions
    file_stamps: dict[str, str] = field(default_factory=dict)  # by id: each photo's `strict_stamp_of`
    unreachable: dict[str, str] = field(default_factory=dict)  # why each of these paths in a folder cannot be read
    catalogue: "Catalogue | None" = None  # of a table
    store: "Store | None" = None
    store_fields: dict[str, Fields] = field(default_factory=dict)  # by id, in the chosen kinds
    skipped: Mapping[str, list[str]] = field(default_factory=dict)  # the names of what is not read, by the reason
    field_types: Mapping[str, FieldType] = field(default_factory=dict)
    chosen_kinds: dict[str, str] = field(default_factory=dict)  # this and `conventions` are for the manifest
    conventions: dict[str, str] = field(default_factory=dict)
    has_real_folders: bool = False  # as in `SourceRecord`

    @cached_property
    def digest(self) -> str | None:
        """A hash that changes with any photo, field or caption. None if the listing alone cannot detect changes."""
        has_extractor_options = any(self.options.extractors.values())  # these may name files that are not listed
        if self.kind not in ("folder", "table") or has_extractor_options:
            return None
        photo_folder = None
        table_content = None
        if self.catalogue is not None:
            collection = self.catalogue.collection
            photo_folder = collection.photo_folder
            table_content = [self.catalogue.fields, [(image.file, image.captions) for image in collection.images]]
        texts = [
            *self.file_stamps.keys(),
            *self.file_stamps.values(),
            *self.unreachable,
            str(self.path.resolve()),
            str(photo_folder),
            json.dumps(table_content),
        ]
        return hashlib.sha256("\0".join(texts).encode(errors="surrogatepass")).hexdigest()

    def record(self, index: Path, unread: list[str]) -> SourceRecord:
        """Describe this source for the manifest of `index`. `unread` are the files of the photos that were skipped."""
        return SourceRecord(
            kind=self.kind,
            path=record_path(self.path, index),
            images=record_path(self.options.images, index),
            encoding=self.options.encoding,
            id_field=self.options.id_field,
            image_field=self.options.image_field,
            caption_field=self.options.caption_field,
            has_real_folders=self.has_real_folders,
            digest=self.digest,
            unread=unread,
        )

    def warn_of_unreachable(self) -> None:
        for name, reason in self.unreachable.items():
            log.warning("Cannot reach %s (%s). Whatever the index holds of it is kept.", self.path / name, reason)


def list_source(path: Path, index: Path | None, options: IndexOptions) -> Listing:
    """`index` is the one to update, or None in a dry run without one."""
    refuse_urls(path, index)
    if not path.exists():
        raise TernError(f"{path} does not exist. Give a folder of photos, a table, a store or an export.")
    if INDEX.holds(path) or (path / SPARE_MANIFEST_FILE).is_file():
        return Listing("index", path, options)
    manifest = read_manifest_if_any(index) if index else None
    chosen = merged_choices({}, options.fields)
    keeps_folders = False
    if index and manifest and manifest.source:
        options = _with_remembered_table_options(options, path, index, manifest.source)
        chosen = chosen_kinds(path, index, options, manifest)
        has_moved_photos = options.images and options.images.resolve() != locate_path(manifest.source.images, index)
        keeps_folders = manifest.source.has_real_folders and not (options.replace or has_moved_photos)
    listing = _list(path, options, chosen, manifest, keeps_folders)
    check_are_fields(options.fields, {**listing.field_types, **(manifest.fields if manifest else {})})
    return replace(listing, chosen_kinds=chosen)


def chosen_kinds(path: Path, index: Path, options: IndexOptions, manifest: Manifest) -> dict[str, str]:
    """The kinds that were chosen now or for an earlier update. Those of a source that is replaced end with it."""
    earlier_path = locate_path(manifest.source.path, index) if manifest.source else None
    is_replaced = options.replace and earlier_path != path.resolve()
    return merged_choices({} if is_replaced else manifest.chosen_kinds, options.fields)


def _list(
    path: Path, options: IndexOptions, chosen: dict[str, str], manifest: Manifest | None, keeps_folders: bool
) -> Listing:
    """A folder is read as plain photos, unless table options are given or it holds only shards or tables."""
    is_store = (path / "store.json").is_file()
    if is_store or _holds_vectors(path):
        if options.describes_table:
            raise TernError(
                f"{path} is no table, so `images`, `encoding` and fields' names have no effect. Leave them out."
            )
        return _list_store(path, options, chosen) if is_store else _list_embeddings(path, options)
    if path.is_dir() and not options.describes_table:
        listing = _list_folder(path, options, manifest)
        if listing is not None:
            return listing
    return _list_table(path, options, chosen, manifest, keeps_folders)


def _with_remembered_table_options(
    options: IndexOptions, path: Path, index: Path, earlier: SourceRecord
) -> IndexOptions:
    """Reuse the last update's table options if `path` is the same table, or may be that table after a move."""
    may_have_moved = path.is_file() and not options.replace
    if earlier.kind != "table" or not (may_have_moved or locate_path(earlier.path, index) == path.resolve()):
        return options
    earlier_images = locate_path(earlier.images, index)
    if earlier_images is not None and not earlier_images.is_dir():
        earlier_images = None
    return replace(
        options,
        images=options.images or earlier_images,
        encoding=options.encoding or earlier.encoding,
        id_field=options.id_field or earlier.id_field,
        image_field=options.image_field or earlier.image_field,
        caption_field=options.caption_field or earlier.caption_field,
    )


def _list_folder(folder: Path, options: IndexOptions, manifest: Manifest | None) -> Listing | None:
    """None for a data set whose photos are packed in other files."""
    walk = walk_photos(folder)
    has_containers = any(reason.startswith(_CONTAINER_SUFFIXES) for reason in walk.others)
    if has_containers and not walk.stamps and not walk.unreachable:
        return None
    if not walk.stamps:
        warn_of_skipped(walk.others)
        causes = "".join(f" {name} cannot be reached: {why}." for name, why in list(walk.unreachable.items())[:3])
        if manifest and manifest.images.count:
            causes += f" Is it mounted? The index keeps its {counted(manifest.images.count, 'photo')}."
        raise TernError(f"{folder} holds no photos.{causes} For a data set, give its table, or add `images`.")
    if own_fields := list(choices_by_field(options.fields, PHOTO_KINDS)):
        raise TernError(
            f"`fields` cannot change {abridge(own_fields)}, which the photos of a folder have of themselves."
        )
    types = {name: FieldType(kind) for name, kind in PHOTO_KINDS.items()}
    return Listing("folder", folder, options, walk.stamps, walk.unreachable, skipped=walk.others, field_types=types)


def _list_store(folder: Path, options: IndexOptions, chosen: dict[str, str]) -> Listing:
    from tern.data.store import Store

    store = Store(folder)
    stored = {image.id: image.fields_with_split for image in store.collection.images}
    names: set[str] = set().union(*stored.values())
    kinds = {**store.collection.kinds, "split": "text"}
    types = {name: FieldType(kind) for name, kind in kinds.items() if name in names}
    fields, chosen_types = retyped(stored, chosen) if chosen else (stored, {})
    return Listing("store", folder, options, store=store, store_fields=fields, field_types=types | chosen_types)


def _list_embeddings(path: Path, options: IndexOptions) -> Listing:
    from tern.data.embeddings import open_embeddings

    record = open_embeddings(path).record
    kinds = record.field_kinds if record else {}
    if exported := list(choices_by_field(options.fields, kinds)):
        raise TernError(f"{path} has settled the kind of {abridge(exported)}. Give `fields` to `tern export` instead.")
    return Listing("embeddings", path, options, field_types={name: FieldType(kind) for name, kind in kinds.items()})


def _list_table(
    path: Path, options: IndexOptions, chosen: dict[str, str], manifest: Manifest | None, keeps_folders: bool
) -> Listing:
    from tern.data.catalogue import read_catalogue
    from tern.data.photos import photo_stamp

    earlier = earlier_kinds(manifest, options.fields) if manifest and not options.replace else {}
    earlier_text_fields = manifest.text_fields if manifest else []
    catalogue = read_catalogue(
        path,
        options.images,
        encoding=options.encoding,
        id_field=options.id_field,
        image_field=options.image_field,
        caption_field=options.caption_field,
        text_fields=earlier_text_fields if options.text_fields is None else options.text_fields,
        fields=chosen,
        earlier_kinds=earlier,
        keeps_folders=keeps_folders,
    )
    file_stamps = {
        image.id: photo_stamp(catalogue.collection, image, strict=True) for image in catalogue.collection.images
    }
    types = catalogue.source.field_types
    return Listing(
        "table",
        path,
        options,
        file_stamps,
        catalogue=catalogue,
        skipped=catalogue.source.skipped,
        field_types=types,
        conventions=settled_conventions(types, earlier),
        has_real_folders=keeps_folders or _has_real_folders(catalogue),
    )


def _has_real_folders(catalogue: "Catalogue") -> bool:
    """Whether the first photo that the table names with a folder lies on disk just as it is written."""
    root = catalogue.source.layout.photos
    as_written = (image.file for image in catalogue.collection.images if image.file and image.id not in root.files)
    file = next((file for file in as_written if "/" in file), None)
    return bool(root.folder and file and not Path(file).is_absolute() and is_present(root.folder / file))


def _holds_vectors(path: Path) -> bool:
    """Whether it is a file or a folder of exported embeddings."""
    if not path.is_file():
        return is_export_folder(path)
    if path.suffix == ".parquet":
        from tern.data.embeddings_parquet import METADATA_KEY
        from tern.io.packed import open_parquet, reading_container

        with reading_container(path):
            return METADATA_KEY in (open_parquet(path).schema_arrow.metadata or {})
    is_workbook = path.suffix.lower().startswith((".xls", ".ods"))  # workbooks are zip files too
    return path.suffix == ".npz" or (zipfile.is_zipfile(path) and not is_workbook)
