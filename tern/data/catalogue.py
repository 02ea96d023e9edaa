"""Reads a source as a catalogue, for an index: all its images, with or without captions, and their typed fields."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tern.data.collection import Collection
from tern.data.columns import FieldValues, Notation, typed_fields
from tern.data.layout import Contents, Layout, Overrides, Record, detect, read
from tern.data.listed_images import EMPTY_CAPTIONS, SkippedNames, list_images, nothing_left
from tern.data.loaded_source import warn_of_skipped
from tern.io.packed import file_on_disk
from tern.io.photo_metadata import read_photo_metadata

PHOTO_KINDS = {"folder": "text", "size": "number", "width": "number", "height": "number", "taken": "date"}


@dataclass(frozen=True)
class Catalogue:
    """Images with the fields that a search can filter by."""

    layout: Layout
    collection: Collection
    fields: dict[str, dict[str, Any]]  # by image id: str, int, float, bool or a list of those; dates as ISO text
    kinds: dict[str, str]  # by field: text, number, date or boolean


class UntypedCatalogue(NamedTuple):
    """A catalogue whose fields are still as the source writes them."""

    collection: Collection
    rows: dict[str, list[FieldValues]]  # by image id
    skipped: SkippedNames


def read_catalogue(
    source: Path,
    photo_folder: Path | None,
    *,
    encoding: str | None = None,
    id_field: str | None = None,
    image_field: str | None = None,
    caption_field: str | None = None,
    kinds: Mapping[str, str] = {},
) -> Catalogue:
    """Detect the source's layout, read it, and warn of what is left out. The photos need not be there.

    `kinds` are those that an index already has for its fields. They stay, and a value that does not fit is refused.
    """
    overrides = Overrides(
        contents=Contents.CATALOGUE,
        images=photo_folder,
        encoding=encoding,
        id_field=id_field,
        image_field=image_field,
        caption_field=caption_field,
        kinds=kinds,
    )
    layout = detect(source, overrides)
    collection, rows, skipped = read_untyped(layout)
    warn_of_skipped(skipped)
    for image in collection.images:
        if image.split:
            rows[image.id].append(FieldValues(str(source), {"split": image.split}, Notation.CELLS))
    return Catalogue(layout, collection, *typed_fields(rows, overrides.kinds))


def read_untyped(layout: Layout) -> UntypedCatalogue:
    skipped: SkippedNames = {}
    listed = list_images(_records_with_images(layout, skipped), layout, skipped, with_role_fields=True)
    skipped.pop(EMPTY_CAPTIONS, None)  # a catalogue needs no captions, so an empty one is not worth a warning
    if not listed:
        raise nothing_left(layout.source, "image", skipped)
    collection = Collection(images=tuple(image.to_image(layout) for image in listed), photo_folder=layout.photos.folder)
    return UntypedCatalogue(collection, {image.id: image.image_fields for image in listed}, skipped)


def _records_with_images(layout: Layout, skipped: SkippedNames) -> Iterator[Record]:
    has_ids = any(container.roles.image_id for container in layout.containers)
    reason = "rows without an id" if has_ids else "rows that name no photo"
    for record in read(layout, skipped):
        if record.image_id or not record.lists_image:
            yield record
        else:
            skipped.setdefault(reason, []).append(record.where)


def photo_fields(path: Path, file: str) -> dict[str, Any]:
    """The PHOTO_KINDS fields of the photo at `path`, read without decoding it. `file` is its relative name.

    What cannot be read is left out. The folder of a packed photo is its shard.
    """
    folder = PurePosixPath(file).parent
    return {"folder": str(folder if file_on_disk(path) == path else folder.parent)} | read_photo_metadata(path)
