"""Image-to-image evaluation: nDCG, and Spearman's correlation with people's ratings."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tern.data.collection import Collection
from tern.errors import TernError
from tern.evaluation.judgements import JudgedPairs
from tern.evaluation.metrics import intervals, paired_intervals
from tern.evaluation.outcomes import TOP_RESULTS, Top
from tern.evaluation.protocols import Setup
from tern.evaluation.ranking import ndcg, top_items
from tern.runtime.batching import batches_of

_RESAMPLES = 1000


def image_relevance(relevance: np.ndarray, collection: Collection) -> np.ndarray:
    """Turn [captions, images] relevances into [query images, images], by the mean over each query's captions."""
    ends = np.cumsum([len(image.captions) for image in collection.images])
    return np.stack([rows.sum(0) / max(len(rows), 1) for rows in np.split(relevance, ends[:-1])])


def query_ndcgs(scores: np.ndarray, relevance: np.ndarray, depth: int, gain: str) -> np.ndarray:
    """[query images]: nDCG at `depth`, without the query itself. Both matrices are [query images, images]."""
    blocks = zip(*(batches_of(_without_self(matrix), 256) for matrix in (scores, relevance)), strict=True)
    return np.concatenate([ndcg(own, worth, depth, gain)[:, -1] for own, worth in blocks])


def _without_self(matrix: np.ndarray) -> np.ndarray:
    """[images, images] -> [images, images - 1]: the matrix without its diagonal."""
    return matrix[~np.eye(len(matrix), dtype=bool)].reshape(len(matrix), -1)


@dataclass(frozen=True)
class Measure:
    """A metric that can be bootstrapped: `over` computes it for any sample of its `units`, the queries or pairs."""

    units: int
    over: Callable[[np.ndarray], float]

    @staticmethod
    def mean_of(values: np.ndarray) -> "Measure":
        """The mean of per-query `values`, leaving out NaN, which marks a query with nothing relevant."""
        counted = values[~np.isnan(values)]
        return Measure(len(counted), lambda sample: float(counted[sample].sum() / max(len(sample), 1)))

    @property
    def value(self) -> float:
        return self.over(np.arange(self.units))

    def samples(self) -> np.ndarray:
        """The draws depend on the units alone, so two models' samples are paired."""
        draws = np.random.default_rng(0).integers(max(self.units, 1), size=(_RESAMPLES, self.units))
        return np.array([self.over(draw) for draw in draws])


@dataclass(frozen=True)
class Ranking:
    """Other scores for the same queries, such as reranked ones, to report beside the model's own."""

    scores: np.ndarray  # [queries, images]
    facts: dict[str, Any]  # how it was made
    pair_scores: np.ndarray | None = None  # for listed pairs, where only each query's best were ranked again


@dataclass(frozen=True, kw_only=True)
class ImageTask:
    """The ground truth and the nDCG settings of an image-to-image evaluation."""

    relevances: dict[str, np.ndarray]  # [images, images] each
    judgements: JudgedPairs | None
    ratings: JudgedPairs | None
    depth: int
    gain: str

    def __post_init__(self) -> None:
        if not (self.relevances or self.judgements or self.ratings):
            raise TernError("No relevance is available, and there are no judgements or ratings to measure against.")
        if self.ratings and len(np.unique(self.ratings.values)) < 2:
            raise TernError("All ratings are equal, so nothing can correlate with them.")

    def measures(self, scores: np.ndarray, pair_scores: np.ndarray | None = None) -> dict[str, Measure]:
        """Each metric of `scores`, [query images, images]. Judged and rated pairs use `pair_scores` if given."""
        listed = scores if pair_scores is None else pair_scores
        measures = {
            f"i2i/ndcg_{name}": Measure.mean_of(query_ndcgs(scores, relevance, self.depth, self.gain))
            for name, relevance in self.relevances.items()
        }
        if judged := self.judgements:
            values = listed[judged.queries, judged.images]
            lists = [judged.queries == query for query in np.unique(judged.queries)]
            each = [ndcg(values[None, own], judged.values[None, own], self.depth, self.gain)[0, -1] for own in lists]
            measures["i2i/ndcg_judged"] = Measure.mean_of(np.array(each))
        if rated := self.ratings:
            ours, theirs = listed[rated.queries, rated.images], rated.values
            measures["i2i/spearman"] = Measure(len(ours), lambda sample: _spearman(ours[sample], theirs[sample]))
        return measures


@dataclass(frozen=True)
class ImageEvaluation:
    setup: Setup
    task: ImageTask
    scores: np.ndarray  # [query images, images]
    pretrained: Ranking | None = None  # the model that the run started as
    others: dict[str, Ranking] = field(default_factory=dict)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The contents of `metrics.json`."""
        figures, samples = self._figures(Ranking(self.scores, {}))
        summary = self.setup.header() | figures
        listed = {"judged_pairs": self.task.judgements, "rated_pairs": self.task.ratings}
        summary["counts"] |= {name: len(pairs.values) for name, pairs in listed.items() if pairs}
        if self.pretrained:
            figures, at_the_start = self._figures(self.pretrained)
            summary["pretrained"] = figures | {"gains": paired_intervals(samples, at_the_start)}
        others = {name: self._figures(ranking)[0] for name, ranking in self.others.items()}
        return summary | others | {"published": None, "origin": self.setup.origin}

    @property
    def ndcgs(self) -> dict[str, np.ndarray]:
        """[query images] for each relevance."""
        task = self.task
        return {name: query_ndcgs(self.scores, own, task.depth, task.gain) for name, own in task.relevances.items()}

    @staticmethod
    def top(scores: np.ndarray) -> Top:
        """Each query's first results, without itself."""
        others = _without_self(scores)
        items = top_items(others, np.zeros(others.shape, bool), min(TOP_RESULTS, others.shape[1]))
        return Top(items + (items >= np.arange(len(items))[:, None]), np.take_along_axis(others, items, axis=1))

    def _figures(self, ranking: Ranking) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Its section of `metrics.json`, and its bootstrap samples."""
        measures = self.task.measures(ranking.scores, ranking.pair_scores)
        samples = {key: measure.samples() for key, measure in measures.items()}
        metrics = {key: measure.value for key, measure in measures.items()}
        return ranking.facts | {"metrics": metrics, "intervals": intervals(samples)}, samples


def _spearman(one: np.ndarray, other: np.ndarray) -> float:
    """Spearman's rank correlation; 0 if either side is constant."""
    from scipy.stats import spearmanr  # takes a second to import

    return float(spearmanr(one, other).statistic) if one.min() < one.max() and other.min() < other.max() else 0.0
