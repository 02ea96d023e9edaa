"""Reranks every query of an evaluation as a search would, with the reranker's weight tuned on the val split."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tern.data.collection import Collection
from tern.data.relation import Relation
from tern.data.scores import Matrix
from tern.evaluation.image_to_image import AlternativeScores, ImageGroundTruth, image_relevance, query_ndcgs
from tern.evaluation.judgements import JudgedPairs
from tern.evaluation.metrics import mean_metrics, rank_folds
from tern.evaluation.metrics_format import alone_key
from tern.evaluation.outcomes import RECALL_DEPTHS
from tern.evaluation.relevance import relevance
from tern.rerank.base import RERANK_DEPTH, RerankContext, Reranker, RerankQuery
from tern.rerank.reranking import score_all_images, score_candidates
from tern.runtime.progress import progress

log = logging.getLogger(__name__)

# The weights that are tried on the val split.
IMAGE_WEIGHTS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 0.8, 1.2, 1.6)
TEXT_WEIGHTS = (0.0, 0.125, 0.25, 0.5, 1.0, 2.0)


class ScoredSplit(NamedTuple):
    collection: Collection
    scores: np.ndarray  # the model's: [captions, images], or [images, images] for image queries


@dataclass(frozen=True)
class CandidateBonuses:
    """A reranker's bonuses for lists of candidates. They are computed once, and can be applied at any weight."""

    model_scores: np.ndarray  # [queries, images]
    queries: np.ndarray  # [lists]: each list's query. A query has one list in each fold with a right image
    candidates: np.ndarray  # [lists, candidates]
    bonuses: np.ndarray  # [lists, candidates], none below 0, so that the candidates stay ahead of the other images

    def scores_at(self, weight: float) -> np.ndarray:
        """[queries, images]: the model's scores, with `weight` * bonus added to each candidate's."""
        scores = self.model_scores.copy()
        scores[self.queries[:, None], self.candidates] += weight * self.bonuses
        return scores


