"""Keeps the columns that have no role: with the image where all its rows agree, and else with each caption."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tern.data.collection import Collection
from tern.data.columns import Row, plain_name, typed_rows

LONGEST_LIST = 32  # of a field's values; a longer one is a vector
_LONGEST_TEXT = 10_000


@dataclass(slots=True)
class ImageRows:
    """The records of one image. In a table, one row stands in both lists; in COCO's JSON, they are apart."""

    of_image: list[Row] = field(default_factory=list)
    of_captions: list[Row | None] = field(default_factory=list)


def with_other_fields(collection: Collection, rows: Sequence[ImageRows], group_field: str | None) -> Collection:
    """`rows` has an entry for each image."""
    distinct = {id(row): row for image in rows for row in (*image.of_image, *image.of_captions) if row}
    if not distinct:
        return collection
    typed, kinds = typed_rows(
        map(_without_bulk, distinct.values()), as_text(distinct.values(), group_field), for_filters=False
    )
    values = dict(zip(distinct, typed, strict=True))

    def by_caption(image: ImageRows) -> list[dict[str, Any]]:
        """The fields of each caption; or the image's alone, if it has none."""
        with_captions = set(map(id, image.of_captions))
        alone = [values[id(row)] for row in image.of_image if id(row) not in with_captions]
        shared = {name: value for row in alone for name, value in row.items()}
        return [shared | values[id(row)] if row else shared for row in image.of_captions] or [shared]

    each = list(map(by_caption, rows))
    varying = {
        name
        for first, *others in each
        for other in others
        if other != first
        for name in first.keys() | other.keys()
        if first.get(name) != other.get(name)
    }
    images = []
    for image, fields in zip(collection.images, each, strict=True):
        of_captions = varying if image.captions else set()
        image_fields = {name: value for name, value in fields[0].items() if name not in of_captions}
        rows_that_vary = fields if of_captions else []
        caption_fields = tuple({name: row[name] for name in row if name in of_captions} for row in rows_that_vary)
        images.append(replace(image, fields=image_fields, caption_fields=caption_fields))
    return replace(collection, images=tuple(images), kinds=kinds)


def _without_bulk(row: Row) -> Row:
    """Vectors and encoded files are no fields, and would outweigh all the rest of a store's table."""

    def is_bulk(value: Any) -> bool:
        if isinstance(value, list):
            return len(value) > LONGEST_LIST
        return isinstance(value, str) and len(value) > _LONGEST_TEXT

    bulk = [name for name, value in row.values.items() if is_bulk(value)]
    return row._replace(used={*row.used, *bulk}) if bulk else row


def as_text(rows: Iterable[Row], *wanted: str | None) -> dict[str, str]:
    """Fixes the kind of the `wanted` fields, whose values are labels: as numbers, 1.1 and 1.10 would be one."""
    plain = {plain_name(name) for name in wanted if name}
    return {name: "text" for row in rows for name in row.values if plain_name(name) in plain} if plain else {}
