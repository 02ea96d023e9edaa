"""Ranks, top results and nDCG for a block of queries. Ties count against the model, unless said otherwise."""

from typing import NamedTuple

import numpy as np

GAINS = ("exponential", "linear")


class FirstHits:
    """Where each query's best right answer ranks, from any number of blocks of its items.

    `best`, [queries], is that answer's score. With `averages_ties`, tied items come in a random order, and each
    figure is its expected value. Otherwise the wrong ones come first.
    """

    def __init__(self, best: np.ndarray, averages_ties: bool = False) -> None:
        self.best, self.averages_ties = best, averages_ties
        self.above, self.tied_wrong, self.tied_right = np.zeros((3, len(best)), np.int64)

    def add(self, scores: np.ndarray, right: np.ndarray) -> None:
        """Both are [queries, some items]."""
        best = self.best.astype(scores.dtype)[:, None]
        if self.averages_ties:
            is_tied = scores == best
            self.above += (scores > best).sum(axis=1, dtype=np.int32)
            self.tied_wrong += (is_tied & ~right).sum(axis=1, dtype=np.int32)
            self.tied_right += (is_tied & right).sum(axis=1, dtype=np.int32)
        else:
            self.above += ((scores >= best) & ~right).sum(axis=1, dtype=np.int32)

    def ranks(self) -> np.ndarray:
        """[queries], counted from 0."""
        return self.above + self.tied_wrong / (self.tied_right + 1)

    def recalls(self, depth: int) -> np.ndarray:
        """[queries, depth]: the chance of a hit in the top 1 .. depth.

        With t tied items of which r are right, the first m of them all miss with the chance C(t - r, m) / C(t, m).

        >>> hits = FirstHits(np.array([0.5]), averages_ties=True)
        >>> hits.add(np.array([[0.9, 0.5, 0.5]]), np.array([[False, True, False]]))
        >>> hits.recalls(3)
        array([[0. , 0.5, 1. ]])
        """
        drawn = np.arange(depth) - self.above[:, None]  # how many tied items come before each place
        wrong_left = (self.tied_wrong[:, None] - drawn).clip(min=0)
        misses = np.where(drawn < 0, 1.0, wrong_left / (wrong_left + self.tied_right[:, None]).clip(min=1))
        return 1 - misses.cumprod(axis=1)


class AveragePrecision:
    """Each query's mean precision at the ranks of its right answers, from any number of blocks of its items.

    `queries` and `scores`, [pairs], list the right answers of `count` queries. Below, they rank first and third.

    >>> precision = AveragePrecision(np.array([0, 0]), np.array([0.9, 0.5]), count=1)
    >>> precision.add(np.array([[0.9, 0.7, 0.5, 0.1]]), np.array([[True, False, True, False]]))
    >>> precision.result().item() == (1 / 1 + 2 / 3) / 2
    True
    """

    def __init__(self, queries: np.ndarray, scores: np.ndarray, count: int) -> None:
        order = np.lexsort((scores, queries))
        self.queries, self.scores, self.count = queries[order], scores[order], count
        self.keys = _sort_keys(self.queries, self.scores)
        self.lowest = np.full(count, np.inf)
        np.minimum.at(self.lowest, queries, scores)
        self.just_above = np.zeros(len(order), np.int64)  # the wrong items between each right one and the next better

    def add(self, scores: np.ndarray, right: np.ndarray) -> None:
        """Both are [queries, some items]."""
        queries, items = true_cells(scores >= self.lowest.astype(scores.dtype)[:, None])
        is_wrong = ~right[queries, items]
        queries, items = queries[is_wrong], items[is_wrong]
        beaten = np.searchsorted(self.keys, _sort_keys(queries, scores[queries, items]), "right") - 1
        self.just_above += np.bincount(beaten, minlength=len(self.keys))

    def result(self, *, finds_masked: bool = True) -> np.ndarray:
        """[queries]; 0 for one without a right answer. Without `finds_masked`, one that scores -inf earns nothing."""
        # A query's answers are in rising order, so what ranks at or above one lies between it and the query's end.
        ends = np.searchsorted(self.queries, self.queries, "right")
        wrong_before = np.append(0, self.just_above.cumsum())
        right_so_far, wrong_so_far = ends - np.arange(len(ends)), wrong_before[ends] - wrong_before[:-1]
        precisions = right_so_far / (right_so_far + wrong_so_far)
        if not finds_masked:
            precisions[self.scores == -np.inf] = 0
        answers = np.bincount(self.queries, minlength=self.count)
        return np.bincount(self.queries, precisions, self.count) / answers.clip(min=1)


def true_cells(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.nonzero` of a matrix, in the order of its memory, which is many times faster where few cells are True."""
    if mask.flags.c_contiguous:
        return np.divmod(np.flatnonzero(mask), mask.shape[1])
    columns, rows = np.divmod(np.flatnonzero(mask.T), mask.shape[0])
    return rows, columns


def _sort_keys(queries: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """NumPy orders complex numbers by their real and then their imaginary part, so one search serves all queries."""
    keys = queries.astype(np.complex128)
    keys.imag = scores
    return keys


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
