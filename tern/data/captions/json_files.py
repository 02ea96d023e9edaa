"""Captions in JSON: Karpathy's layout, COCO's, and records in the shapes that people give them."""

import re
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

from tern.data.captions.builder import CollectionBuilder
from tern.data.captions.fields import BY_NAME, FieldNames, has_caption, has_image
from tern.data.captions.json_text import json_values, objects_under
from tern.data.captions.records import Part, Record, add_records
from tern.data.captions.splits import is_split, split_in_name
from tern.data.captions.tables import unnamed_fields
from tern.errors import TernError, abridge
from tern.io.photo_files import is_photo_name


def read_json(file: Path, part: Part, builder: CollectionBuilder) -> None:
    values, records, chosen = list(json_values(file)), list[Record](), builder.chosen
    # `data[].image` and `data[].text` are read record by record. As two lists, they would slip at a gap.
    under = re.match(r"(\w+)\[\*?\]\.", chosen.image or "") if len(values) == 1 else None
    if under and isinstance(values[0][1], dict) and _holds_objects(inner := values[0][1].get(under[1])):
        values, chosen = [(1, inner)], FieldNames(*(path and path.removeprefix(under[0]) for path in astuple(chosen)))
    for line, value in values:
        images = value.get("images") if isinstance(value, dict) and not chosen.image else None
        if isinstance(images, list) and "annotations" in value and not any(map(is_photo_name, images[:1])):
            builder.begin("COCO's JSON", file)
            _read_coco(file, value, part.split, builder)
        elif _holds_objects(images) and "sentences" in value["images"][0] and not chosen:
            builder.begin("Karpathy's JSON", file)
            _read_karpathy(file, value, builder)
        else:
            builder.begin("JSON records", file)
            is_document = len(values) == 1 and isinstance(value, dict)
            records += (_unwrapped if is_document else _records)(f"{file}, line {line}", value, part, chosen)
    add_records(str(file), records, builder, chosen)


def _records(where: str, value: Any, part: Part, chosen: FieldNames) -> Iterator[Record]:
    """Of a list of records, or of one: an object, a row of values, or photos' names with what is said of each."""
    if isinstance(value, dict):
        yield from (
            _keyed(where, value, part) if value and all(map(is_photo_name, value)) else [Record(where, value, part)]
        )
    elif _is_row(value):
        yield Record(where, dict(zip(unnamed_fields(value, chosen), value, strict=False)), part)
    else:
        for number, item in enumerate(value if isinstance(value, list) else [value], start=1):
            if not (isinstance(item, dict) or _is_row(item)):
                example = '{"image": "a.jpg", "caption": "A dog."}'
                raise TernError(f"{where}, record {number}: expected an object such as {example}.")
            yield from _records(f"{where}, record {number}", item, part, chosen)


def _unwrapped(where: str, document: dict[str, Any], part: Part, chosen: FieldNames) -> Iterator[Record]:
    """Of a file's only object, which may hold them under one key, under one for each split, or by their images."""
    lists = {key: own for key, own in document.items() if _holds_objects(own)}
    holders = {key: own for key, own in lists.items() if has_caption(list(own[0]), chosen)} or lists
    only = next(iter(document.values())) if len(document) == 1 else None
    if rows := _data_frame(document):
        yield from _keyed(where, rows, part)
    elif all(map(is_photo_name, document)) or _is_one_record(document, chosen):
        yield from _records(where, document, part, chosen)
    elif len(holders) == 1 or (holders and all(map(is_split, holders))):
        for key, own in holders.items():
            placed = part._replace(split=split_in_name(key)) if len(holders) > 1 else part
            yield from _records(f"{where}, {key}", own, placed, chosen)
    elif isinstance(only, dict) and not has_caption(list(only), chosen):
        yield from _unwrapped(where, only, part, chosen)
    elif len({type(own) for own in document.values() if own}) == 1 and not has_caption(list(document), chosen):
        yield from _keyed(where, document, part)
    else:
        yield Record(where, document, part)  # whose fields the refusal will list


