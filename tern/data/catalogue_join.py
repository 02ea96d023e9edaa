"""Joins texts that name their images by id, such as a click log, with the catalogue that has the photos and fields."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tern.data.catalogue import UntypedCatalogue, read_untyped
from tern.data.collection import CaptionedImage, Collection
from tern.data.columns import plain_name
from tern.data.field_roles import find_field, labels_of, with_roles
from tern.data.kinds.field_type import TEXT
from tern.data.kinds.reading import kinds_in, merged_values
from tern.data.layout import Contents, Layout, Overrides, detect
from tern.data.layout.field_names import id_names
from tern.data.loaded_source import LoadedSource
from tern.errors import TernError, abridge
from tern.io.unicode import spellings


class CatalogueTable(NamedTuple):
    """Where the catalogue is, and which of its fields holds the ids."""

    path: Path
    id_field: str | None = None  # defaults to the pairs' image field, or else to a field named like an id


def join_catalogue(pairs: LoadedSource, table: CatalogueTable) -> LoadedSource:
    """All the catalogue's photos, each with the texts that `pairs` has for its id.

    If ids and photos match one to one, the catalogue's ids become the image ids. Otherwise the photos' names stay.
    """
    given = pairs.layout.overrides
    overrides = Overrides(
        contents=Contents.CATALOGUE,
        images=given.images,
        encoding=given.encoding,
        group_field=given.group_field,
        fields=given.fields,
    )
    layout = detect(table.path, overrides)
    catalogue = read_untyped(layout)
    key = _id_field(catalogue, pairs.layout, table)
    # The ids are kept as text, even if their field also names the photos.
    types = {**layout.field_types, key: TEXT}
    with_key = {name: [row._replace(used=row.used - {key}) for row in rows] for name, rows in catalogue.rows.items()}
    fields = merged_values(with_key, types, warns=False)
    ids_by_photo = {photo.id: labels_of(fields[photo.id].get(key)) for photo in catalogue.collection.images}
    photo_counts = Counter(item_id for ids in ids_by_photo.values() for item_id in ids)

    texts_by_id: dict[str, list[CaptionedImage]] = {}
    for image in pairs.collection.images:
        item_id = next((spelling for spelling in spellings(image.id) if spelling in photo_counts), image.id)
        texts_by_id.setdefault(item_id, []).append(image)
    unknown = [item_id for item_id in texts_by_id if item_id not in photo_counts]
    if len(unknown) == len(texts_by_id):
        raise TernError(
            f"No pair names an id of {table.path}: the pairs have {abridge(unknown, 3)}, and its field {key} has "
            f"{abridge(list(photo_counts), 3)}. Choose the two fields with `image_field` and `id_field`."
        )
    is_one_to_one = all(len(ids) == 1 for ids in ids_by_photo.values()) and max(photo_counts.values()) == 1
    has_splits = pairs.collection.has_splits or catalogue.collection.has_splits
    images = []
    without_split = []
    for photo in catalogue.collection.images:
        ids = ids_by_photo[photo.id]
        image = replace(photo, id=ids[0] if is_one_to_one else photo.id, fields=fields[photo.id])
        texts = [item for item_id in ids for item in texts_by_id.get(item_id, ())]
        image = _with_texts(image, texts, keeps_caption_ids=is_one_to_one and len(texts) == 1)
        if has_splits and image.captions and not image.split:
            without_split.append(image.id)
        else:
            images.append(image)

    kinds = {**kinds_in(fields.values(), types), **pairs.collection.kinds}
    collection = Collection(images=tuple(images), photo_folder=catalogue.collection.photo_folder, kinds=kinds)
    if not is_one_to_one:
        collection = replace(collection, id_field=key)
        if all(len(ids) <= 1 for ids in ids_by_photo.values()):
            collection = with_roles(collection, key, None)  # a product's photos are a group
    joined = replace(pairs, collection=collection, joined_types=types)
    more_skipped = {"images that are in no split": without_split, **catalogue.skipped}
    more_skipped["ids that the catalogue lacks"] = unknown
    for reason, names in more_skipped.items():
        joined = joined.with_skipped(reason, [*joined.skipped.get(reason, ()), *names])
    textless = sum(not image.captions for image in images)
    note = f"{table.path} by its field {key}; {textless:,} of its photos have no text, and stay in the gallery"
    return joined.with_note("joined", note)


def _id_field(catalogue: UntypedCatalogue, pairs: Layout, table: CatalogueTable) -> str:
    """The catalogue's field with the ids that the pairs name."""
    names = list(dict.fromkeys(name for rows in catalogue.rows.values() for row in rows for name in row.values))
    if table.id_field:
        return find_field(names, table.id_field, f"in {table.path}")
    in_pairs = pairs.containers[-1].roles.photo
    found = [name for name in names if in_pairs and plain_name(name) == plain_name(in_pairs.label)] or id_names(names)
    if len(found) != 1:
        raise TernError(
            f"{table.path}: cannot tell which field holds the ids that the pairs name. "
            f"Its fields are {abridge(names, 40)}. Choose with `id_field`."
        )
    return found[0]


def _with_texts(image: CaptionedImage, texts: list[CaptionedImage], *, keeps_caption_ids: bool) -> CaptionedImage:
    """Give the image the captions and negatives in `texts`, the entries of the table of pairs for its ids."""
    splits = {item.split for item in (image, *texts) if item.split}
    if len(splits) > 1:
        raise TernError(f"Image {image.id} is in both {' and '.join(sorted(splits))}. Keep it in one split.")
    captions = tuple(caption for item in texts for caption in item.captions)
    numbered = tuple(f"{image.id}#{place}" for place in range(len(captions)))
    fields = tuple(item.fields_of(place) for item in texts for place in range(len(item.captions)))
    return replace(
        image,
        split=splits.pop() if splits else None,
        captions=captions,
        caption_ids=texts[0].caption_ids if texts and keeps_caption_ids else numbered,
        caption_fields=fields if any(fields) else (),
        negatives=tuple(negative for item in texts for negative in item.negatives),
    )
