"""Assigns each column without a role to the images, or to the captions if it varies between an image's rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tern.data.columns import without_bulk
from tern.data.kinds.field_type import FieldType
from tern.data.kinds.reading import Fields, kinds_in, typed_values
from tern.data.listed_images import ListedImage


class SortedFields(NamedTuple):
    """One image's typed fields, as CaptionedImage takes them."""

    of_image: Fields
    of_captions: tuple[Fields, ...]


def sort_fields(
    images: Sequence[ListedImage], types: Mapping[str, FieldType]
) -> tuple[Iterable[SortedFields], dict[str, str]]:
    """The fields of each image, and the kind of each field."""
    # Keyed by `id`, so that a row that belongs to an image and to several captions is typed only once.
    rows = {id(row): row for image in images for row in (*image.image_fields, *image.caption_fields) if row}
    if not rows:
        return (SortedFields({}, ()) for _ in images), {}
    values = {key: typed_values(without_bulk(row), types) for key, row in rows.items()}
    kinds = kinds_in(values.values(), types)
    by_caption = [_fields_of_each_caption(image, values) for image in images]
    varying: set[str] = set()
    for first, *others in by_caption:
        for other in others:
            if other != first:
                varying.update(name for name in first.keys() | other.keys() if first.get(name) != other.get(name))
    pairs = zip(images, by_caption, strict=True)
    return (_sorted(fields, varying if image.captions else set()) for image, fields in pairs), kinds


def _fields_of_each_caption(image: ListedImage, values: Mapping[int, Fields]) -> list[Fields]:
    """Each caption's fields, merged with those of the image's captionless rows. Without captions, only the latter."""
    rows_with_captions = set(map(id, image.caption_fields))
    common: Fields = {}
    for row in image.image_fields:
        if id(row) not in rows_with_captions:
            common |= values[id(row)]
    return [common | values[id(row)] if row else common for row in image.caption_fields] or [common]


def _sorted(by_caption: list[Fields], varying: set[str]) -> SortedFields:
    of_image = {name: value for name, value in by_caption[0].items() if name not in varying}
    if not varying:
        return SortedFields(of_image, ())
    return SortedFields(of_image, tuple({name: row[name] for name in row if name in varying} for row in by_caption))
