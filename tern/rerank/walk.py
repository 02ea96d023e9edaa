"""The compiled core of matching: Reweighted Random Walks (Cho et al., ECCV 2010), for many candidates at once.

The walk goes over pairs of a query object and a candidate object of the same class. The global nodes always match
each other, so an object's edge to them counts as part of the object's own affinity.
"""

import numpy as np
from numba import njit

_JUMP, _SHARPNESS = 0.2, 30.0
_MOST_STEPS, _BALANCING_ROUNDS, _SETTLED = 50, 10, 1e-9

_compiled = njit(cache=True, nogil=True, error_model="numpy")


@_compiled
def soft_matches(
    allowed: np.ndarray, nodes: np.ndarray, query_edges: np.ndarray, edges: np.ndarray, edge_weights: np.ndarray
) -> np.ndarray:
    """[candidates, query objects, objects]: where each candidate's walk settles.

    `allowed` and the weighted affinities of `nodes` have that shape too. `edge_weights` is [query objects, query
    objects]; `query_edges` adds a last axis of features, and `edges` is [candidates, objects, objects, features].
    """
    soft = np.zeros(allowed.shape)
    for candidate in range(len(allowed)):
        rows, columns = np.nonzero(allowed[candidate])
        if len(rows):
            affinity = affinity_matrix(rows, columns, nodes[candidate], query_edges, edges[candidate], edge_weights)
            for pair, share in enumerate(_walk(affinity, rows, columns)):
                soft[candidate, rows[pair], columns[pair]] = share
    return soft


@_compiled
def improve(
    matches: np.ndarray,
    allowed: np.ndarray,
    nodes: np.ndarray,
    query_edges: np.ndarray,
    edges: np.ndarray,
    edge_weights: np.ndarray,
) -> None:
    """Move or swap objects in `matches`, [candidates, query objects], while that raises the score.

    The walk is sharpened against its strongest pair, which can leave a weaker class's matches undecided.
    """
    for candidate, own in enumerate(matches):
        problem = nodes[candidate], query_edges, edges[candidate], edge_weights
        rows, columns = np.nonzero(allowed[candidate])
        changed = True
        while changed:
            changed = False
            for pair in range(len(rows)):
                i, old, new = rows[pair], own[rows[pair]], columns[pair]
                if new == old:
                    continue
                holder = i
                for k in range(len(own)):
                    holder = k if own[k] == new else holder
                before = _worth(own, i, holder, *problem)
                own[holder], own[i] = old, new
                if _worth(own, i, holder, *problem) > before + _SETTLED:
                    changed = True
                else:
                    own[holder], own[i] = new, old


@_compiled
def _worth(
    own: np.ndarray,
    one: int,
    other: int,
    nodes: np.ndarray,
    query_edges: np.ndarray,
    edges: np.ndarray,
    edge_weights: np.ndarray,
) -> float:
    """The part of the matching `own`'s score that involves query objects `one` and `other`, which may be the same."""
    worth = 0.0
    for i in range(len(own)):
        if own[i] >= 0 and i in (one, other):
            worth += nodes[i, own[i]]
            for k in range(len(own)):
                if own[k] >= 0:
                    ends = 1 if k in (one, other) else 2  # an edge to a third object is not met again from its side
                    worth += ends * edge_weights[i, k] * _likeness(query_edges, i, k, edges, own[i], own[k])
    return worth


@_compiled
def edge_terms(matches: np.ndarray, query_edges: np.ndarray, edges: np.ndarray, edge_weights: np.ndarray) -> np.ndarray:
    """[candidates]: the weighted affinities of the edges that `matches`, [candidates, query objects], pair up."""
    terms = np.zeros(len(matches))
    for candidate, own in enumerate(matches):
        for i in range(len(own)):
            for k in range(len(own)):
                if own[i] >= 0 and own[k] >= 0:
                    likeness = _likeness(query_edges, i, k, edges[candidate], own[i], own[k])
                    terms[candidate] += edge_weights[i, k] * likeness
    return terms


@_compiled
def affinity_matrix(
    rows: np.ndarray,
    columns: np.ndarray,
    nodes: np.ndarray,
    query_edges: np.ndarray,
    edges: np.ndarray,
    edge_weights: np.ndarray,
) -> np.ndarray:
    """[pairs, pairs] for the pairs (`rows`, `columns`): a one-to-one choice x of them scores x @ matrix @ x."""
    matrix = np.zeros((len(rows), len(rows)))
    for a in range(len(rows)):
        i, j = rows[a], columns[a]
        for b in range(a + 1):
            k, m = rows[b], columns[b]
            if (i == k) == (j == m):  # else the two pairs compete for an object
                matrix[a, b] = matrix[b, a] = edge_weights[i, k] * _likeness(query_edges, i, k, edges, j, m)
        matrix[a, a] += nodes[i, j]
    return matrix


@njit(inline="always")
def _likeness(query_edges: np.ndarray, i: int, k: int, edges: np.ndarray, j: int, m: int) -> float:
    difference = 0.0
    for feature in range(edges.shape[2]):
        difference += abs(query_edges[i, k, feature] - edges[j, m, feature])
    return np.exp(-difference)


@_compiled
def _walk(affinity: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """[pairs]: the distribution on which the reweighted walk over `affinity`, [pairs, pairs], converges."""
    # Within a class, balancing starts from the side that has fewer objects.
    starts_by_row = np.bincount(columns)[columns] <= np.bincount(rows)[rows]
    first = np.where(starts_by_row, 2 * rows, 2 * columns + 1)
    second = np.where(starts_by_row, 2 * columns + 1, 2 * rows)
    totals = np.empty(max(first.max(), second.max()) + 1)
    shares = np.full(len(rows), 1 / len(rows))
    for _ in range(_MOST_STEPS if affinity.any() else 0):
        walked = affinity @ shares
        walked /= walked.sum()
        jump = np.exp(_SHARPNESS / walked.max() * walked)
        for _ in range(_BALANCING_ROUNDS):
            _normalise(jump, first, totals)
            _normalise(jump, second, totals)
        before, shares = shares, _JUMP * jump + (1 - _JUMP) * walked
        shares /= shares.sum()
        if np.abs(shares - before).max() < _SETTLED:
            break
    return shares


@njit(inline="always")
def _normalise(values: np.ndarray, groups: np.ndarray, totals: np.ndarray) -> None:
    totals[:] = 0
    for pair in range(len(values)):
        totals[groups[pair]] += values[pair]
    for pair in range(len(values)):
        values[pair] /= totals[groups[pair]]
