"""`--where`: conditions on fields, each as the ranges of values that it accepts."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

from tern.errors import TernError, abridge
from tern.index.fields import Key, key_of

Where = str | Mapping[str, Any] | Sequence[str | tuple[str, str, Any]]

_OPERATORS = ("!=", "<=", ">=", "==", "=", "<", ">")
_WRITTEN = re.compile(rf"((?:\\.|[^\\])+?)({'|'.join(_OPERATORS)})(.*)", re.DOTALL)
_DATE = re.compile(r"\d{4}(-(0[1-9]|1[0-2])(-(0[1-9]|[12]\d|3[01])([T ]\d\d(:\d\d(:\d\d\S*)?)?)?)?)?", re.ASCII)
_BOOLEANS = {"true": 1.0, "yes": 1.0, "1": 1.0, "false": 0.0, "no": 0.0, "0": 0.0}
_AFTER_ALL_TEXT = b"\xff"  # which UTF-8 never holds


class Condition(NamedTuple):
    name: str
    ranges: tuple[tuple[Key, Key], ...]  # each from its first key up to, but without, its second
    is_negated: bool = False
    ids: frozenset[str] | None = None  # in place of a field: the rows with these ids meet it


def conditions(where: Where, kinds: Mapping[str, str]) -> list[Condition]:
    """
    >>> conditions(["price<50", r"brand=a\\|b|c"], {"price": "number", "brand": "text"})[1].ranges
    ((b'a|b', b'a|b\\x00'), (b'c', b'c\\x00'))
    """
    if isinstance(where, Mapping):
        where = [(name, "=", value) for name, value in where.items()]
    each = where if isinstance(where, list | tuple) else [where]
    return [_condition(*_parts(own), kinds) for own in each]


def check_field(name: object, kinds: Mapping[str, str]) -> None:
    if not isinstance(name, str) or name not in kinds:
        raise TernError(f"There is no field {name!r:.80}. The index has {abridge(sorted(kinds), 20) or 'no fields'}.")


def equal_to(name: str, values: Sequence[Any], *, is_negated: bool = False) -> Condition:
    """For values that come from the index itself."""
    return Condition(name, tuple(_just(key_of(value)) for value in values), is_negated)


def among(ids: Iterable[str]) -> Condition:
    return Condition("", (), ids=frozenset(ids))


def _parts(given: object) -> tuple[Any, str, list[Any]]:
    if isinstance(given, str) and (written := _WRITTEN.fullmatch(given)):
        values = re.findall(r"((?:\\.|\\$|[^\\|])*)\|?", written[3], re.DOTALL)
        values = values if written[3].endswith("|") and not written[3].endswith("\\|") else values[:-1] or [""]
        name, *plain = (re.sub(r"^\s+|\\(.)|\s+$", r"\1", own, flags=re.DOTALL) for own in (written[1], *values))
        return name, written[2], plain
    if isinstance(given, tuple | list) and len(given) == 3 and given[1] in _OPERATORS:
        return given[0], given[1], list(given[2]) if isinstance(given[2], list | tuple | set) else [given[2]]
    raise TernError(f"Cannot read the condition {given!r:.80}. Write it as brand=acme, brand=acme|apex or price<50.")


def _condition(name: str, operator: str, values: list[Any], kinds: Mapping[str, str]) -> Condition:
    check_field(name, kinds)
    spans = [_span(name, kinds[name], value) for value in values]
    if operator in ("=", "==", "!="):
        return Condition(name, tuple(spans), operator == "!=")
    if len(spans) != 1:
        raise TernError(f"{name}{operator} compares with one value, and {len(spans)} were given.")
    start, end = spans[0]
    least, most = (b"", _AFTER_ALL_TEXT) if isinstance(start, bytes) else (-math.inf, math.inf)
    ranges = {"<": (least, start), "<=": (least, end), ">": (end, most), ">=": (start, most)}
    return Condition(name, (ranges[operator],))


def _span(name: str, kind: str, value: Any) -> tuple[Key, Key]:
    """The keys that count as equal to `value`. A year, a month or a day takes in all its moments."""
    text = value.isoformat() if isinstance(value, date) else str(value)
    if kind == "text" and isinstance(value, str):
        return _just(key_of(value))
    if kind == "date" and _DATE.fullmatch(text):
        return (start := text.replace(" ", "T").encode()), start + _AFTER_ALL_TEXT
    if kind == "boolean" and text.lower() in _BOOLEANS:
        return _just(_BOOLEANS[text.lower()])
    if kind == "number" and re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text):
        return _just(float(text))
    wanted = {"text": "text", "date": "dates, such as 2024-05-31", "boolean": "true or false", "number": "numbers"}
    raise TernError(f"The field {name!r} holds {wanted[kind]}; got {value!r:.80}.")


def _just(key: Key) -> tuple[Key, Key]:
    return key, key + b"\0" if isinstance(key, bytes) else math.nextafter(key, math.inf)
