"""Gives a field's values another kind, where they do not come from the source and so cannot be read again."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tern.errors import TernError
from tern.index.fields import checked_fields
from tern.index.items import Item


def with_kinds(image: Item, kinds: Mapping[str, str]) -> Item:
    """Convert those fields of `image` that `kinds` names, and that were given by id.

    >>> with_kinds(Item("a", fields={"size": [38, 39.5]}, is_added=True), {"size": "text"}).fields
    {'size': ['38', '39.5']}
    """
    names = [name for name in kinds if name in image.fields and (image.is_added or name in image.overridden)]
    if not names:
        return image
    fields = dict(image.fields)
    for name in names:
        value = fields[name]
        if isinstance(value, list):
            converted = [_converted(element, kinds[name]) for element in value]
        else:
            converted = _converted(value, kinds[name])
        try:
            fields |= checked_fields({name: converted}, {name: kinds[name]})
        except TernError:
            raise TernError(
                f"The field {name!r} cannot become a {kinds[name]}, since {image.id!r} was given {value!r:.60} by id. "
                "Change or remove that value first, with Index.update or PATCH /api/image."
            ) from None
    return image._replace(fields=fields)


def _converted(value: Any, kind: str) -> Any:
    """Values pass through their JSON text. One that does not fit the kind stays text."""
    text = value if isinstance(value, str) else json.dumps(value)
    if kind in ("number", "boolean"):
        with suppress(ValueError):
            parsed = json.loads(text)
            if isinstance(parsed, int | float):
                return parsed
    return text
