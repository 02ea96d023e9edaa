"""The per-query results of an evaluation, from which every metric, interval and curve is derived."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

DIRECTIONS = ("t2i", "i2t")  # text to image, and image to text
CONTRAST = "contrast/"  # the metrics of `protocol=contrast` are this, followed by the name of a kind
RECALL_DEPTHS = (1, 5, 10)
NDCG_DEPTH = 25
TOP_RESULTS = 10


class TopResults(NamedTuple):
    """Each query's first results, best first. Both are [queries, results]."""

    items: np.ndarray  # their columns (t2i) or rows (i2t) in the whole score matrix
    scores: np.ndarray


@dataclass(frozen=True, kw_only=True)
class QueryOutcomes:
    """The per-query results of one direction in one fold."""

    queries: np.ndarray  # [queries]: their rows (t2i) or columns (i2t) in the whole score matrix
    clusters: np.ndarray  # [queries]: the bootstrap resamples queries with the same number together
    ranks: np.ndarray  # [queries]: of the first right answer, from 0; inf where none was found
    recalls: dict[int, np.ndarray] = field(default_factory=dict)  # [queries] by k: the chance of a hit in the top k
    precisions: np.ndarray | None = None  # [queries]: the average precision
    ndcg: dict[str, np.ndarray]  # [queries, depth] by relevance; NaN where a query is left out
    top: TopResults

    def figures(self) -> dict[str, np.ndarray]:
        """The per-query values, [queries], of each metric that is a mean over the queries."""
        figures = {f"r{k}": 100 * self.recalls[k] for k in RECALL_DEPTHS}
        if self.precisions is not None:
            figures["map"] = self.precisions
            figures["mrr"] = 1 / (self.ranks + 1)
        for name, curves in self.ndcg.items():
            figures[f"ndcg_{name}"] = curves[:, -1]
        return figures


Fold = dict[str, QueryOutcomes]  # by direction
