"""A record's other columns as the source writes them, before they have kinds."""

import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

LONGEST_LIST = 32  # the most values in a field's list; a longer list is taken for a vector
_LONGEST_TEXT = 10_000  # in characters; a longer value is taken for an encoded file

# JSON's escapes can encode NUL and lone surrogates, which neither file systems nor tokenizers accept.
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Notation(Enum):
    """How a container writes its values."""

    CELLS = auto()  # every value is text
    TYPED = auto()  # as in JSON and Parquet, where a number need not be a string


class RawValue(str):
    """A container's own number, date or boolean, as text. The subclass tells the number 12 from the string "12"."""

    __slots__ = ()


class FieldValues(NamedTuple):
    """The fields of one record as the source writes them, before they have kinds."""

    where: str  # its file and line, for messages
    values: Mapping[str, Any]
    notation: Notation
    used: frozenset[str] = frozenset()  # the names, plain or dotted, that have a role and so are left out


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """The form in which fields' names are compared: lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.lower())


def without_bulk(row: FieldValues) -> FieldValues:
    """Exclude vectors and encoded files from the row's fields, since they would dominate a store's images.jsonl."""
    bulk = [name for name, value in row.values.items() if _is_bulk(value)]
    return row._replace(used=row.used.union(bulk)) if bulk else row


def flat_texts(row: FieldValues) -> Iterator[tuple[str, str, bool]]:
    """Like `flat_values`, with each value as text, and with U+FFFD for any character that is not text."""
    for name, value, is_in_list in flat_values(row):
        if type(value) is str:
            text = value.strip()
            if not text.isprintable():
                text = NOT_TEXT.sub("\ufffd", text)
        elif value is None:
            text = ""
        else:
            text = RawValue(str(value).lower() if isinstance(value, bool) else value)
        yield name if name.isprintable() else NOT_TEXT.sub("\ufffd", name), text, is_in_list


def flat_values(row: FieldValues) -> Iterator[tuple[str, Any, bool]]:
    """Flatten the row: yields (dotted name, scalar value, whether the value is inside a list)."""
    for name, value in row.values.items():
        if name in row.used:
            continue
        if isinstance(value, (dict, list)):
            yield from _nested_values(name, value, row.used)
        else:
            yield name, value, False


def _nested_values(name: str, value: Any, used: frozenset[str]) -> Iterator[tuple[str, Any, bool]]:
    """Without recursion, since JSON may be nested as deeply as Python's own limit."""
    waiting = [(name, value, False)]
    while waiting:
        name, value, is_in_list = waiting.pop()
        if name in used:
            continue
        if isinstance(value, dict):
            waiting += ((f"{name}.{key}", inner, is_in_list) for key, inner in reversed(value.items()))
        elif isinstance(value, list):
            waiting += ((name, inner, True) for inner in reversed(value))
        else:
            yield name, value, is_in_list


def _is_bulk(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) > LONGEST_LIST
    return isinstance(value, str) and len(value) > _LONGEST_TEXT
