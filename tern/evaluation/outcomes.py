"""Each query's figures and top results, from which every metric, interval and curve is derived."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tern.data.relation import Relation
from tern.data.scores import RightPairs
from tern.errors import TernError
from tern.evaluation.ranking import AveragePrecision, FirstHits, TopByColumn, ndcg_of, top_items, true_cells
from tern.evaluation.settings import NDCG_DEPTH

DIRECTIONS = ("t2i", "i2t")
RECALL_DEPTHS = (1, 5, 10)
TOP_RESULTS = 10


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How rankings become figures."""

    folds: int = 1
    gain: str = "exponential"
    depth: int = NDCG_DEPTH
    averages_ties: bool = False  # see `FirstHits`
    has_precision: bool = True  # whether to add `map` and `mrr`
    # As for a search engine: only texts are queries, each is a sample of its own, and an image that scores -inf was
    # not found.
    texts_only: bool = False


class Top(NamedTuple):
    """Each query's first results, best first. Both are [queries, results]."""

    items: np.ndarray  # their columns (t2i) or rows (i2t) in the whole score matrix
    scores: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Outcomes:
    """The per-query results of one direction in one fold."""

    queries: np.ndarray  # [queries]: their rows (t2i) or columns (i2t) in the whole score matrix
    clusters: np.ndarray  # [queries]: the bootstrap draws those with the same number together
    ranks: np.ndarray  # [queries]: of the first right answer, from 0; inf where none was found
    recalls: dict[int, np.ndarray] = field(
        default_factory=dict
    )  # [queries] for each k: the chance of a hit in the top k
    precisions: np.ndarray | None = None  # [queries]: the average precision
    ndcg: dict[str, np.ndarray]  # per relevance, [queries, depth]; NaN where a query is left out
    top: Top

    def figures(self) -> dict[str, np.ndarray]:
        """[queries] for each metric that is a mean over them."""
        figures = {f"r{k}": 100 * self.recalls[k] for k in RECALL_DEPTHS}
        if self.precisions is not None:
            figures |= {"map": self.precisions, "mrr": 1 / (self.ranks + 1)}
        return figures | {f"ndcg_{name}": curves[:, -1] for name, curves in self.ndcg.items()}


Fold = dict[str, Outcomes]  # by direction


class TextRanker:
    """Ranks the images in `fold` for the texts in `rows`, from blocks of whole rows that may come in any order."""

    def __init__(
        self, fold: slice, rows: np.ndarray, clusters: np.ndarray, relevances: Iterable[str], rules: Rules
    ) -> None:
        self.fold, self.rows, self.clusters, self.rules = fold, rows, clusters, rules
        shape = len(rows), min(TOP_RESULTS, fold.stop - fold.start)
        self.top = Top(np.empty(shape, int), np.empty(shape))
        self.ranks, self.precisions = np.empty(len(rows)), np.empty(len(rows))
        self.recalls = np.empty((len(rows), NDCG_DEPTH))
        self.ndcg = {name: np.empty((len(rows), rules.depth)) for name in relevances}

    def add(
        self, rows: np.ndarray, scores: np.ndarray, right: np.ndarray, relevances: Mapping[str, np.ndarray]
    ) -> None:
        """The matrices are [some of its rows, images of the fold]."""
        rules, places = self.rules, np.searchsorted(self.rows, rows)
        hits = FirstHits(scores.max(axis=1, where=right, initial=-np.inf), rules.averages_ties)
        hits.add(scores, right)
        is_found = hits.best > -np.inf if rules.texts_only else np.ones(len(rows), bool)
        self.ranks[places] = np.where(is_found, hits.ranks(), np.inf)
        self.recalls[places] = hits.recalls(NDCG_DEPTH) * is_found[:, None]
        if rules.has_precision:
            texts, images = true_cells(right)
            precision = AveragePrecision(texts, scores[texts, images], len(rows))
            precision.add(scores, right)
            self.precisions[places] = precision.result(finds_masked=not rules.texts_only)
        items = top_items(scores, right, self.top.items.shape[1])
        self.top.items[places] = self.fold.start + items
        self.top.scores[places] = np.take_along_axis(scores, items, axis=1)
        for name, relevance in relevances.items():
            self.ndcg[name][places] = self._ndcg(scores, relevance)

    def outcomes(self) -> Outcomes:
        """Once all rows have been added."""
        return Outcomes(
            queries=self.rows,
            clusters=self.clusters,
            ranks=self.ranks,
            recalls=dict(enumerate(self.recalls.T, 1)),
            precisions=self.precisions if self.rules.has_precision else None,
            ndcg=self.ndcg,
            top=self.top,
        )

    def _ndcg(self, scores: np.ndarray, relevance: np.ndarray) -> np.ndarray:
        """[rows, depth]. As in the papers and in trec_eval, a text with nothing relevant counts as 0."""
        depth = self.rules.depth
        items = top_items(scores, relevance, k := min(depth, scores.shape[1]))
        found = np.take_along_axis(relevance, items, axis=1)
        if self.rules.texts_only:
            found[np.take_along_axis(scores, items, axis=1) == -np.inf] = 0
        return np.nan_to_num(ndcg_of(found, np.partition(relevance, -k, axis=1)[:, -k:], depth, self.rules.gain))


