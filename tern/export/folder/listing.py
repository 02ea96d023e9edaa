"""Lists what is to be exported: a folder of photos or a table on rank 0, and shards on all ranks."""

import logging
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tern.data.catalogue import catalogue_of
from tern.data.field_columns import choose_columns, not_utf8
from tern.data.kinds.choices import check_are_fields
from tern.data.layout import Contents, Layout, Overrides, detect
from tern.data.loaded_source import log_summary
from tern.data.photos import missing_photos
from tern.data.summary import warn_of_skipped
from tern.errors import TernError, abridge
from tern.export.folder.blocks import ExportListing, PhotoRow, file_stamp, write_blocks
from tern.export.folder.draft import DRAFT_FOLDER
from tern.export.folder.shards import list_shards
from tern.io.photo_files import each_photo, passed_over
from tern.io.photo_metadata import PHOTO_KINDS
from tern.runtime.distributed import from_leader
from tern.runtime.progress import working

log = logging.getLogger(__name__)

_SAMPLE_SIZE = 1000  # the records from which the roles of shards' fields are detected
_EXAMPLE_OF_PHOTO_FIELDS = {"folder": ".", "size": 1, "width": 1, "height": 1, "taken": "2024-05-31T12:00:00"}


def list_for_export(source: Path, overrides: Overrides, split: str, out: Path) -> ExportListing:
    """Call it on every rank. The source is read as `tern index` reads it, and its listing goes into `out`'s draft."""
    draft = out / DRAFT_FOLDER
    overrides = replace(overrides, contents=Contents.CATALOGUE, sample_size=_SAMPLE_SIZE)
    found = from_leader(lambda: _list_unless_shards(source, overrides, split, out))
    listing = found if isinstance(found, ExportListing) else list_shards(found, split, draft / "shards")
    if not listing.size:
        raise TernError(f"{source} has no image in the {split} split. Leave out `split`, or choose another.")
    return listing


def _list_unless_shards(source: Path, overrides: Overrides, split: str, out: Path) -> ExportListing | Layout:
    folder = out / DRAFT_FOLDER / "listing"
    shutil.rmtree(folder, ignore_errors=True)
    describes_table = overrides.chooses_roles or overrides.images or overrides.encoding or overrides.id_field
    with working(f"Listing {source}"):
        if source.is_dir() and not describes_table and split == "all":
            blocks = write_blocks(folder, _photos_in(source))
            if blocks:
                check_are_fields(overrides.fields, ())
                columns = choose_columns([_EXAMPLE_OF_PHOTO_FIELDS], PHOTO_KINDS)
                return ExportListing(
                    blocks=blocks, photo_folder=source.resolve(), columns=columns, fields_from_files=True
                )
        if out.resolve().is_relative_to(source.resolve()):  # its files would be taken for the source's own
            raise TernError(f"{out} lies within the data set {source}. Choose an `out` outside it.")
        layout = detect(source, overrides)
        if layout.photos.is_packed:
            return replace(layout)  # without any records that were read ahead
        return _list_table(layout, split, folder)


def _photos_in(folder: Path) -> Iterator[PhotoRow]:
    """In the order of their paths, which SQLite sorts on disk."""
    others: list[str] = []
    unreachable: dict[str, str] = {}
    with closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE photos (file TEXT)")
        try:
            files = ((file,) for file, _ in each_photo(folder, others, unreachable))
            count = database.executemany("INSERT INTO photos VALUES (?)", files).rowcount
        except UnicodeEncodeError as error:
            raise not_utf8(error.object) from None
        if count <= 0:
            return
        warn_of_skipped(passed_over(others, ()))
        if unreachable:
            names = [f"{path} ({reason})" for path, reason in sorted(unreachable.items())]
            log.warning("Skipped folders and files that cannot be reached (%s): %s.", f"{len(names):,}", abridge(names))
        for (file,) in database.execute("SELECT file FROM photos ORDER BY file"):
            yield PhotoRow(file, file, file_stamp(folder / file))


def _list_table(layout: Layout, split: str, folder: Path) -> ExportListing:
    catalogue = catalogue_of(layout)
    collection = catalogue.collection
    check_are_fields(layout.overrides.fields, catalogue.source.field_types)
    missing_photos(layout.source, collection)  # which refuses a table without any
    assert collection.photo_folder is not None
    log_summary(catalogue.source)
    images = collection.split(split).images
    photos = (
        PhotoRow(
            image.id,
            image.file,
            file_stamp(collection.photo(image)),
            catalogue.fields[image.id],
            image.captions,
            image.caption_ids,
        )
        for image in images
    )
    return ExportListing(
        blocks=write_blocks(folder, photos),
        photo_folder=collection.photo_folder.resolve(),
        columns=choose_columns((catalogue.fields[image.id] for image in images), catalogue.kinds),
    )
