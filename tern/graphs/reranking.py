"""Reranks whole score matrices as a search would."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tern.data.collection import Collection
from tern.evaluation.judgements import JudgedPairs
from tern.graphs.blend import RERANKED, text_unit
from tern.graphs.gallery import GraphGallery
from tern.graphs.settings import GraphSettings
from tern.progress import progress

IMAGE_WEIGHTS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 0.8, 1.2, 1.6)
TEXT_WEIGHTS = (0.0, 0.125, 0.25, 0.5, 1.0, 2.0)


@dataclass(frozen=True)
class Reranking:
    """Each query's best candidates, and what their graphs add to them at a weight of 1. No bonus is negative, so
    the candidates stay ahead of the rest."""

    scores: np.ndarray  # [queries, images]
    candidates: np.ndarray  # [queries, candidates]
    bonuses: np.ndarray  # [queries, candidates]

    @staticmethod
    def of(scores: np.ndarray, graph_scores: np.ndarray) -> "Reranking":
        """From two whole matrices of [images, images]."""
        candidates = np.stack([_best(row) for row in scores])
        return Reranking(scores, candidates, np.take_along_axis(graph_scores, candidates, axis=1))

    def at(self, weight: float) -> np.ndarray:
        """[queries, images]"""
        scores = self.scores.copy()
        scores[np.arange(len(scores))[:, None], self.candidates] += weight * self.bonuses
        return scores


def text_candidates(scores: np.ndarray, collection: Collection, folds: int = 1) -> np.ndarray:
    """[captions, candidates]: each one's best images within its fold, best first."""
    size = len(collection) // folds
    firsts = collection.caption_images // size * size
    return np.stack([first + _best(row[first : first + size]) for row, first in zip(scores, firsts, strict=True)])


def rerank_texts(
    scores: np.ndarray, collection: Collection, gallery: GraphGallery, folds: int = 1, spacy_model: str | None = None
) -> Reranking:
    """`scores` is [captions, images]."""
    candidates, bonuses = text_candidates(scores, collection, folds), []
    queries = gallery.parse(collection.captions, spacy_model)
    with progress("Reranking", len(scores)) as advance:
        for query, own, rows in zip(queries, scores, candidates, strict=True):
            bonuses.append(text_unit(own[rows]) * gallery.match_caption(query, rows).scores)
            advance(1)
    return Reranking(scores, candidates, np.stack(bonuses))


def rerank_images(scores: np.ndarray, gallery: GraphGallery, settings: GraphSettings) -> Reranking:
    """`scores` is [images, images]. An image is its own first candidate, as it is in a search."""
    candidates, bonuses = np.stack([_best(row) for row in scores]), []
    with progress("Reranking", len(scores)) as advance:
        for query, rows in enumerate(candidates):
            bonuses.append(gallery.match(gallery.graphs[np.array([query])], rows, settings).scores)
            advance(1)
    return Reranking(scores, candidates, np.stack(bonuses))


def graph_scores(gallery: GraphGallery, settings: GraphSettings, only: Sequence[JudgedPairs] = ()) -> np.ndarray:
    """[query images, images], by the graphs alone. With `only`, all other pairs are left at 0."""
    count = len(gallery.graphs)
    scores = np.zeros((count, count), dtype=np.float32)
    with progress("Matching graphs", count) as advance:
        for query in range(count):
            graph = gallery.graphs[np.array([query])]
            if not only:
                scores[query] = gallery.score_all(graph, settings)
            elif len(rows := np.concatenate([pairs.images[pairs.queries == query] for pairs in only])):
                scores[query, rows] = gallery.match(graph, rows, settings).scores
            advance(1)
    return scores


def _best(scores: np.ndarray) -> np.ndarray:
    rows = np.argpartition(-scores, min(RERANKED, len(scores)) - 1)[:RERANKED]
    return rows[np.argsort(-scores[rows], kind="stable")]
