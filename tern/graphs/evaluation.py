"""`rerank=graph`: the rankings that an evaluation sets beside the model's own."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tern.data.collection import Collection
from tern.data.store import Store
from tern.errors import TernError
from tern.evaluation.image_ranking import ImageTask, image_relevance, query_ndcgs
from tern.evaluation.metrics import RECALL_DEPTHS, evaluate
from tern.evaluation.protocols import Ranking
from tern.evaluation.relevance import relevance
from tern.graphs.blend import IMAGE_WEIGHT, RERANKED, TEXT_WEIGHT
from tern.graphs.gallery import GraphGallery
from tern.graphs.reranking import IMAGE_WEIGHTS, TEXT_WEIGHTS, Reranking, graph_scores, rerank_images, rerank_texts
from tern.graphs.settings import GraphSettings

log = logging.getLogger(__name__)

Scored = tuple[Collection, np.ndarray]


@dataclass(frozen=True)
class GraphReranker:
    """Its methods take the evaluated images with the model's scores, and the same for a validation split, if any."""

    store: Store
    settings: GraphSettings
    spacy_model: str | None = None

    def __post_init__(self) -> None:
        if self.store.graphs is None:
            raise TernError(f"{self.store.folder} holds no graphs. Run `tern prepare` again with --graphs.")

    def for_texts(self, scored: Scored, validation: Scored | None, folds: int) -> dict[str, Ranking]:
        def rerank(collection: Collection, scores: np.ndarray, folds: int = 1) -> Reranking:
            return rerank_texts(scores, collection, self.gallery(collection), folds, self.spacy_model)

        def recalls(collection: Collection, scores: np.ndarray) -> float:
            metrics = evaluate(scores, collection.caption_images)
            return sum(metrics[f"t2i/r{k}"] for k in RECALL_DEPTHS)

        facts = self._weight(validation, rerank, recalls, TEXT_WEIGHTS, TEXT_WEIGHT)
        return {"reranked": Ranking(rerank(*scored, folds).at(facts["weight"]), facts)}

    def for_images(self, scored: Scored, validation: Scored | None, task: ImageTask) -> dict[str, Ranking]:
        def rerank(collection: Collection, scores: np.ndarray) -> Reranking:
            return rerank_images(scores, self.gallery(collection), self.settings)

        def rouge_ndcg(collection: Collection, scores: np.ndarray) -> float:
            worth = image_relevance(relevance("rouge_l", collection).matrix, collection)
            return float(np.nanmean(query_ndcgs(scores, worth, task.depth, task.gain)))

        collection, scores = scored
        own = {key: value for key, value in asdict(self.settings).items() if key != "weight"}
        facts = self._weight(validation, rerank, rouge_ndcg, IMAGE_WEIGHTS, IMAGE_WEIGHT) | own
        listed = [] if task.relevances else [pairs for pairs in (task.judgements, task.ratings) if pairs]
        graphs = graph_scores(self.gallery(collection), self.settings, only=listed)
        reranked = Reranking.of(scores, graphs).at(facts["weight"])
        return {
            "graph": Ranking(graphs, own),
            "reranked": Ranking(reranked, facts, pair_scores=scores + facts["weight"] * graphs),
        }

    def gallery(self, collection: Collection) -> GraphGallery:
        assert self.store.graphs is not None
        return GraphGallery(self.store.graphs[self.store.rows(collection.images)])

    def _weight(
        self,
        validation: Scored | None,
        rerank: Callable[[Collection, np.ndarray], Reranking],
        merit: Callable[[Collection, np.ndarray], float],
        choices: Sequence[float],
        default: float,
    ) -> dict[str, Any]:
        if self.settings.weight is not None:
            weight, origin = self.settings.weight, "given"
        elif validation is None:
            weight, origin = default, "the default"
        else:
            reranking = rerank(*validation)
            # The least of the weights that do best.
            weight, origin = max(choices, key=lambda w: merit(validation[0], reranking.at(w))), "chosen on val"
        log.info("The graph's weight is %g: %s.", weight, origin)
        return {"candidates": RERANKED, "weight": weight, "weight_is": origin}
