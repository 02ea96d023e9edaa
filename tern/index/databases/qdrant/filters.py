"""Translates a search's conditions into a filter of Qdrant's, on the keys of `filter_keys`."""

import math
from collections.abc import Sequence
from typing import Any

from qdrant_client import models

from tern.index.conditions import Condition, FieldCondition, IdCondition
from tern.index.databases.errors import NotInDatabase
from tern.index.databases.moments import first_moment_from
from tern.index.databases.qdrant.filter_keys import filter_key, folded_keyword, keyword
from tern.index.databases.qdrant.points import point_ids

# Qdrant's JSON parser gets the last bit of about one in eight long decimals wrong, each time that it reads a payload.
# So numbers count as equal within this many steps from one float to the next.
_FLOAT_STEPS = 4
_LARGEST_BOUND = 1e308  # JSON has no infinity, which 1e999 is read as


def qdrant_filter(conditions: Sequence[Condition]) -> models.Filter | None:
    """A filter that a point passes exactly if all `conditions` accept its item."""
    must: list[models.Condition] = []
    must_not: list[models.Condition] = []
    for condition in conditions:
        if isinstance(condition, IdCondition):
            must.append(models.HasIdCondition(has_id=point_ids(condition.ids)))
        elif condition.operator == "!=":
            must_not += _alternatives(condition)
        else:
            must.append(_any_of(_alternatives(condition)))
    return models.Filter(must=must or None, must_not=must_not or None) if must or must_not else None


def _any_of(alternatives: list[models.Condition]) -> models.Condition:
    if not alternatives:
        return models.HasIdCondition(has_id=[])  # an empty `should` would let every point pass
    return alternatives[0] if len(alternatives) == 1 else models.Filter(should=alternatives)


def _alternatives(condition: FieldCondition) -> list[models.Condition]:
    """The condition holds if any of these does, and a `!=` if none does."""
    key = filter_key("folded" if condition.ignore_case else condition.kind, condition.field)
    if condition.kind == "date":
        return [models.FieldCondition(key=key, range=dates) for dates in _date_ranges(condition)]
    if condition.kind == "number":
        ranges = [_number_range(condition.operator, float(value)) for value in condition.values]
        return [models.FieldCondition(key=key, range=numbers) for numbers in ranges]
    if condition.kind == "boolean":
        passing = [value for value in (False, True) if _is_in_range(float(value), condition)]
        return [models.FieldCondition(key=key, match=models.MatchValue(value=value)) for value in passing]
    if condition.operator not in ("=", "!="):
        raise NotInDatabase(
            f"Qdrant cannot put texts in order, as {condition.field}{condition.operator} asks. Use = or != instead."
        )
    as_keyword = folded_keyword if condition.ignore_case else keyword
    keywords = [as_keyword(str(value)) for value in condition.values]
    return [models.FieldCondition(key=key, match=models.MatchAny(any=keywords))] if keywords else []


def _is_in_range(key: Any, condition: FieldCondition) -> bool:
    return any(low <= key < high for low, high in condition.key_ranges())


def _number_range(operator: str, value: float) -> models.Range:
    value = min(max(value, -_LARGEST_BOUND), _LARGEST_BOUND)
    margin = _FLOAT_STEPS * math.ulp(value)
    low, high = value - margin, value + margin
    bounds = {"<": {"lt": low}, "<=": {"lte": high}, ">": {"gt": high}, ">=": {"gte": low}}
    return models.Range(**bounds.get(operator, {"gte": low, "lte": high}))


def _date_ranges(condition: FieldCondition) -> list[models.DatetimeRange]:
    spans = [(first_moment_from(low), first_moment_from(high)) for low, high in condition.key_ranges()]
    return [models.DatetimeRange(gte=start, lt=end) for start, end in spans if start is not None and start != end]
