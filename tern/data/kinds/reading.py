"""Gives rows their typed values, strictly by the types that were detected or chosen."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tern.data.columns import FieldValues, RawValue, flat_texts
from tern.data.kinds.field_type import FieldType, is_missing_mark
from tern.errors import TernError, abridge

log = logging.getLogger(__name__)

Fields = dict[str, Any]  # by name: str, int, float, bool or a list of those; dates as ISO text


def typed_values(row: FieldValues, types: Mapping[str, FieldType]) -> Fields:
    """The row's fields. One that is empty, skipped or without a type is left out."""
    fields: Fields = {}
    for name, text, is_in_list in flat_texts(row):
        field_type = types.get(name)
        if not text or field_type is None or field_type.kind == "skip":
            continue
        for item in field_type.items_in(text) if field_type.separator else (text,):
            value = _typed_value(item, field_type, name, row.where)
            if value is None:
                continue
            if is_in_list or field_type.separator or name in fields:
                fields[name] = _as_list(fields.get(name, []))
                fields[name].append(value)
            else:
                fields[name] = value
    return fields


def merged_values(
    rows: Mapping[str, Sequence[FieldValues]], types: Mapping[str, FieldType], *, warns: bool
) -> dict[str, Fields]:
    """The fields of each image id, from all its rows. A field in which they differ becomes a list."""
    fields: dict[str, Fields] = {}
    disputed: dict[str, str] = {}  # by field, the first image whose rows differ in it
    for image, image_rows in rows.items():
        merged = fields[image] = {}
        for row in image_rows:
            for name, value in typed_values(row, types).items():
                if merged.setdefault(name, value) != value:
                    merged[name] = list(dict.fromkeys(_as_list(merged[name]) + _as_list(value)))
                    disputed.setdefault(name, f"{image} ({row.where})")
    if disputed and warns:
        log.warning(
            "Rows of one image differ in %s, first for %s, so it has a list of their values. "
            "To keep the rows apart, give each an id with `id_field`.",
            abridge(list(disputed)),
            next(iter(disputed.values())),
        )
    return fields


def kinds_in(rows: Iterable[Fields], types: Mapping[str, FieldType]) -> dict[str, str]:
    """The kind of each field that has a value in these rows."""
    names: set[str] = set().union(*rows)
    return {name: field_type.kind for name, field_type in types.items() if name in names}


def _typed_value(text: str, field_type: FieldType, name: str, where: str) -> Any:
    """None for a mark of a missing value."""
    if field_type.kind == "text":
        return str(text)
    value = None if isinstance(text, RawValue) else field_type.parsed.get(text)
    if value is None:
        value = field_type.parse(text)
    if value is None and not is_missing_mark(text):
        raise TernError(f"{where}: {text!r:.60} is no {field_type.kind}, as {name} is. Correct it or leave it empty.")
    return value


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
