"""Ranks, top results and nDCG for a block of queries. Ties always count against the model."""

from typing import NamedTuple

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
    return ndcg_of(found, np.partition(relevance, -k, axis=1)[:, -k:], depth, gain)


def ndcg_of(found: np.ndarray, highest: np.ndarray, depth: int, gain: str) -> np.ndarray:
    """`ndcg`, from the top results' relevances in order, and the `highest` in any order. Both are [queries, k]."""
    with np.errstate(invalid="ignore"):
        curves = _dcg(found, gain) / _dcg(np.sort(highest, axis=1)[:, ::-1], gain)
    return np.pad(curves, ((0, 0), (0, depth - found.shape[1])), mode="edge")


class Candidates(NamedTuple):
    columns: np.ndarray
    items: np.ndarray
    scores: np.ndarray
    worth: np.ndarray


class TopByColumn:
    """`top_items` for queries that are the columns of a matrix whose rows come a block at a time."""

    def __init__(self, columns: int, k: int) -> None:
        self.k, self.parts = k, list[Candidates]()
        # What a cell must beat: the k-th best of its column so far.
        self.least_score, self.its_worth = np.full(columns, -np.inf), np.full(columns, np.inf)

    def add(self, items: np.ndarray, scores: np.ndarray, worth: np.ndarray) -> None:
        """`items`, [rows], name the rows of `scores` and `worth`, [rows, columns]."""
        if not self.parts and len(scores) >= self.k:
            self.least_score[:] = np.partition(scores, -self.k, axis=0)[-self.k]
        rows, columns = np.divmod(np.flatnonzero(scores >= self.least_score.astype(scores.dtype)), scores.shape[1])
        found = Candidates(columns, items[rows], scores[rows, columns], worth[rows, columns])
        wins = (found.scores > self.least_score[columns]) | (found.worth < self.its_worth[columns])
        self.parts.append(Candidates(*(values[wins] for values in found)))
        if sum(len(part.items) for part in self.parts) > 2 * self.k * len(self.least_score):
            self.result()

    def result(self) -> Candidates:
        """Each column's best so far, in order. Each array is [columns, k], or narrower while there are fewer rows."""
        found = Candidates(*map(np.concatenate, zip(*self.parts, strict=True)))
        order = np.lexsort((found.worth, -found.scores, found.columns))
        counts = np.bincount(found.columns, minlength=len(self.least_score))
        kept = order[(np.cumsum(counts) - counts)[:, None] + np.arange(min(self.k, counts.min()))]
        top = Candidates(*(values[kept] for values in found))
        self.parts = [Candidates(*(values.ravel() for values in top))]
        if kept.shape[1] == self.k:
            self.least_score[:], self.its_worth[:] = top.scores[:, -1], top.worth[:, -1]
        return top


def _dcg(relevance: np.ndarray, gain: str) -> np.ndarray:
    gains = np.exp2(relevance, dtype=np.float64) - 1 if gain == "exponential" else relevance
    return np.cumsum(gains / np.log2(np.arange(relevance.shape[1]) + 2), axis=1)
