"""The typed conditions of a search's filter, which a source of candidates applies in its own way."""

import dataclasses
import math
import re
from dataclasses import dataclass
from typing import Literal

from tern.index.fields import SortKey, as_list, fold_case, sort_key
from tern.index.items import Item

Operator = Literal["=", "!=", "<", "<=", ">", ">="]

_AFTER_ALL_TEXT = b"\xff"  # a byte that UTF-8 never holds
_MIDNIGHT = re.compile(rb"T[0:]+$")


@dataclass(frozen=True)
class FieldCondition:
    """Compares a field with values: `price<50` is `FieldCondition("price", "number", "<", (50.0,))`.

    `=` holds if any of an item's values equals any of `values`. `!=` is its negation, so it also holds for an item
    without the field. The other operators have one value. A date is ISO text, and "2024-05" stands for the whole month.

    >>> FieldCondition("added", "date", "<=", ("2024-05",)).accepts(Item("a", fields={"added": "2024-05-31"}))
    True
    """

    field: str
    kind: str  # text, number, date or boolean
    operator: Operator
    values: tuple[str | float | bool, ...]
    # Whether texts are equal after `fold_case`. Only a database gets this: a local index lists each spelling instead.
    ignore_case: bool = dataclasses.field(default=False, repr=False)

    @property
    def is_text_equality(self) -> bool:
        """Whether it is one of the comparisons in which a user's letter case does not count."""
        return self.kind == "text" and self.operator in ("=", "!=")

    def accepts(self, item: Item) -> bool:
        if self.ignore_case:
            folded = {fold_case(str(value)) for value in self.values}
            is_equal = any(fold_case(value) in folded for value in as_list(item.fields.get(self.field)))
            return not is_equal if self.operator == "!=" else is_equal
        keys = [sort_key(value) for value in as_list(item.fields.get(self.field))]
        is_in_range = any(low <= key < high for low, high in self.key_ranges() for key in keys)  # type: ignore[operator]
        return not is_in_range if self.operator == "!=" else is_in_range

    def key_ranges(self) -> list[tuple[SortKey, SortKey]]:
        """The half-open ranges of sort keys that the condition accepts, or for `!=` those that it rejects."""
        equal_ranges = [self._keys_equal_to(value) for value in self.values]
        if self.operator in ("=", "!="):
            return equal_ranges
        ((start, end),) = equal_ranges
        lowest, highest = (b"", _AFTER_ALL_TEXT) if isinstance(start, bytes) else (-math.inf, math.inf)
        ranges = {"<": (lowest, start), "<=": (lowest, end), ">": (end, highest), ">=": (start, highest)}
        return [ranges[self.operator]]

    def _keys_equal_to(self, value: str | float | bool) -> tuple[SortKey, SortKey]:
        key = sort_key(value)
        if isinstance(key, float):
            return key, math.nextafter(key, math.inf)
        if self.kind == "date":
            # Every date with this prefix. A day without a time counts as its midnight, and sorts just before that.
            return _MIDNIGHT.sub(b"", key), key + _AFTER_ALL_TEXT
        return key, key + b"\0"  # only this exact text


@dataclass(frozen=True)
class IdCondition:
    """Holds for the items with these ids."""

    ids: frozenset[str]

    def accepts(self, item: Item) -> bool:
        return item.id in self.ids


Condition = FieldCondition | IdCondition
