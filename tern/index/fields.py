"""The metadata of an indexed photo, such as a price or a brand. Each field holds text, numbers, dates or booleans."""

import math
import unicodedata
from collections.abc import Mapping, Set
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

import numpy as np

from tern.data.field_values import LARGEST_EXACT_INTEGER, is_day
from tern.errors import TernError, abridge

MAX_LISTED_VALUES = 50  # in a `FieldSummary`

SortKey = bytes | float  # a value in the form in which it is compared: text and dates as UTF-8, the rest as floats


class UnknownField(TernError):
    """A name that is no field of the index."""


@dataclass(frozen=True)
class FieldSummary:
    """The values of one field across an index, from which a client can build its filter controls."""

    name: str
    kind: str  # text, number, date or boolean
    values: list[Any] | None  # the distinct values in order, or None if there are too many
    low: Any = None  # the minimum, for numbers and dates
    high: Any = None


def sort_key(value: Any) -> SortKey:
    return value.encode(errors="surrogatepass") if isinstance(value, str) else float(value)


def value_of(key: SortKey, kind: str) -> Any:
    """The inverse of `sort_key`."""
    if isinstance(key, bytes):
        return key.decode(errors="surrogatepass")
    if kind == "boolean":
        return bool(key)
    return int(key) if key.is_integer() else key


def summary_of(name: str, kind: str, keys: Set[SortKey]) -> FieldSummary:
    """`keys` holds the field's lowest and highest value, and all others or at least `MAX_LISTED_VALUES` + 1."""
    values = [value_of(key, kind) for key in sorted(keys)]
    listed_values = values if len(values) <= MAX_LISTED_VALUES else None
    if kind in ("number", "date"):
        return FieldSummary(name, kind, listed_values, low=values[0], high=values[-1])
    return FieldSummary(name, kind, listed_values)


def fold_case(text: str) -> str:
    """Unicode's canonical caseless form."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", text).casefold())


def as_list(value: Any) -> list[Any]:
    """A field's values, of which a photo may have none, one or several."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def check_field(name: object, kinds: Mapping[str, str]) -> None:
    if not isinstance(name, str) or name not in kinds:
        known = abridge(sorted(kinds), 20) or "no fields"
        raise UnknownField(f"There is no field {name!r:.80}. The index has {known}.")


def checked_fields(given: object, kinds: dict[str, str]) -> dict[str, Any]:
    """The fields given to `Index.add`, as JSON values. Each must match `kinds`, to which new fields are added."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name for name in given):
        raise TernError(f"A photo's fields are a dict with names as keys; got {given!r:.80}.")
    fields = {}
    for name, value in given.items():
        if isinstance(value, list | tuple):
            elements = [_checked_value(name, element, kinds) for element in value if element is not None]
            if elements:
                fields[name] = elements
        elif value is not None:
            fields[name] = _checked_value(name, value, kinds)
    return fields


def _checked_value(name: str, value: Any, kinds: dict[str, str]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str) and kinds.get(name) == "date":
        try:
            value = date.fromisoformat(value) if is_day(value) else datetime.fromisoformat(value)
        except ValueError:
            raise TernError(f"The field {name!r} holds dates, such as 2024-05-31; got {value!r:.80}.") from None
    kind = _kind_of(value)
    if kind is None:
        raise TernError(
            f"The field {name!r} is {value!r:.80}. Give text, a finite number up to 2**53, a date, True or False, "
            "or a list of those."
        )
    if kinds.setdefault(name, kind) != kind:
        raise TernError(f"The field {name!r} is of the kind {kinds[name]}, and {value!r:.80} is of the kind {kind}.")
    return value.isoformat() if kind == "date" else value


def _kind_of(value: Any) -> str | None:
    """None for a value that no field can hold."""
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int) and abs(value) <= LARGEST_EXACT_INTEGER:
        return "number"
    if isinstance(value, float) and math.isfinite(value):
        return "number"
    if isinstance(value, date):
        return "date"
    return "text" if isinstance(value, str) else None
