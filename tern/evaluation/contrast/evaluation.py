"""The results on contrast items of a model, its zero-shot baseline and its reranked scores."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tern.evaluation.contrast.accuracy import Accuracies
from tern.evaluation.contrast.items import EvaluatedItems, ItemScores, PairScores
from tern.evaluation.metrics import intervals, paired_intervals
from tern.evaluation.models.base import EvaluatedModel
from tern.evaluation.task import EvaluationTask


@dataclass(frozen=True)
class ContrastResult:
    """One way of scoring the items."""

    items: EvaluatedItems
    pair_scores: PairScores
    description: dict[str, Any] = field(default_factory=dict)  # how the scores were made, if not by the model alone

    @cached_property
    def scores(self) -> list[ItemScores]:
        """[items]"""
        return self.items.item_scores(self.pair_scores)

    @cached_property
    def is_right(self) -> np.ndarray:
        """[items]"""
        return np.array([scores.rank == 1 for scores in self.scores])

    @cached_property
    def accuracies(self) -> Accuracies:
        return Accuracies(self.items.kinds, self.items.clusters, self.is_right)

    @cached_property
    def samples(self) -> dict[str, np.ndarray]:
        """The bootstrap samples of each metric."""
        return self.accuracies.samples()

    def section(self) -> dict[str, Any]:
        """This result's section of metrics.json."""
        return self.description | {"metrics": self.accuracies.metrics(), "intervals": intervals(self.samples)}


@dataclass(frozen=True)
class ContrastEvaluation:
    """All the results that one metrics.json reports."""

    task: EvaluationTask
    result: ContrastResult
    baseline: ContrastResult | None = None  # of the pretrained model that the run was fine-tuned from
    reranked: ContrastResult | None = None
    model: EvaluatedModel | None = None  # None for an ensemble

    @property
    def items(self) -> EvaluatedItems:
        return self.result.items

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The contents of metrics.json."""
        summary = self.task.header() | {"kinds": dict(Counter(self.items.kinds))} | self.result.section()
        if self.baseline:
            gains = paired_intervals(self.result.samples, self.baseline.samples)
            summary["pretrained"] = self.baseline.section() | {"gains": gains}
        if self.reranked:
            gains = paired_intervals(self.reranked.samples, self.result.samples)
            summary["reranked"] = self.reranked.section() | {"gains": gains}
        return summary | {"published": None, "origin": self.task.origin}
