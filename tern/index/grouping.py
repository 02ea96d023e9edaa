"""Field collapsing, for `group_by`: of the items that have the same value in a field, only the best is a result."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tern.index.conditions import Condition, FieldCondition
from tern.index.fields import as_list
from tern.index.ranking import ScoredItem

_MAX_RESULTS_PER_GROUP = 32  # a further search is cheaper than reading through a larger group

# Takes a count k and some conditions, and returns the top k items that meet them, best first.
TopItems = Callable[[int, Sequence[Condition]], list[ScoredItem]]


def best_of_each_group(
    top: TopItems, count: int, conditions: Sequence[Condition], field: str, kind: str
) -> list[ScoredItem]:
    """The best item of each of the best `count` groups, best first.

    Each round searches again without the groups found so far, so a group of any size costs one round at most. A round
    goes only as deep as the one before has paid off, so the time grows in proportion to `count`. An item without the
    field is a group of its own, and one with a list belongs to the group of each value.
    """
    # Dates are compared as text here. As a date, excluding a day would also exclude its times, which are other groups.
    exact_kind = "text" if kind == "date" else kind
    best: dict[str, ScoredItem] = {}
    seen_values: set[Any] = set()
    depth = 2 * count
    while True:
        round_conditions = list(conditions)
        if seen_values:
            round_conditions.append(FieldCondition(field, exact_kind, "!=", tuple(seen_values)))
        results = top(depth, round_conditions)
        groups_before = len(best)
        ungrouped = 0
        for result in results:
            values = as_list(result.item.fields.get(field))
            if not values:
                ungrouped += 1
            if seen_values.isdisjoint(values):
                best[result.item.id] = result
                seen_values.update(values)
        new_groups = len(best) - groups_before
        if len(best) >= count or len(results) < depth or not new_groups:
            return sorted(best.values(), key=lambda result: -result.score)[:count]
        results_per_group = math.ceil(depth / new_groups)
        needed = 2 * (count - len(best)) * results_per_group
        # No filter leaves out the items without the field, so they come again.
        depth = ungrouped + min(needed, _MAX_RESULTS_PER_GROUP * new_groups)
