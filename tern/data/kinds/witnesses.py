"""Keeps the few values of each column that decide its type, so that a source of any size gets one type a column.

A witness is a value that differs from all before it in something that detection asks: which conventions can read it,
whether they agree on it, its unit, and so on. Detection finds the same type in the witnesses as in the whole column,
and so it does in the witnesses of several shards' witnesses.
"""

from collections.abc import Hashable, Mapping
from typing import Any

from tern.data.columns import FieldValues, RawValue, flat_texts
from tern.data.field_columns import narrowest_type
from tern.data.kinds.choices import Choice, choices_by_field
from tern.data.kinds.detection import CONVENTIONS_BY_KIND, GROUPS_OF_DIGITS, LIST_SEPARATORS, candidate_types
from tern.data.kinds.field_type import FieldType, is_missing_mark

_FIRST_VALUES = 8  # are kept in any case, since detection also judges by a sample
_MOST_REMEMBERED = 4096  # values of a column that need not be parsed again


class Witnesses:
    """Takes rows by `add`. `rows` then holds a row for each witness. `chosen` are the user's kinds."""

    def __init__(self, chosen: Mapping[str, str]) -> None:
        self.rows: list[FieldValues] = []
        self._chosen = chosen
        self._columns: dict[str, _Column] = {}

    def add(self, row: FieldValues) -> None:
        for name, text, is_in_list in flat_texts(row):
            if not text:
                continue
            if name not in self._columns:
                self._columns[name] = _Column(choices_by_field(self._chosen, [name]).get(name))
            if self._columns[name].is_witness(text, (isinstance(text, RawValue), is_in_list, row.notation)):
                self.rows.append(FieldValues(row.where, {name: [text] if is_in_list else text}, row.notation))


class _Column:
    def __init__(self, choice: Choice | None) -> None:
        self._separators = [""]
        if choice and choice.kind == "list":  # which one splits it is known only once all its values are
            self._separators = [choice.format] if choice.format else list(LIST_SEPARATORS)
        # By separator: the types that can read every value so far. No other can be the column's.
        self._fitting = {separator: _possible_types(choice) for separator in self._separators}
        self._traits: set[Hashable] = set()
        self._recent: set[Hashable] = set()
        self._count = 0  # of distinct values

    def is_witness(self, text: str, context: Hashable) -> bool:
        if (text, context) in self._recent:
            return False
        if len(self._recent) == _MOST_REMEMBERED:
            self._recent.clear()
        self._recent.add((text, context))
        self._count += 1

        known_before = len(self._traits)
        for separator in self._separators:
            items = FieldType("text", separator=separator).items_in(text) if separator else [text]
            self._traits.add((separator, separator in text, context))
            self._traits.update((separator, self._traits_of(item, separator), context) for item in items)
        return len(self._traits) > known_before or self._count <= _FIRST_VALUES

    def _traits_of(self, text: str, separator: str) -> Hashable:
        fitting = self._fitting[separator]
        if not fitting:
            return None
        if is_missing_mark(text):
            return "missing"
        values: list[Any] = []
        readings: list[Hashable] = []
        still_fitting = []
        for field_type in fitting:
            if field_type.kind == "number":
                value, unit = field_type.parse_amount(text) or (None, "")
            else:
                value, unit = field_type.parse(text), ""
            if value is not None:
                still_fitting.append(field_type)
                values.append(value)
                first_to_agree = values.index(value)
                column_type = narrowest_type(value, field_type.kind)
                readings.append((field_type.kind, field_type.convention, first_to_agree, unit, not value, column_type))
        self._fitting[separator] = still_fitting
        return tuple(readings), text.isdecimal(), bool(GROUPS_OF_DIGITS.fullmatch(text))


def _possible_types(choice: Choice | None) -> list[FieldType]:
    if choice and choice.kind in ("text", "skip"):
        return []
    if choice and choice.kind in CONVENTIONS_BY_KIND:
        return candidate_types(choice, is_chosen=True)
    return [field_type for kind in CONVENTIONS_BY_KIND for field_type in candidate_types(Choice(kind), is_chosen=False)]
