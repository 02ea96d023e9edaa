"""Recalls, ranks and nDCG from the queries' outcomes, with bootstrap intervals."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tern.data.scores import Matrix, Scores
from tern.errors import TernError, check_at_least, check_choice
from tern.evaluation.outcomes import DIRECTIONS, Fold, FoldRanker, Outcomes
from tern.evaluation.ranking import GAINS
from tern.evaluation.relevance.source import Relevance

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

    Each array may also be a tensor, on any device and in any precision.

    Args:
        scores: [captions, images], higher for a better match; -inf for a pair that is masked.
        caption_images: [captions], the column of each caption's own image.
        relevance: [captions, images] matrices by name; each adds `t2i/ndcg_<name>` and `i2t/ndcg_<name>`.
        folds: average over this many consecutive folds of images; 5 for COCO 1K.
        gain: nDCG's gain, "exponential" or "linear".

    >>> evaluate([[0.9, 0.1], [0.8, 0.2]], [0, 1])["t2i/r1"]
    50.0
    """
    matrix, owners = _array("scores", scores), _array("caption_images", caption_images)
    check_choice("gain", gain, GAINS)
    if matrix.ndim != 2 or not matrix.size or owners.shape != matrix.shape[:1]:
        raise TernError(
            f"scores must be [captions, images] and caption_images [captions]; got {matrix.shape} and {owners.shape}."
        )
    if owners.dtype.kind not in "iu" or not np.array_equal(np.unique(owners), range(matrix.shape[1])):
        raise TernError(f"caption_images must name each of the {matrix.shape[1]} columns of scores, and no other.")
    check_folds(matrix.shape[1], folds)
    relevances = {name: _relevance(name, own, matrix.shape) for name, own in (relevance or {}).items()}
    return mean_metrics(rank_folds(Matrix(matrix), owners.astype(np.int64), relevances, folds, gain))


def rank_folds(
    scores: Scores,
    caption_images: np.ndarray,
    relevances: Mapping[str, Relevance],
    folds: int = 1,
    gain: str = "exponential",
    also: Callable[[np.ndarray, np.ndarray], None] | None = None,
) -> list[Fold]:
    """Rank both directions within consecutive, equal folds, in one pass. `also` is shown each block, with its rows."""
    size, (own_scores, blocks) = scores.shape[1] // folds, scores.blocks(caption_images)
    parts = [slice(start, start + size) for start in range(0, scores.shape[1], size)]
    rankers = [FoldRanker(part, caption_images, own_scores, relevances, gain) for part in parts]
    readers = {name: relevance.reader(scores.order) for name, relevance in relevances.items()}
    for rows, block in blocks:
        worth = {name: read(len(rows)) for name, read in readers.items()}
        for ranker in rankers:
            ranker.add(rows, block, worth)
        if also:
            also(rows, block)
    return [ranker.outcomes() for ranker in rankers]


def _array(name: str, given: Any) -> np.ndarray:
    if (torch := sys.modules.get("torch")) and isinstance(given, torch.Tensor):
        given = given.detach().cpu()
        given = given.float() if given.is_floating_point() and given.element_size() < 4 else given  # NumPy lacks bf16
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TernError(f"{name} must be an array or a tensor of numbers: {error}") from error
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TernError(f"{name} must be an array or a tensor of numbers; got {array.dtype}.")
    return array


def _relevance(name: str, given: ArrayLike, shape: tuple[int, ...]) -> Relevance:
    matrix = _array(f"The {name} relevance", given)
    if matrix.shape != shape:
        raise TernError(f"The {name} relevance has shape {matrix.shape}, but the scores have {shape}.")
    if not (matrix.min() >= 0 and np.isfinite(matrix.max())):
        caption, image = np.argwhere(~(np.isfinite(matrix) & (matrix >= 0)))[0]
        raise TernError(f"The {name} relevance of caption {caption} and image {image} is {matrix[caption, image]}.")
    return Relevance.of("given", matrix)


def check_folds(images: int, folds: int) -> None:
    check_at_least("folds", folds, 1)
    if images % folds:
        raise TernError(f"{images:,} images do not make {folds} equal folds.")


def mean_metrics(folds: Sequence[Fold]) -> dict[str, float]:
    """Each metric's mean over the folds."""
    per_fold = [_weighted_metrics(fold, np.ones((1, len(fold["i2t"].queries)), dtype=np.int64)) for fold in folds]
    return {key: float(np.mean([metrics[key] for metrics in per_fold])) for key in per_fold[0]}


def intervals(samples: Mapping[str, np.ndarray]) -> dict[str, tuple[float, float]]:
    """The 95% percentile interval of each metric's bootstrap samples."""
    bounds = {key: np.percentile(values, [2.5, 97.5]) for key, values in samples.items()}
    return {key: (float(low), float(high)) for key, (low, high) in bounds.items()}


def paired_intervals(own: Mapping[str, np.ndarray], other: Mapping[str, np.ndarray]) -> dict[str, tuple[float, float]]:
    """Of `own` less `other`, two models' bootstrap samples on the same data."""
    return intervals({key: own[key] - other[key] for key in own if key in other})


def bootstrap(folds: Sequence[Fold]) -> dict[str, np.ndarray]:
    """[samples] of each of `mean_metrics`. The draws depend on the data alone, so two models' samples are paired.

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
    return {key: np.concatenate(values) for key, values in samples.items()}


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
