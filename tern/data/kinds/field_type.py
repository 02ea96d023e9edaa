"""`FieldType`: how the values of one field are written, and so how each is read."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tern.data.columns import RawValue
from tern.data.kinds.dates import parse_date
from tern.data.kinds.numbers import DECIMAL_POINT, Amount, parse_amount
from tern.errors import abridge

# What spreadsheets, databases, pandas, R and people write for a value that they lack.
_MISSING_MARK = re.compile(
    r"n[/.]?a\.?|n[/.][cd]\.?|k\. ?a\.?|tb[acd]|unknown|missing|not available|[-\u2013\u2014?.]{1,3}"
    r"|<na>|nan|nat|null|\(null\)|none|nil|undefined|\\n"
    r"|#(n/[abd]|nv|\S+[!?])"  # a spreadsheet's errors, in any language
    r"|(0000[-:]00[-:]00|00[/.]00[/.]0000)( 00:00:00)?|:[ :]+",  # the empty dates of databases and of EXIF
    re.IGNORECASE,
)
_BOOLEANS = {"true": True, "false": False}
_BOOLEANS |= {"wahr": True, "falsch": False}  # as a German Excel writes them. Faux may be a kind of fur
_CHOSEN_BOOLEANS = _BOOLEANS | dict.fromkeys(("yes", "y", "t", "1", "ja", "oui", "vrai", "verdadero"), True)
_CHOSEN_BOOLEANS |= dict.fromkeys(("no", "n", "f", "0", "nein", "non", "faux", "falso"), False)
_FIELDS_IN_SUMMARY = 200


@dataclass(frozen=True)
class FieldType:
    """A field's kind, with the convention in which its column is written."""

    kind: str  # text, number, date, boolean or skip
    convention: str = ""  # of a number or a date: decimal-comma, day-first and the like, or a format of `strptime`
    is_settled: bool = False  # whether the values or the user have decided for that convention against the others
    separator: str = ""  # if set, each cell is a list
    is_chosen: bool = False  # the user gave the kind, so 007 may be a number and "yes" a boolean
    remark: str = ""  # how the values were understood, where that is not plain
    doubt: str = ""  # why the field may not be what the user expects, and how to settle it
    # The strings that detection has parsed, so that reading need not parse them again.
    parsed: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def parse(self, text: str) -> Any:
        """The typed value, or None if the text is not of this type. A date is ISO text."""
        if self.kind == "number":
            amount = self.parse_amount(text)
            return amount.number if amount else None
        if self.kind == "date":
            return parse_date(text, self.convention, is_known_date=self.is_chosen)
        if self.kind == "boolean":
            return (_CHOSEN_BOOLEANS if self.is_chosen else _BOOLEANS).get(text.lower())
        return str(text)

    def parse_amount(self, text: str) -> Amount | None:
        """A container's own numbers have a decimal point, however the strings beside them are written."""
        convention = DECIMAL_POINT if isinstance(text, RawValue) else self.convention
        return parse_amount(text, convention, is_known_number=self.is_chosen)

    def items_in(self, text: str) -> list[str]:
        """Split a list's cell. A backslash makes a separator plain, as WooCommerce writes it."""
        if isinstance(text, RawValue):
            return [text]
        items = re.split(rf"(?<!\\){re.escape(self.separator)}", text)
        return [item.replace(f"\\{self.separator}", self.separator).strip() for item in items if item.strip()]

    def __str__(self) -> str:
        if self.kind == "skip":
            return "skipped"
        return f"list of {self.kind}" if self.separator else self.kind


TEXT = FieldType("text")


def is_missing_mark(text: str) -> bool:
    """Such a mark is an empty cell among numbers, dates or booleans. Among texts it stays: NA is also Namibia."""
    return _MISSING_MARK.fullmatch(text) is not None


def describe_fields(types: Mapping[str, FieldType]) -> Iterator[tuple[str, str]]:
    """A summary's lines: each field's kind, then how some were understood, and last the doubts."""
    if kinds := [f"{name:.60} ({types[name]})" for name in types if name]:
        yield "kept", abridge(kinds, _FIELDS_IN_SUMMARY)
    remarks = [f"{name:.60}: {types[name].remark}" for name in types if types[name].remark]
    doubts = [field_type.doubt for field_type in types.values() if field_type.doubt]
    for heading, texts in (("read", remarks), ("warning", doubts)):
        for text in texts[:_FIELDS_IN_SUMMARY]:
            yield heading, text
        if len(texts) > _FIELDS_IN_SUMMARY:
            yield heading, f"and {len(texts) - _FIELDS_IN_SUMMARY:,} more"
