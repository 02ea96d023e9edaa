"""Recalls, ranks and nDCG from the queries' outcomes, with bootstrap intervals."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tern.data.relation import Relation
from tern.data.scores import Matrix, Scores
from tern.errors import TernError, check_at_least, check_choice
from tern.evaluation.outcomes import DIRECTIONS, RECALL_DEPTHS, Fold, FoldRanker, Outcomes, Rules
from tern.evaluation.ranking import GAINS
from tern.evaluation.relevance.source import Relevance

_RESAMPLES, _RESAMPLES_AT_ONCE = 1000, 50
_FULL = Rules()


def evaluate(
    scores: ArrayLike,
    caption_images: ArrayLike,
    *,
    relevance: Mapping[str, ArrayLike] | None = None,
    protocol: str = "full",
    folds: int = 1,
    gain: str = "exponential",
) -> dict[str, float]:
    """The metrics of any model's scores, under the keys of `metrics.json`.

    Each array may also be a tensor, on any device and in any precision.

    Args:
        scores: [captions, images], higher for a better match; -inf for a pair that is masked.
        caption_images: [captions], the column of each caption's own image. Or [captions, images], with True or a
            weight above 0 for every right pair.
        relevance: [captions, images] matrices by name; each adds `t2i/ndcg_<name>` and `i2t/ndcg_<name>`.
        protocol: "full", in which ties count against the model; or "paired", in which they count at their expected
            value, and which has no `map` or `mrr`.
        folds: average over this many consecutive folds of images; 5 for COCO 1K.
        gain: nDCG's gain, "exponential" or "linear".

    >>> evaluate([[0.9, 0.1], [0.8, 0.2]], [0, 1])["t2i/r1"]
    50.0
    """
    matrix, owners = _array("scores", scores), _array("caption_images", caption_images)
    check_choice("gain", gain, GAINS)
    check_choice("protocol", protocol, ("full", "paired"))
    if matrix.ndim != 2 or not matrix.size or owners.shape not in (matrix.shape[:1], matrix.shape):
        raise TernError(
            f"scores must be [captions, images] and caption_images [captions]; got {matrix.shape} and {owners.shape}."
        )
    check_folds(matrix.shape[1], folds)
    relevances = {name: _relevance(name, own, matrix.shape) for name, own in (relevance or {}).items()}
    rules = Rules(folds=folds, gain=gain, averages_ties=protocol == "paired", has_precision=protocol == "full")
    return mean_metrics(rank_folds(Matrix(matrix), _relation(owners, matrix.shape[1]), relevances, rules))


def rank_folds(
    scores: Scores,
    relation: Relation,
    relevances: Mapping[str, Relevance] = {},
    rules: Rules = _FULL,
    also: Callable[[np.ndarray, np.ndarray], None] | None = None,
) -> list[Fold]:
    """Rank within consecutive, equal folds of images, in one pass. `also` is shown each block, with its rows."""
    pairs, blocks = (None, scores.blocks()) if rules.texts_only else scores.right_pairs_and_blocks(relation)
    (rows_in_all, images), size = scores.shape, scores.shape[1] // rules.folds
    parts = [slice(start, start + size) for start in range(0, images, size)]
    rankers = [FoldRanker(part, relation, rows_in_all, pairs, list(relevances), rules) for part in parts]
    readers = {name: relevance.reader(scores.order) for name, relevance in relevances.items()}
    for rows, block in blocks:
        worth = {name: read(len(rows)) for name, read in readers.items()}
        for ranker in rankers:
            ranker.add(rows, block, worth)
        if also:
            also(rows, block)
    return [ranker.outcomes() for ranker in rankers]


def _relation(owners: np.ndarray, images: int) -> Relation:
    """From `evaluate`'s `caption_images`."""
    if owners.ndim == 1:
        if owners.dtype.kind not in "iu" or not np.array_equal(np.unique(owners), range(images)):
            raise TernError(f"caption_images must name each of the {images} columns of scores, and no other.")
        return Relation.of_owners(owners.astype(np.int64))
    if not (owners.min() >= 0 and owners.max() < np.inf and owners.any(axis=1).all()):
        raise TernError("As a matrix, caption_images holds weights of 0 or more, with one above 0 in every row.")
    rows, columns = np.nonzero(owners)
    return Relation((len(owners), images), rows, columns, owners[rows, columns].astype(np.float64))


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
    per_fold = [_weighted_metrics(fold, np.ones((1, _cluster_count(fold)), dtype=np.int64)) for fold in folds]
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

    Each fold's clusters of queries are drawn with replacement. The gallery stays as it is: a second copy of an image
    would tie with the first.
    """
    generator = np.random.default_rng(0)
    samples: dict[str, list[np.ndarray]] = {}
    for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE):
        sizes = map(_cluster_count, folds)
        draws = [generator.multinomial(size, np.full(size, 1 / size), _RESAMPLES_AT_ONCE) for size in sizes]
        per_fold = [_weighted_metrics(fold, counts) for fold, counts in zip(folds, draws, strict=True)]
        for key in per_fold[0]:
            samples.setdefault(key, []).append(np.mean([metrics[key] for metrics in per_fold], axis=0))
    return {key: np.concatenate(values) for key, values in samples.items()}


def _cluster_count(fold: Fold) -> int:
    return 1 + max(int(outcomes.clusters.max()) for outcomes in fold.values())


def _weighted_metrics(fold: Fold, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Each metric of bootstrap samples, [samples]. `counts`, [samples, clusters], is how often each was drawn."""
    has_both = len(fold) == len(DIRECTIONS)
    metrics = {
        f"{direction}/{name}": values
        for direction, outcomes in fold.items()
        for name, values in _direction_metrics(outcomes, counts[:, outcomes.clusters], has_ranks=has_both).items()
    }
    if has_both:
        metrics["rsum"] = np.sum([metrics[f"{way}/r{k}"] for way in DIRECTIONS for k in RECALL_DEPTHS], axis=0)
    return metrics


def _direction_metrics(outcomes: Outcomes, counts: np.ndarray, *, has_ranks: bool) -> dict[str, np.ndarray]:
    """`has_ranks` is False where a right answer may never be found, and so has no rank to average."""
    weights = counts.astype(np.float64)

    def mean(values: np.ndarray) -> np.ndarray:
        counted = ~np.isnan(values)
        return weights @ np.where(counted, values, 0.0) / np.maximum(weights @ counted, 1)

    metrics = {name: mean(values) for name, values in outcomes.figures().items()}
    if has_ranks:
        metrics |= {"medr": np.floor(_weighted_median(outcomes.ranks, counts)) + 1, "meanr": mean(outcomes.ranks) + 1}
    return metrics


def _weighted_median(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """[samples]: the median of `values`, [n], when each is repeated `counts`, [samples, n], times."""
    order = np.argsort(values)
    seen = counts[:, order].cumsum(axis=1)
    total = seen[:, -1:]
    lower, upper = ((seen >= middle).argmax(axis=1) for middle in ((total + 1) // 2, total // 2 + 1))
    return (values[order][lower] + values[order][upper]) / 2
