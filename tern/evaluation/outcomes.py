"""Each query's rank, nDCG and top results, from which every metric, interval and curve is derived."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tern.evaluation.ranking import TopByColumn, first_right_ranks, ndcg, ndcg_of, top_items
from tern.evaluation.settings import NDCG_DEPTH

DIRECTIONS = ("t2i", "i2t")
TOP_RESULTS = 10


class Top(NamedTuple):
    """Each query's first results, best first. Both are [queries, results]."""

    items: np.ndarray  # their columns (t2i) or rows (i2t) in the whole score matrix
    scores: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Outcomes:
    """The per-query results of one direction in one fold."""

    queries: np.ndarray  # [queries]: their rows (t2i) or columns (i2t) in the whole score matrix
    images: np.ndarray  # [queries]: the image that each belongs to, counted within the fold
    ranks: np.ndarray  # [queries]: the 0-based rank of the first right answer
    ndcg: dict[str, np.ndarray]  # per relevance, [queries, NDCG_DEPTH]; NaN where a query is left out
    top: Top


Fold = dict[str, Outcomes]  # by direction


class FoldRanker:
    """Ranks both directions among the images in `fold`, from blocks of whole rows that may come in any order.

    `own_scores`, [captions], holds each caption's score with its own image.
    """

    def __init__(
        self, fold: slice, caption_images: np.ndarray, own_scores: np.ndarray, relevances: Iterable[str], gain: str
    ) -> None:
        self.fold, self.gain, self.owners = fold, gain, caption_images - fold.start
        self.images = np.arange(fold.stop - fold.start)
        self.is_inside = (self.owners >= 0) & (self.owners < len(self.images))
        self.captions = np.flatnonzero(self.is_inside)
        self.best_own = np.full(len(self.images), -np.inf)
        np.maximum.at(self.best_own, self.owners[self.captions], own_scores[self.captions])

        shape = len(self.captions), min(TOP_RESULTS, len(self.images))
        self.text_ranks, self.text_top = np.empty(shape[0], int), Top(np.empty(shape, int), np.empty(shape))
        self.text_ndcg = {name: np.empty((shape[0], NDCG_DEPTH)) for name in relevances}
        self.image_ranks, self.image_top = np.zeros_like(self.images), TopByColumn(len(self.images), TOP_RESULTS)
        self.found = {name: TopByColumn(len(self.images), NDCG_DEPTH) for name in self.text_ndcg}
        self.ideal = {name: np.empty((len(self.images), 0), np.float32) for name in self.text_ndcg}

    def add(self, rows: np.ndarray, scores: np.ndarray, relevances: Mapping[str, np.ndarray]) -> None:
        """The matrices are [rows, all images]."""
        if not (inside := self.is_inside[rows]).any():
            return
        cut = slice(None) if inside.all() else inside, self.fold
        rows, scores = rows[inside], np.ascontiguousarray(scores[cut])
        places, right = np.searchsorted(self.captions, rows), self.owners[rows, None] == self.images

        self.text_ranks[places] = first_right_ranks(scores, right)
        items = top_items(scores, right, self.text_top.items.shape[1])
        self.text_top.items[places] = self.fold.start + items
        self.text_top.scores[places] = np.take_along_axis(scores, items, axis=1)
        self.image_ranks += ((scores >= self.best_own.astype(scores.dtype)) & ~right).sum(axis=0, dtype=np.int32)
        self.image_top.add(rows, scores, right)
        for name, whole in relevances.items():
            relevance = np.ascontiguousarray(whole[cut])
            # As in the papers, a query with nothing relevant counts as 0 for a text and is left out for an image.
            self.text_ndcg[name][places] = np.nan_to_num(ndcg(scores, relevance, NDCG_DEPTH, self.gain))
            self.found[name].add(rows, scores, relevance)
            ideal = np.concatenate([self.ideal[name], relevance.T], axis=1)
            ideal.partition(-min(NDCG_DEPTH, ideal.shape[1]), axis=1)
            self.ideal[name] = ideal[:, -NDCG_DEPTH:].copy()

    def outcomes(self) -> Fold:
        """Once all rows have been added."""
        curves = {n: ndcg_of(own.result().worth, self.ideal[n], NDCG_DEPTH, self.gain) for n, own in self.found.items()}
        top, images, captions = self.image_top.result(), self.images, self.captions
        by_text = Outcomes(
            queries=captions,
            images=self.owners[captions],
            ranks=self.text_ranks,
            ndcg=self.text_ndcg,
            top=self.text_top,
        )
        by_image = Outcomes(
            queries=self.fold.start + images,
            images=images,
            ranks=self.image_ranks,
            ndcg=curves,
            top=Top(top.items, top.scores),
        )
        return {"t2i": by_text, "i2t": by_image}
