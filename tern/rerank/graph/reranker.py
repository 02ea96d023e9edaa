"""Reranks images by how well their Attribute-Graphs match that of the query's photo."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tern.errors import TernError
from tern.rerank.base import Bonuses, RerankContext, RerankQuery
from tern.rerank.graph.explanation import explain_photo_match
from tern.rerank.graph.gallery import gallery_of
from tern.rerank.graph.nodes import Graphs
from tern.rerank.graph.settings import GraphSettings
from tern.rerank.text.reranker import TextReranker


class GraphReranker(TextReranker):
    """For a photo, the bonus is the graph score: alpha * local + beta * global + (1 - alpha - beta) * edge.

    See docs/attribute-graph.md, which also says how the weight was chosen. For a text it is the `TextReranker`, which
    under this name also takes a gallery that has only graphs.
    """

    needs_regions = False
    default_image_weight = 0.6

    def __init__(self, **settings: Any) -> None:
        self.settings = GraphSettings.of(settings, "graph")
        super().__init__(self.settings.weight)

    def check_query(self, *, is_text: bool) -> None:
        if is_text and self.settings != GraphSettings(weight=self.weight):
            raise TernError("alpha, beta and without apply between two photos. A text query takes only the weight.")

    def encode_queries(self, queries: Sequence[RerankQuery], context: RerankContext) -> Sequence[Any]:
        """The queries of one call are all texts, or all photos."""
        photo_arrays = [query.image_arrays for query in queries if query.image_arrays is not None]
        if not photo_arrays:
            return super().encode_queries(queries, context)
        return [Graphs(arrays) for arrays in photo_arrays]

    def score(self, query: Any, rows: np.ndarray, model_scores: np.ndarray, context: RerankContext) -> Bonuses:
        if not isinstance(query, Graphs):
            return super().score(query, rows, model_scores, context)
        gallery = gallery_of(context)
        candidates = gallery.graphs[rows]
        matches = gallery.match_photo(query, candidates, self.settings)
        return Bonuses(matches.scores, partial(explain_photo_match, query, candidates, matches))

    def score_all(self, query: Graphs, context: RerankContext) -> np.ndarray:
        return gallery_of(context).score_all(query, self.settings)


class GraphOnlyRanker(GraphReranker):
    """The paper's task: ranks the whole gallery against a photo by the graph score, without a retrieval model."""

    ranks_alone = True

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        if self.weight is not None:
            raise TernError("The weight blends a graph with the model's score, so graph-only has no use for it.")

    def check_query(self, *, is_text: bool) -> None:
        if is_text:
            raise TernError("Graphs alone rank by a photo, not by a text. Rerank instead.")
