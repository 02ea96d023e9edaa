"""Ranks and nDCG for a block of queries. Ties always count against the model."""

import numpy as np

GAINS = ("exponential", "linear")


def first_right_ranks(scores: np.ndarray, right: np.ndarray) -> np.ndarray:
    """[queries]: the 0-based rank of each query's best right answer. Both inputs are [queries, items].

    >>> first_right_ranks(np.array([[0.9, 0.5, 0.5]]), np.array([[False, True, False]]))
    array([2])
    """
    best = scores.max(axis=1, where=right, initial=-np.inf, keepdims=True)
    return np.count_nonzero((scores >= best) & ~right, axis=1)


def top_items(scores: np.ndarray, worth: np.ndarray, k: int) -> np.ndarray:
    """[queries, k]: the top items of `scores`, [queries, items], in order. Ties put the lowest `worth` first."""
    threshold = np.partition(scores, -k, axis=1)[:, -k, None]
    queries, items = np.divmod(np.flatnonzero(scores >= threshold), scores.shape[1])
    order = np.lexsort((worth[queries, items], -scores[queries, items], queries))
    firsts = np.searchsorted(queries, np.arange(len(scores)))
    return items[order][firsts[:, None] + np.arange(k)]


def ndcg(scores: np.ndarray, relevance: np.ndarray, depth: int, gain: str = "exponential") -> np.ndarray:
    """[queries, depth]: nDCG at 1 .. depth, from two [queries, items] matrices; NaN where all relevances are 0."""
    k = min(depth, scores.shape[1])
    found = np.take_along_axis(relevance, top_items(scores, relevance, k), axis=1)
    ideal = np.sort(np.partition(relevance, -k, axis=1)[:, -k:], axis=1)[:, ::-1]
    with np.errstate(invalid="ignore"):
        curves = _dcg(found, gain) / _dcg(ideal, gain)
    return np.pad(curves, ((0, 0), (0, depth - k)), mode="edge")


def _dcg(relevance: np.ndarray, gain: str) -> np.ndarray:
    gains = np.exp2(relevance, dtype=np.float64) - 1 if gain == "exponential" else relevance
    return np.cumsum(gains / np.log2(np.arange(relevance.shape[1]) + 2), axis=1)
