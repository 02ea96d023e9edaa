"""Parses a search's `where`, such as "price<50" or {"brand": ["acme", "apex"]}, into typed conditions."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from tern.data.kinds.choices import option
from tern.data.kinds.dates import DATE_CONVENTIONS, parse_date
from tern.data.kinds.numbers import NUMBER_CONVENTIONS, parse_amount
from tern.errors import TernError
from tern.index.conditions import FieldCondition
from tern.index.fields import check_field

Where = str | Mapping[str, Any] | Sequence[str | tuple[str, str, Any]]

_OPERATORS = ("!=", "<=", ">=", "==", "=", "<", ">")  # two-character operators first, so that they match first
# A backslash escapes the next character.
_COMPARISON = re.compile(rf"(?P<field>(?:\\.|[^\\])+?)(?P<operator>{'|'.join(_OPERATORS)})(?P<values>.*)", re.DOTALL)
_ESCAPE_OR_CHARACTER = re.compile(r"\\.|.", re.DOTALL)
_ESCAPE_OR_OUTER_SPACE = re.compile(r"^\s+|\\(.)|\s+$", re.DOTALL)
_DATE = re.compile(r"\d{4}(-(0[1-9]|1[0-2])(-(0[1-9]|[12]\d|3[01])([T ]\d\d(:\d\d(:\d\d\S*)?)?)?)?)?", re.ASCII)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_EXPECTED = {
    "text": "text",
    "date": "dates, such as 2024-05-31",
    "boolean": "true or false",
    "number": "numbers, such as 1299.5",
}


def parse_where(where: Where, kinds: Mapping[str, str]) -> list[FieldCondition]:
    r"""`kinds` has the kind of each field of the index.

    >>> parse_where(r"brand=a\|b|c", {"brand": "text"})
    [FieldCondition(field='brand', kind='text', operator='=', values=('a|b', 'c'))]
    """
    comparisons: Sequence[object]
    if isinstance(where, Mapping):
        comparisons = [(field, "=", value) for field, value in where.items()]
    elif isinstance(where, list | tuple):
        comparisons = where
    else:
        comparisons = [where]
    return [_parse_comparison(comparison, kinds) for comparison in comparisons]


def _parse_comparison(comparison: object, kinds: Mapping[str, str]) -> FieldCondition:
    field, operator, given_values = _split_comparison(comparison)
    check_field(field, kinds)
    if kinds[field] == "text" and operator in ("<", "<=", ">", ">="):
        for value in given_values:
            _refuse_number_or_date(field, operator, value)
    values = tuple(_typed_value(field, kinds[field], value) for value in given_values)
    if operator == "==":
        operator = "="
    if operator not in ("=", "!=") and len(values) != 1:
        raise TernError(f"{field}{operator} compares with one value, and {len(values)} were given.")
    return FieldCondition(field, kinds[field], operator, values)


def _split_comparison(comparison: object) -> tuple[Any, Any, list[Any]]:
    """Split a string like "price<50", or a tuple like ("price", "<", 50), into its field, operator and values."""
    match = _COMPARISON.fullmatch(comparison) if isinstance(comparison, str) else None
    if match:
        values = [_unescape(value) for value in _split_at_bars(match["values"])]
        return _unescape(match["field"]), match["operator"], values
    if isinstance(comparison, tuple | list) and len(comparison) == 3 and comparison[1] in _OPERATORS:
        field, operator, value = comparison
        return field, operator, list(value) if isinstance(value, list | tuple | set) else [value]
    raise TernError(
        f"Cannot read the condition {comparison!r:.80}. Write it as brand=acme, brand=acme|apex or price<50."
    )


def _split_at_bars(text: str) -> list[str]:
    """Split at each `|` that no backslash escapes."""
    values = [""]
    for token in _ESCAPE_OR_CHARACTER.findall(text):
        if token == "|":
            values.append("")
        else:
            values[-1] += token
    return values


def _unescape(text: str) -> str:
    """Drop the backslashes, and the unescaped spaces at both ends."""
    return _ESCAPE_OR_OUTER_SPACE.sub(r"\1", text)


def _refuse_number_or_date(field: str, operator: str, value: Any) -> None:
    """Texts compare by their spelling, in which 100 comes before 50."""
    text = str(value).strip()
    if _NUMBER.fullmatch(text) or any(parse_amount(text, convention) for convention in NUMBER_CONVENTIONS):
        kind = "number"
    elif _DATE.fullmatch(text) or any(parse_date(text, convention) for convention in DATE_CONVENTIONS):
        kind = "date"
    else:
        return
    other_kind = f", or {option(field, 'date')} if it holds dates" if re.fullmatch(r"(19|20)\d\d", text) else ""
    raise TernError(
        f"The field {field!r} holds text, so {operator} would compare its spelling with {text:.80}. "
        f"Index its source again with {option(field, kind)}{other_kind}."
    )


def _typed_value(field: str, kind: str, value: Any) -> str | float | bool:
    text = value.isoformat() if isinstance(value, date) else str(value)
    if kind == "text" and isinstance(value, str):
        return value
    if kind == "date" and _DATE.fullmatch(text):
        return _wall_clock(text.replace(" ", "T"))
    if kind == "boolean" and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if kind == "number" and _NUMBER.fullmatch(text):
        return float(text)
    raise TernError(f"The field {field!r} holds {_EXPECTED[kind]}; got {value!r:.80}.")


def _wall_clock(moment: str) -> str:
    """Without the zone, which is not converted, and a fraction of zero, as in JavaScript's 10:00:00.000Z."""
    day, separator, time = moment.partition("T")
    time = re.split("[-+Zz]", time)[0]
    if "." in time and not time.partition(".")[2].strip("0"):
        time = time.partition(".")[0]
    return day + separator + time
