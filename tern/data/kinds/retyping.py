"""Gives other kinds to fields that are typed already, such as a store's or those of a photo that a program added."""

from collections.abc import Mapping
from typing import Any

from tern.data.columns import FieldValues, Notation
from tern.data.kinds.choices import choices_by_field
from tern.data.kinds.detection import detect_types
from tern.data.kinds.field_type import FieldType
from tern.data.kinds.reading import Fields, typed_values


def retyped(
    fields: Mapping[str, Mapping[str, Any]], chosen: Mapping[str, str]
) -> tuple[dict[str, Fields], dict[str, FieldType]]:
    """The `fields` of each image id in the `chosen` kinds, and the types of those that were chosen.

    A value that does not fit is refused, by its image's id.

    >>> retyped({"a": {"price": "9,50 €", "size": 7}}, {"price": "number"})[0]
    {'a': {'size': 7, 'price': 9.5}}
    """
    changing = choices_by_field(chosen, {name for values in fields.values() for name in values})
    rows = {}
    for image_id, values in fields.items():
        changing_values = {name: values[name] for name in values if name in changing}
        rows[image_id] = FieldValues(f"image {image_id}", changing_values, Notation.TYPED)
    types = detect_types(rows.values(), chosen, {})
    result = {}
    for image_id, values in fields.items():
        unchanged = {name: values[name] for name in values if name not in changing}
        result[image_id] = unchanged | typed_values(rows[image_id], types)
    return result, types
