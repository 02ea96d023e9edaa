"""`rerank=graph`: every query of an evaluation is reranked as a search would rerank it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tern.data.collection import Collection
from tern.data.relation import Relation
from tern.data.scores import Matrix
from tern.data.store import Store
from tern.errors import TernError
from tern.evaluation.image_ranking import ImageTask, Ranking, image_relevance, query_ndcgs
from tern.evaluation.judgements import JudgedPairs
from tern.evaluation.metrics import mean_metrics, rank_folds
from tern.evaluation.outcomes import RECALL_DEPTHS
from tern.evaluation.relevance import relevance
from tern.rerank.reranker import CANDIDATES, IMAGE_WEIGHT, TEXT_WEIGHT, GraphQuery, Reranker
from tern.rerank.settings import GraphSettings
from tern.runtime.progress import progress

log = logging.getLogger(__name__)

IMAGE_WEIGHTS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 0.8, 1.2, 1.6)  # those tried on the val split
TEXT_WEIGHTS = (0.0, 0.125, 0.25, 0.5, 1.0, 2.0)

SplitScores = tuple[Collection, np.ndarray]
ScoresByWeight = Callable[[float], np.ndarray]


def rerank_all(
    reranker: Reranker,
    queries: Sequence[GraphQuery],
    scores: np.ndarray,
    rows: np.ndarray,
    settings: GraphSettings,
    asked: np.ndarray | None = None,
) -> ScoresByWeight:
    """Rerank each query's candidate `rows`, [queries, candidates]. Returns a function from the graph's weight to
    the new `scores`, [queries, images]. Graphs only add to a score, so the candidates stay ahead of the rest.

    Where a query has several lists of candidates, `asked` gives the query of each of the `rows`.
    """
    bonuses, places = np.empty(rows.shape), np.arange(len(scores)) if asked is None else asked
    with progress("Reranking", len(rows)) as advance:
        for number, (place, candidates) in enumerate(zip(places.tolist(), rows, strict=True)):
            bonuses[number] = reranker.rerank(queries[place], candidates, scores[place, candidates], settings).bonuses
            advance(1)

    def at(weight: float) -> np.ndarray:
        blended = scores.copy()
        blended[places[:, None], rows] += weight * bonuses
        return blended

    return at


def best_rows(scores: np.ndarray) -> np.ndarray:
    """[images] scores -> [candidates]: the images that a search would rerank, best first."""
    rows = np.argpartition(-scores, min(CANDIDATES, len(scores)) - 1)[:CANDIDATES]
    return rows[np.argsort(-scores[rows], kind="stable")]


def graph_scores(reranker: Reranker, settings: GraphSettings, only: Sequence[JudgedPairs] = ()) -> np.ndarray:
    """[query images, images], by the graphs alone. With `only`, all other pairs are left at 0."""
    count = len(reranker.graphs)
    scores = np.zeros((count, count), dtype=np.float32)
    with progress("Matching graphs", count) as advance:
        for query in range(count):
            graph = reranker.graphs[np.array([query])]
            if not only:
                scores[query] = reranker.score_all(graph, settings)
            elif len(rows := np.concatenate([pairs.images[pairs.queries == query] for pairs in only])):
                scores[query, rows] = reranker.match(graph, rows, settings).scores
            advance(1)
    return scores


@dataclass(frozen=True)
class GraphRankings:
    """Its methods take the evaluated images with the model's scores, and the same for a validation split, if any."""

    store: Store
    settings: GraphSettings
    spacy_model: str | None = None

    def __post_init__(self) -> None:
        if self.store.graphs is None:
            raise TernError(f"{self.store.folder} holds no graphs. Run `tern prepare` again with --graphs.")

    def for_texts(self, scored: SplitScores, validation: SplitScores | None, folds: int) -> Ranking:
        def recalls(collection: Collection, scores: np.ndarray) -> float:
            metrics = mean_metrics(rank_folds(Matrix(scores), Relation.of(collection)))
            return sum(metrics[f"t2i/r{k}"] for k in RECALL_DEPTHS)

        facts = self._weight(validation, self.rerank_texts, recalls, TEXT_WEIGHTS, TEXT_WEIGHT)
        return Ranking(self.rerank_texts(*scored, folds)(facts["weight"]), facts)

    def for_images(self, scored: SplitScores, validation: SplitScores | None, task: ImageTask) -> dict[str, Ranking]:
        def rouge_ndcg(collection: Collection, scores: np.ndarray) -> float:
            worth = image_relevance(relevance("rouge_l", collection).matrix, collection)
            return float(np.nanmean(query_ndcgs(scores, worth, task.depth, task.gain)))

        own = self.settings.model_dump(exclude={"weight"})
        facts = self._weight(validation, self.rerank_images, rouge_ndcg, IMAGE_WEIGHTS, IMAGE_WEIGHT) | own
        listed = [] if task.relevances else [pairs for pairs in (task.judgements, task.ratings) if pairs]
        graphs, weight = graph_scores(self.reranker(scored[0]), self.settings, only=listed), facts["weight"]
        reranked = Ranking(self.rerank_images(*scored)(weight), facts, pair_scores=scored[1] + weight * graphs)
        return {"graph": Ranking(graphs, own), "reranked": reranked}

    def rerank_texts(self, collection: Collection, scores: np.ndarray, folds: int = 1) -> ScoresByWeight:
        """`scores` is [captions, images]. A caption has candidates in each fold with an image that is right for it."""
        reranker, size = self.reranker(collection), len(collection) // folds
        captions, images = Relation.of(collection).right_pairs(np.arange(len(scores)))
        asked, starts = np.unique([captions, images // size * size], axis=1)
        each = zip(asked, starts, strict=True)
        rows = np.stack([start + best_rows(scores[caption, start : start + size]) for caption, start in each])
        queries = reranker.parse(collection.captions, self.spacy_model)
        return rerank_all(reranker, queries, scores, rows, self.settings, asked)

    def rerank_images(self, collection: Collection, scores: np.ndarray) -> ScoresByWeight:
        """`scores` is [images, images]. An image is its own first candidate, as it is in a search."""
        reranker = self.reranker(collection)
        queries = [reranker.graphs[row] for row in np.arange(len(scores))[:, None]]
        return rerank_all(reranker, queries, scores, np.stack(list(map(best_rows, scores))), self.settings)

    def reranker(self, collection: Collection) -> Reranker:
        assert self.store.graphs is not None
        return Reranker(self.store.graphs[self.store.rows(collection.images)])

    def _weight(
        self,
        validation: SplitScores | None,
        rerank: Callable[[Collection, np.ndarray], ScoresByWeight],
        merit: Callable[[Collection, np.ndarray], float],
        choices: Sequence[float],
        default: float,
    ) -> dict[str, Any]:
        if self.settings.weight is not None:
            weight, origin = self.settings.weight, "given"
        elif validation is None:
            weight, origin = default, "the default"
        else:
            scores_at = rerank(*validation)
            # The least of the weights that do best.
            weight, origin = max(choices, key=lambda w: merit(validation[0], scores_at(w))), "chosen on val"
        log.info("The graph's weight is %g: %s.", weight, origin)
        return {"candidates": CANDIDATES, "weight": weight, "weight_is": origin}
