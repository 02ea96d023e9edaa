"""The records in a JSON value, in the shapes that people and programs give them."""

import re
from collections.abc import Iterator
from typing import Any

from tern.data.captions.fields import BY_NAME, FieldNames, has_caption, has_image
from tern.data.captions.records import Part, Record
from tern.data.captions.splits import is_split, split_in_name
from tern.data.captions.tables import unnamed_fields
from tern.errors import TernError
from tern.io.photo_files import is_photo_name


def value_records(where: str, value: Any, part: Part, chosen: FieldNames) -> Iterator[Record]:
    """The records in a list, or the one that `value` is. A record is an object or a row, or is keyed by its photo."""
    if isinstance(value, dict) and value and all(map(is_photo_name, value)):
        yield from _keyed(where, value, part)
    elif isinstance(value, dict):
        yield Record(where, value, part)
    elif _is_row(value):
        yield Record(where, dict(zip(unnamed_fields(value, chosen), value, strict=False)), part)
    else:
        for number, item in enumerate(value if isinstance(value, list) else [value], start=1):
            item = {"image": item} if chosen.catalogue and is_photo_name(item) else item
            if not (isinstance(item, dict) or _is_row(item)):
                example = '{"image": "a.jpg", "caption": "A dog."}'
                raise TernError(f"{where}, record {number}: expected an object such as {example}.")
            yield from value_records(f"{where}, record {number}", item, part, chosen)


def document_records(where: str, document: dict[str, Any], part: Part, chosen: FieldNames) -> Iterator[Record]:
    """The records in a file's only object: under one key, under one for each split, or keyed by their images."""
    lists = {key: own for key, own in document.items() if holds_objects(own)}
    holders = {key: own for key, own in lists.items() if has_caption(list(own[0]), chosen)} or lists
    if chosen.catalogue:
        holders = {key: own for key, own in lists.items() if _name_photos(own)} or holders
    only = next(iter(document.values())) if len(document) == 1 else None
    if rows := _data_frame(document):
        yield from _keyed(where, rows, part)
    elif all(map(is_photo_name, document)) or _is_one_record(document, chosen):
        yield from value_records(where, document, part, chosen)
    elif len(holders) == 1 or (holders and all(map(is_split, holders))):
        for key, own in holders.items():
            placed = part._replace(split=split_in_name(key)) if len(holders) > 1 else part
            yield from value_records(f"{where}, {key}", own, placed, chosen)
    elif isinstance(only, dict) and not has_caption(list(only), chosen):
        yield from document_records(where, only, part, chosen)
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
    inner = [list(own[0]) for own in document.values() if holds_objects(own)]
    if any(has_image(names, chosen) and has_caption(names, chosen) for names in inner):
        return False
    plain = [name for name, own in document.items() if not (holds_objects(own) or isinstance(own, dict))]
    has_own = any(is_photo_name(document[name]) for name in plain)
    if chosen.catalogue and not has_own and any(_name_photos(own) for own in document.values() if holds_objects(own)):
        return False
    is_chosen = re.split(r"[.\[]", chosen.image or "")[0] in document
    return is_chosen or has_image(plain, chosen) or has_own


def _name_photos(records: list[Any]) -> bool:
    values = (value for record in records if isinstance(record, dict) for value in record.values())
    return any(is_photo_name(value[0] if isinstance(value, list) and value else value) for value in values)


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


def holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
