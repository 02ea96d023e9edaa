"""Reads a source as a catalogue, for an index: all its images, with or without captions, and their typed fields."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tern.data.collection import Collection
from tern.data.columns import NOT_TEXT, FieldValues, Notation, flat_values
from tern.data.kinds.detection import detect_types
from tern.data.kinds.field_type import FieldType
from tern.data.kinds.reading import Fields, kinds_in, merged_values
from tern.data.layout import Contents, Layout, Overrides, Record, detect, read
from tern.data.listed_images import EMPTY_CAPTIONS, SkippedNames, list_images, nothing_left
from tern.data.loaded_source import LoadedSource
from tern.errors import TernError
from tern.io.packed import file_on_disk
from tern.io.photo_metadata import read_photo_metadata


@dataclass(frozen=True)
class Catalogue:
    """Images with the fields that a search can filter by."""

    source: LoadedSource
    fields: dict[str, Fields]  # by image id
    kinds: dict[str, str]  # by field: text, number, date or boolean

    @property
    def collection(self) -> Collection:
        return self.source.collection

    @property
    def caption_fields(self) -> list[str]:
        """The columns that are both the captions and a field, as one that keywords search is."""
        selectors = [selector for container in self.source.layout.containers for selector in container.roles.captions]
        columns = {name.replace("[]", "") for selector in selectors for name in selector.names}
        return sorted(columns & self.kinds.keys())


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
    text_fields: Sequence[str] = (),
    fields: Mapping[str, str] = {},
    earlier_kinds: Mapping[str, str] = {},
    keeps_folders: bool = False,
) -> Catalogue:
    """Detect the source's layout and read it. The photos need not be there. The arguments are those of `Overrides`."""
    overrides = Overrides(
        contents=Contents.CATALOGUE,
        images=photo_folder,
        encoding=encoding,
        id_field=id_field,
        image_field=image_field,
        caption_field=caption_field,
        text_fields=text_fields,
        fields=fields,
        earlier_kinds=earlier_kinds,
        keeps_folders=keeps_folders,
    )
    return catalogue_of(detect(source, overrides))


def catalogue_of(layout: Layout) -> Catalogue:
    """Read a catalogue whose layout is known."""
    collection, rows, skipped = read_untyped(layout)
    _check_is_text(chain.from_iterable(rows.values()), layout.field_types)
    splits = []
    for image in collection.images:
        if image.split:
            splits.append(FieldValues(str(layout.source), {"split": image.split}, Notation.CELLS))
            rows[image.id].append(splits[-1])
    loaded = LoadedSource(layout, collection, skipped, joined_types=detect_types(splits, layout.overrides.fields, {}))
    types = loaded.field_types
    values = merged_values(rows, types, warns=True)
    for image_fields in values.values():
        image_fields.update({name: composed(value) for name, value in image_fields.items()})
    return Catalogue(loaded, values, kinds_in(values.values(), types))


def composed(value: Any) -> Any:
    """Accents as a keyboard types them (NFC), so that a Mac's spelling makes no second value of a field."""
    if isinstance(value, list):
        return list(map(composed, value))
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def _check_is_text(rows: Iterable[FieldValues], types: Mapping[str, FieldType]) -> None:
    """An index is searched by these values, so none is changed in silence."""
    skipped = {name for name, field_type in types.items() if field_type.kind == "skip"}
    for row in rows:
        for name, value, _ in flat_values(row):
            stray = NOT_TEXT.search(name + value) if isinstance(value, str) else None
            if stray and name not in skipped:
                raise TernError(f"{row.where}: the field {name!a} holds {stray[0]!a}, which is not text. Remove it.")


def read_untyped(layout: Layout) -> UntypedCatalogue:
    skipped: SkippedNames = {}
    listed = list_images(records_with_images(layout, skipped), layout, skipped, with_role_fields=True)
    skipped.pop(EMPTY_CAPTIONS, None)  # a catalogue needs no captions, so an empty one is not worth a warning
    if not listed:
        raise nothing_left(layout.source, "image", skipped)
    collection = Collection(images=tuple(image.to_image(layout) for image in listed), photo_folder=layout.photos.folder)
    return UntypedCatalogue(collection, {image.id: image.image_fields for image in listed}, skipped)


def records_with_images(layout: Layout, skipped: SkippedNames) -> Iterator[Record]:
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