class ImageRanker:
    """Ranks the texts for each image in `fold` that has a right one, from the same blocks as `TextRanker`.

    `pairs` are the fold's, with its images counted from 0. `clusters` is [images of the fold].
    """

    def __init__(
        self, fold: slice, pairs: RightPairs, clusters: np.ndarray, relevances: Iterable[str], rules: Rules
    ) -> None:
        self.fold, self.asked, self.clusters, self.rules = fold, np.unique(pairs.images), clusters, rules
        count = fold.stop - fold.start
        best = np.full(count, -np.inf)
        np.maximum.at(best, pairs.images, pairs.scores)
        self.hits, self.top = FirstHits(best, rules.averages_ties), TopByColumn(count, TOP_RESULTS)
        self.precision = AveragePrecision(pairs.images, pairs.scores, count) if rules.has_precision else None
        self.found = {name: TopByColumn(count, rules.depth) for name in relevances}
        self.ideal = {name: np.empty((count, 0), np.float32) for name in self.found}

    def add(
        self, rows: np.ndarray, scores: np.ndarray, right: np.ndarray, relevances: Mapping[str, np.ndarray]
    ) -> None:
        self.hits.add(scores.T, right.T)
        if self.precision:
            self.precision.add(scores.T, right.T)
        self.top.add(rows, scores, right)
        depth = self.rules.depth
        for name, relevance in relevances.items():
            self.found[name].add(rows, scores, relevance)
            ideal = np.concatenate([self.ideal[name], relevance.T], axis=1)
            ideal.partition(-min(depth, ideal.shape[1]), axis=1)
            self.ideal[name] = ideal[:, -depth:].copy()

    def outcomes(self) -> Outcomes:
        """Once all rows have been added. As in the papers, nDCG leaves out an image with nothing relevant."""
        asked, rules, top = self.asked, self.rules, self.top.result()
        return Outcomes(
            queries=self.fold.start + asked,
            clusters=self.clusters[asked],
            ranks=self.hits.ranks()[asked],
            recalls=dict(enumerate(self.hits.recalls(NDCG_DEPTH)[asked].T, 1)),
            precisions=self.precision.result()[asked] if self.precision else None,
            ndcg={
                name: ndcg_of(found.result().worth, self.ideal[name], rules.depth, rules.gain)[asked]
                for name, found in self.found.items()
            },
            top=Top(top.items[asked], top.scores[asked]),
        )


class FoldRanker:
    """Both directions among the images in `fold`, and the distinct texts that are right for any of them.

    `pairs` are those of all folds. Without them, only texts are queries, and all are asked.
    """

    def __init__(
        self,
        fold: slice,
        relation: Relation,
        rows: int,
        pairs: RightPairs | None,
        relevances: Iterable[str],
        rules: Rules,
    ) -> None:
        self.fold, self.relation = fold, relation
        self.rankers: dict[str, TextRanker | ImageRanker]
        if pairs is None:
            texts = np.flatnonzero(relation.is_first[:rows])
            self.rankers = {"t2i": TextRanker(fold, texts, np.arange(len(texts)), relevances, rules)}
        else:
            inside = (pairs.images >= fold.start) & (pairs.images < fold.stop)
            pairs = RightPairs(pairs.rows[inside], pairs.images[inside] - fold.start, pairs.scores[inside])
            if not (texts := np.unique(pairs.rows)).size:
                raise TernError(
                    f"Images {fold.start + 1:,} to {fold.stop:,} make a fold without texts. Use fewer folds."
                )
            of_texts, of_images = _clusters(np.searchsorted(texts, pairs.rows), pairs.images, fold.stop - fold.start)
            self.rankers = {
                "t2i": TextRanker(fold, texts, of_texts, relevances, rules),
                "i2t": ImageRanker(fold, pairs, of_images, relevances, rules),
            }
        self.is_asked = np.isin(np.arange(rows), texts)

    def add(self, rows: np.ndarray, scores: np.ndarray, relevances: Mapping[str, np.ndarray]) -> None:
        """The matrices are [rows, all images]."""
        if not (asked := self.is_asked[rows]).any():
            return
        cut = slice(None) if asked.all() else asked, self.fold
        right = np.zeros((np.count_nonzero(asked), scores.shape[1]), bool)
        right[self.relation.right_pairs(rows[asked])] = True
        scores, right = np.ascontiguousarray(scores[cut]), np.ascontiguousarray(right[:, self.fold])
        relevances = {name: np.ascontiguousarray(whole[cut]) for name, whole in relevances.items()}
        for ranker in self.rankers.values():
            ranker.add(rows[asked], scores, right, relevances)

    def outcomes(self) -> Fold:
        return {direction: ranker.outcomes() for direction, ranker in self.rankers.items()}


def _clusters(texts: np.ndarray, images: np.ndarray, image_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The bootstrap's cluster of each text and of each image, from the right pairs' `texts` and `images`, [pairs].

    An image joins the first image of its first text, and a text its first image. So a product's photos and title are
    drawn together, as are an image and its own captions.
    """
    first_image, first_text = np.full(texts.max() + 1, image_count), np.full(image_count, texts.max())
    np.minimum.at(first_image, texts, images)
    np.minimum.at(first_text, images, texts)
    of_images = np.unique(first_image[first_text], return_inverse=True)[1]
    return of_images[first_image], of_images
