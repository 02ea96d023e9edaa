"""A table of pairs that names its images by id, joined with the catalogue that has their photos and fields."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tern.data.captions.fields import id_names
from tern.data.captions.other_fields import as_text
from tern.data.collection import CaptionedImage, Collection
from tern.data.columns import plain_name, typed_fields
from tern.data.field_roles import find_field, labels_of, with_roles
from tern.data.reading import Reading
from tern.errors import TernError, abridge


class CatalogueTable(NamedTuple):
    path: Path
    id_field: str | None = None  # by default, the field that is named as in the table of pairs, or else like an id


def join_catalogue(
    pairs: Reading, pair_field: str | None, catalogue: Reading, table: CatalogueTable, group_field: str | None
) -> Reading:
    """All the catalogue's photos, each with the texts of its id. `pair_field` holds the ids in the table of pairs.

    Where each id has one photo, it becomes that image's id. Otherwise the images keep their photos' names.
    """
    photos, rows = catalogue.collection.images, [row for image in catalogue.rows.values() for row in image]
    key = _id_field(list(dict.fromkeys(name for row in rows for name in row.values)), pair_field, table)
    # The ids are kept as a field, also where they named the photos.
    kept = {name: [row._replace(used={*row.used} - {key}) for row in image] for name, image in catalogue.rows.items()}
    fields, kinds = typed_fields(kept, as_text(rows, key, group_field), for_filters=False)
    ids = [labels_of(fields.get(photo.id, {}).get(key)) for photo in photos]
    uses = Counter(name for names in ids for name in names)

    listed = {image.id: image for image in pairs.collection.images}
    unknown = [name for name in listed if name not in uses]
    if len(unknown) == len(listed):
        raise TernError(
            f"No pair names an id of {table.path}: the pairs have {abridge(unknown, 3)}, and its field {key} has "
            f"{abridge(list(uses), 3)}. Choose the two fields with --image-field and --id-field."
        )
    is_one_to_one = all(len(names) == 1 for names in ids) and max(uses.values()) == 1
    has_splits = pairs.collection.has_splits or catalogue.collection.has_splits
    skipped = defaultdict[str, list[str]](list, pairs.skipped)
    images = []
    for photo, names in zip(photos, ids, strict=True):
        image = replace(photo, id=names[0] if is_one_to_one else photo.id, fields=fields.get(photo.id, {}))
        image = _with_texts(image, [listed[name] for name in names if name in listed], keeps_ids=is_one_to_one)
        if has_splits and image.captions and not image.split:
            skipped["images that are in no split"].append(image.id)
        else:
            images.append(image)
    for reason, names in {**catalogue.skipped, "ids that the catalogue lacks": unknown}.items():
        if names:
            skipped[reason] += names
    collection = Collection(
        images=tuple(images), photo_folder=catalogue.collection.photo_folder, kinds=kinds | dict(pairs.collection.kinds)
    )
    if not is_one_to_one:
        collection = replace(collection, id_field=key)
        if all(len(names) <= 1 for names in ids):
            collection = with_roles(collection, key, None)
    without_texts = sum(not image.captions for image in images)
    joined = f"{table.path} by its field {key}; {without_texts:,} of its photos have no text, and stay in the gallery"
    return Reading(collection, {**pairs.facts, "joined": [joined]}, skipped)


def _id_field(names: list[str], pair_field: str | None, table: CatalogueTable) -> str:
    if table.id_field:
        return find_field(names, table.id_field, f"in {table.path}")
    found = [name for name in names if plain_name(name) == plain_name(pair_field or "")] or id_names(names)
    if len(found) != 1:
        raise TernError(
            f"{table.path}: cannot tell which field holds the ids that the pairs name. "
            f"Its fields are {abridge(names, 40)}. Choose with --id-field."
        )
    return found[0]


def _with_texts(image: CaptionedImage, listed: list[CaptionedImage], *, keeps_ids: bool) -> CaptionedImage:
    """`listed` is what the table of pairs says of each of the image's ids."""
    splits = {part.split for part in (image, *listed) if part.split}
    if len(splits) > 1:
        raise TernError(f"Image {image.id} is in both {' and '.join(sorted(splits))}. Keep it in one split.")
    captions = tuple(caption for part in listed for caption in part.captions)
    numbered = tuple(f"{image.id}#{place}" for place in range(len(captions)))
    fields: list[dict[str, Any]] = [part.fields_of(place) for part in listed for place in range(len(part.captions))]
    return replace(
        image,
        split=splits.pop() if splits else None,
        captions=captions,
        caption_ids=listed[0].caption_ids if listed and keeps_ids else numbered,
        caption_fields=tuple(fields) if any(fields) else (),
        negatives=tuple(negative for part in listed for negative in part.negatives),
    )
