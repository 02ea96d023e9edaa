"""Recalls, ranks and nDCG from the queries' outcomes, with bootstrap intervals."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from tern.errors import TernError, check_at_least, check_choice
from tern.evaluation.outcomes import DIRECTIONS, Fold, Outcomes, rank_queries
from tern.evaluation.ranking import GAINS

RECALL_DEPTHS = (1, 5, 10)
_RESAMPLES, _RESAMPLES_AT_ONCE = 1000, 50


def evaluate(
    scores: ArrayLike,
    caption_images: ArrayLike,
    *,
    relevance: Mapping[str, ArrayLike] | None = None,
    folds: int = 1,
    gain: str = "exponential",
) -> dict[str, float]:
    """The metrics of any model's scores, under the keys of `metrics.json`.

    Args:
        scores: [captions, images], higher for a better match.
        caption_images: [captions], the column of each caption's own image.
        relevance: [captions, images] matrices by name; each adds `t2i/ndcg_<name>` and `i2t/ndcg_<name>`.
        folds: average over this many consecutive folds of images; 5 for COCO 1K.
        gain: nDCG's gain, "exponential" or "linear".

    >>> evaluate([[0.9, 0.1], [0.8, 0.2]], [0, 1])["t2i/r1"]
    50.0
    """
    matrices = {name: np.asarray(matrix) for name, matrix in (relevance or {}).items()}
    matrix = np.asarray(scores)
    matrix = matrix.astype(np.promote_types(matrix.dtype, np.float32), copy=False)
    return mean_metrics(checked_folds(matrix, np.asarray(caption_images), matrices, folds, gain))


def checked_folds(
    scores: np.ndarray, caption_images: np.ndarray, relevance: Mapping[str, np.ndarray], folds: int, gain: str
) -> list[Fold]:
    """Check the inputs, which are as for `evaluate`, and rank both directions within consecutive, equal folds."""
    check_choice("gain", gain, GAINS)
    if scores.ndim != 2 or not scores.size or caption_images.shape != scores.shape[:1]:
        raise TernError(
            "scores must be [captions, images] and caption_images [captions]; "
            f"got {scores.shape} and {caption_images.shape}."
        )
    if caption_images.dtype.kind not in "iu" or not np.array_equal(np.unique(caption_images), range(scores.shape[1])):
        raise TernError(f"caption_images must name each of the {scores.shape[1]} columns of scores, and no other.")
    check_folds(scores.shape[1], folds)
    if not np.isfinite([scores.min(), scores.max()]).all():
        caption, image = np.argwhere(~np.isfinite(scores))[0]
        raise TernError(f"The score of caption {caption} and image {image} is {scores[caption, image]}.")
    for name, matrix in relevance.items():
        if matrix.shape != scores.shape:
            raise TernError(f"The {name} relevance has shape {matrix.shape}, but the scores have {scores.shape}.")
        if not (matrix.min() >= 0 and np.isfinite(matrix.max())):
            caption, image = np.argwhere(~(np.isfinite(matrix) & (matrix >= 0)))[0]
            raise TernError(f"The {name} relevance of caption {caption} and image {image} is {matrix[caption, image]}.")
    size = scores.shape[1] // folds
    parts = [slice(start, start + size) for start in range(0, scores.shape[1], size)]
    rank = partial(rank_queries, scores, caption_images, relevance, gain)
    return [{direction: rank(direction, part) for direction in DIRECTIONS} for part in parts]


def check_folds(images: int, folds: int) -> None:
    check_at_least("folds", folds, 1)
    if images % folds:
        raise TernError(f"{images:,} images do not make {folds} equal folds.")


def mean_metrics(folds: Sequence[Fold]) -> dict[str, float]:
    """Each metric's mean over the folds."""
    per_fold = [_weighted_metrics(fold, np.ones((1, len(fold["i2t"].queries)), dtype=np.int64)) for fold in folds]
    return {key: float(np.mean([metrics[key] for metrics in per_fold])) for key in per_fold[0]}


def intervals(folds: Sequence[Fold]) -> dict[str, tuple[float, float]]:
    """95% percentile intervals of `mean_metrics`.

    Each fold's images are drawn with replacement and bring their captions along. The gallery stays as it is:
    a second copy of an image would tie with the first.
    """
    generator = np.random.default_rng(0)
    images = len(folds[0]["i2t"].queries)
    samples: dict[str, list[np.ndarray]] = {}
    for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE):
        draws = generator.multinomial(images, np.full(images, 1 / images), (len(folds), _RESAMPLES_AT_ONCE))
        per_fold = [_weighted_metrics(fold, counts) for fold, counts in zip(folds, draws, strict=True)]
        for key in per_fold[0]:
            samples.setdefault(key, []).append(np.mean([metrics[key] for metrics in per_fold], axis=0))
    bounds = {key: np.percentile(values, [2.5, 97.5]) for key, values in samples.items()}
    return {key: (float(low), float(high)) for key, (low, high) in bounds.items()}


def _weighted_metrics(fold: Fold, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Each metric of bootstrap samples, [samples]. `counts`, [samples, images], is how often an image was drawn."""
    metrics = {
        f"{direction}/{name}": values
        for direction in DIRECTIONS
        for name, values in _direction_metrics(fold[direction], counts[:, fold[direction].images]).items()
    }
    recalls = [metrics[f"{direction}/r{k}"] for direction in DIRECTIONS for k in RECALL_DEPTHS]
    return metrics | {"rsum": np.sum(recalls, axis=0)}


def _direction_metrics(outcomes: Outcomes, counts: np.ndarray) -> dict[str, np.ndarray]:
    weights = counts.astype(np.float64)

    def mean(values: np.ndarray) -> np.ndarray:
        counted = ~np.isnan(values)
        return weights @ np.where(counted, values, 0.0) / np.maximum(weights @ counted, 1)

    return {
        **{f"r{k}": mean(100.0 * (outcomes.ranks < k)) for k in RECALL_DEPTHS},
        "medr": np.floor(_weighted_median(outcomes.ranks, counts)) + 1,
        "meanr": mean(outcomes.ranks) + 1,
        **{f"ndcg_{name}": mean(curves[:, -1]) for name, curves in outcomes.ndcg.items()},
    }


def _weighted_median(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """[samples]: the median of `values`, [n], when each is repeated `counts`, [samples, n], times."""
    order = np.argsort(values)
    seen = counts[:, order].cumsum(axis=1)
    total = seen[:, -1:]
    lower, upper = ((seen >= middle).argmax(axis=1) for middle in ((total + 1) // 2, total // 2 + 1))
    return (values[order][lower] + values[order][upper]) / 2
