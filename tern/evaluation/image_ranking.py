"""Image-to-image evaluation: nDCG, and Spearman's correlation with people's ratings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from tern.data.collection import Collection
from tern.errors import TernError
from tern.evaluation.judgements import JudgedPairs
from tern.evaluation.protocols import Ranking, Scored
from tern.evaluation.ranking import ndcg
from tern.runtime.batching import batches_of

_RESAMPLES = 1000


def image_relevance(relevance: np.ndarray, collection: Collection) -> np.ndarray:
    """Turn [captions, images] relevances into [query images, images], by the mean over each query's captions."""
    ends = np.cumsum([len(image.captions) for image in collection.images])
    return np.stack([rows.mean(0) for rows in np.split(relevance, ends[:-1])])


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

    def interval(self) -> list[float]:
        samples = np.random.default_rng(0).integers(max(self.units, 1), size=(_RESAMPLES, self.units))
        return np.percentile([self.over(sample) for sample in samples], [2.5, 97.5]).tolist()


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


@dataclass(frozen=True, kw_only=True)
class ImageEvaluation(Scored):
    task: ImageTask

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The contents of `metrics.json`."""
        summary = self.header(self.task.depth)
        listed = {"judged_pairs": self.task.judgements, "rated_pairs": self.task.ratings}
        summary["counts"] |= {name: len(pairs.values) for name, pairs in listed.items() if pairs}
        others = {name: ranking.facts | self._figures(ranking) for name, ranking in self.others.items()}
        return summary | self._figures(Ranking(self.scores, {})) | others

    def _figures(self, ranking: Ranking) -> dict[str, Any]:
        measures = self.task.measures(ranking.scores, ranking.pair_scores)
        return {
            "metrics": {key: measure.value for key, measure in measures.items()},
            "intervals": {key: measure.interval() for key, measure in measures.items()},
        }


def _spearman(one: np.ndarray, other: np.ndarray) -> float:
    """Spearman's rank correlation; 0 if either side is constant."""
    return float(spearmanr(one, other).statistic) if np.ptp(one) and np.ptp(other) else 0.0