@dataclass(frozen=True)
class RerankerEvaluator:
    """Gives the reranked scores of a split. `context_of` makes the reranker's context for a split's images."""

    name: str
    reranker: Reranker
    settings: dict[str, Any]  # the reranker's settings except the weight, for metrics.json
    context_of: Callable[[Collection], RerankContext]

    def for_texts(self, split: ScoredSplit, validation: ScoredSplit | None, folds: int) -> AlternativeScores:
        """The reranked scores for text queries. The weight is tuned for the sum of the text-to-image recalls."""

        def tune(val: ScoredSplit) -> float:
            bonuses = self.text_bonuses(val)
            return max(TEXT_WEIGHTS, key=lambda weight: _recall_sum(val.collection, bonuses.scores_at(weight)))

        description = self._choose_weight(validation, tune, is_text=True)
        return AlternativeScores(self.text_bonuses(split, folds).scores_at(description["weight"]), description)

    def for_images(
        self, split: ScoredSplit, validation: ScoredSplit | None, truth: ImageGroundTruth
    ) -> dict[str, AlternativeScores]:
        """Two sets of scores for image queries: the reranker's alone, and the `reranked` ones.

        The weight is tuned for nDCG with ROUGE-L relevance.
        """

        def tune(val: ScoredSplit) -> float:
            bonuses = self.image_bonuses(val)
            rouge_l = image_relevance(relevance("rouge_l", val.collection).matrix, val.collection)

            def mean_ndcg(weight: float) -> float:
                return float(np.nanmean(query_ndcgs(bonuses.scores_at(weight), rouge_l, truth.depth, truth.gain)))

            return max(IMAGE_WEIGHTS, key=mean_ndcg)

        description = self._choose_weight(validation, tune, is_text=False) | self.settings
        weight = description["weight"]
        # A relevance covers all pairs. Without one, only the judged and rated pairs need a score.
        needed = [] if truth.relevances else [pairs for pairs in (truth.judgements, truth.ratings) if pairs]
        alone = self.scores_alone(split.collection, needed)
        reranked = self.image_bonuses(split).scores_at(weight)
        return {
            alone_key(self.name): AlternativeScores(alone, self.settings),
            "reranked": AlternativeScores(reranked, description, pair_scores=split.scores + weight * alone),
        }

    def text_bonuses(self, split: ScoredSplit, folds: int = 1) -> CandidateBonuses:
        """The bonuses for text queries. A caption has a list of candidates in each fold that holds a right image."""
        collection, scores = split
        fold_size = len(collection) // folds
        captions, images = Relation.of(collection).right_pairs(np.arange(len(scores)))
        queries, fold_starts = np.unique([captions, images // fold_size * fold_size], axis=1)
        candidates = [
            start + top_candidates(scores[query, start : start + fold_size])
            for query, start in zip(queries, fold_starts, strict=True)
        ]
        context = self.context_of(collection)
        encoded = self.reranker.encode_queries([RerankQuery(text=text) for text in collection.captions], context)
        return self._bonuses(encoded, context, scores, queries, np.stack(candidates))

    def image_bonuses(self, split: ScoredSplit) -> CandidateBonuses:
        """The bonuses for image queries. The query image is a candidate too, as it is in a search by its photo."""
        context = self.context_of(split.collection)
        candidates = np.stack([top_candidates(row) for row in split.scores])
        return self._bonuses(self._image_queries(context), context, split.scores, np.arange(context.size), candidates)

    def scores_alone(self, collection: Collection, only: Sequence[JudgedPairs] = ()) -> np.ndarray:
        """[query images, images], by the reranker without the model. With `only`, all other pairs are left at 0."""
        context = self.context_of(collection)
        scores = np.zeros((context.size, context.size), dtype=np.float32)
        with progress("Matching images", context.size) as advance:
            for row, query in enumerate(self._image_queries(context)):
                if only:
                    images = np.concatenate([pairs.images[pairs.queries == row] for pairs in only])
                    if len(images):
                        bonuses = score_candidates(self.reranker, query, images, np.zeros(len(images)), context)
                        scores[row, images] = bonuses.values
                else:
                    scores[row] = score_all_images(self.reranker, query, context)
                advance(1)
        return scores

    def _image_queries(self, context: RerankContext) -> Sequence[Any]:
        """Each image of the gallery, encoded as a query."""
        arrays = context.arrays
        queries = [
            RerankQuery(image_arrays=None if arrays is None else arrays[np.array([row])]) for row in range(context.size)
        ]
        return self.reranker.encode_queries(queries, context)

    def _bonuses(
        self,
        encoded: Sequence[Any],
        context: RerankContext,
        scores: np.ndarray,
        queries: np.ndarray,
        candidates: np.ndarray,
    ) -> CandidateBonuses:
        bonuses = np.empty(candidates.shape)
        with progress("Reranking", len(candidates)) as advance:
            for number, (query, rows) in enumerate(zip(queries.tolist(), candidates, strict=True)):
                values = score_candidates(self.reranker, encoded[query], rows, scores[query, rows], context).values
                bonuses[number] = values - min(values.min(), 0)
                advance(1)
        return CandidateBonuses(scores, queries, candidates, bonuses)

    def _choose_weight(
        self, validation: ScoredSplit | None, tune: Callable[[ScoredSplit], float], *, is_text: bool
    ) -> dict[str, Any]:
        """The weight and how it was chosen, for metrics.json. In a tie, `tune` picks the smallest weight."""
        if self.reranker.weight is not None:
            weight, source = self.reranker.weight, "given"
        elif validation is None:
            weight, source = self.reranker.weight_for(is_text=is_text), "the default"
        else:
            weight, source = tune(validation), "chosen on val"
        log.info("The %s reranker's weight is %g: %s.", self.name, weight, source)
        return {"reranker": self.name, "candidates": RERANK_DEPTH, "weight": weight, "weight_is": source}


def top_candidates(scores: np.ndarray) -> np.ndarray:
    """[images] scores -> [candidates]: the images that a search would rerank, best first."""
    rows = np.argpartition(-scores, min(RERANK_DEPTH, len(scores)) - 1)[:RERANK_DEPTH]
    return rows[np.argsort(-scores[rows], kind="stable")]


def _recall_sum(collection: Collection, scores: np.ndarray) -> float:
    metrics = mean_metrics(rank_folds(Matrix(scores), Relation.of(collection)))
    return sum(metrics[f"t2i/r{k}"] for k in RECALL_DEPTHS)
