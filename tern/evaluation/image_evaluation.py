"""Image-to-image evaluation, and the summary that is reported for it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tern.data.collection import Collection
from tern.evaluation.image_ranking import ImageTask
from tern.evaluation.protocols import Protocol, Ranking, summary_header
from tern.evaluation.relevance import Relevance


@dataclass(frozen=True, kw_only=True)
class ImageEvaluation:
    protocol: Protocol
    collection: Collection
    scores: np.ndarray  # [query images, images]
    relevances: dict[str, Relevance]
    model: dict[str, str]
    task: ImageTask
    others: dict[str, Ranking] = field(default_factory=dict)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The contents of `metrics.json`."""
        task = self.task
        summary = summary_header(self.protocol, self.collection, self.model, self.relevances, task.depth)
        listed = {"judged_pairs": task.judgements, "rated_pairs": task.ratings}
        summary["counts"] |= {name: len(pairs.values) for name, pairs in listed.items() if pairs}
        others = {name: ranking.facts | self._figures(ranking) for name, ranking in self.others.items()}
        return summary | self._figures(Ranking(self.scores, {})) | others

    def _figures(self, ranking: Ranking) -> dict[str, Any]:
        measures = self.task.measures(ranking.scores, ranking.pair_scores)
        return {
            "metrics": {key: measure.value for key, measure in measures.items()},
            "intervals": {key: measure.interval() for key, measure in measures.items()},
        }