def _data_frame(document: dict[str, Any]) -> dict[str, Any]:
    """The records by their index, if pandas wrote the document column by column, or as `columns` and `data`."""
    if document.keys() == {"columns", "index", "data"} and all(isinstance(own, list) for own in document.values()):
        rows = zip(map(str, document["index"]), document["data"], strict=False)
        return {
            key: dict(zip(map(str, document["columns"]), row, strict=False))
            for key, row in rows
            if isinstance(row, list)
        }
    indexes = {tuple(own) if isinstance(own, dict) else () for own in document.values()}
    index = indexes.pop() if len(indexes) == 1 else ()
    is_index = all(key.isdecimal() or is_photo_name(key) for key in index) and not any(map(is_photo_name, document))
    is_column = len(document) > 1 or has_caption(list(document), BY_NAME)  # and not the one key above all records
    return {key: {name: document[name][key] for name in document} for key in index} if is_index and is_column else {}


def _is_one_record(document: dict[str, Any], chosen: FieldNames) -> bool:
    """Whether the document's own fields name its image, or list its images beside a list of captions."""
    inner = [list(own[0]) for own in document.values() if _holds_objects(own)]
    if any(has_image(names, chosen) and has_caption(names, chosen) for names in inner):
        return False
    plain = [name for name, own in document.items() if not (_holds_objects(own) or isinstance(own, dict))]
    is_chosen = re.split(r"[.\[]", chosen.image or "")[0] in document
    return is_chosen or has_image(plain, chosen) or any(is_photo_name(document[name]) for name in plain)


def _is_row(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and sum(map(is_photo_name, value)) == 1


def _keyed(where: str, document: dict[str, Any], part: Part) -> Iterator[Record]:
    """Keys that count from 0 may only number the rows. If another field could be the image, the user must choose."""
    records = {key: value if isinstance(value, dict) else {"caption": value} for key, value in document.items()}
    has_more = any(not has_caption([name], BY_NAME) for values in records.values() for name in values)
    role = "key" if has_more and [*records] == [*map(str, range(len(records)))] else "image_id"
    for key, values in records.items():
        named = values | {"file_name": key} if is_photo_name(key) else {role: key} | values
        yield Record(f"{where}, {key:.80}", named, part)


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _read_karpathy(file: Path, document: dict[str, Any], builder: CollectionBuilder) -> None:
    """Karpathy's dataset_*.json: images with their split and sentences."""
    for where, image in objects_under(str(file), document, "images"):
        name, folder = image.get("filename"), image.get("filepath")
        # The published features go by COCO's id, and for Flickr by `imgid`.
        image_id = builder.add_image(
            where,
            image.get("cocoid") or image.get("imgid") or name,
            split=image.get("split"),
            file=f"{folder}/{name}" if folder and name else name,
            size=(image.get("width"), image.get("height")),
        )
        for place, sentence in objects_under(where, image, "sentences"):
            if "raw" not in sentence:
                raise TernError(f'{place} has no "raw" text. Add it, or use Karpathy\'s original file.')
            builder.add_caption(place, image_id, sentence["raw"], sentence.get("sentid"))


def _read_coco(file: Path, document: dict[str, Any], split: str | None, builder: CollectionBuilder) -> None:
    """COCO's JSON: a list of images, and a list of annotations that name them."""
    annotations = list(objects_under(str(file), document, "annotations"))
    caption, split_field = builder.chosen.caption or "caption", builder.chosen.split or "split"
    if annotations and not any(caption in item for _, item in annotations):
        raise TernError(
            f"{file} has annotations but no {caption}s, only {abridge(list(annotations[0][1]), 20)}. "
            "Use COCO's captions_*.json instead, or choose with --caption-field."
        )
    for where, image in objects_under(str(file), document, "images"):
        add_coco_image(file, where, image | {"split": image.get(split_field)}, split, builder)
    for where, annotation in annotations:
        add_coco_caption(where, annotation | {"caption": annotation.get(caption)}, builder)


def add_coco_image(
    file: Path, where: str, image: dict[str, Any], split: str | None, builder: CollectionBuilder
) -> None:
    name = image.get("file_name")
    # COCO keeps the photos of captions_val2017.json in val2017/.
    official = re.fullmatch(r"captions_([a-z]+\d{4})\.json", file.name)
    if official and isinstance(name, str) and "/" not in name:
        name = f"{official[1]}/{name}"
    size = image.get("width"), image.get("height")
    builder.add_image(where, image.get("id"), split=image.get("split") or split, file=name, size=size)


def add_coco_caption(where: str, annotation: dict[str, Any], builder: CollectionBuilder) -> None:
    builder.add_caption(where, annotation.get("image_id"), annotation.get("caption"), annotation.get("id"))
