"""Chooses the cheapest search parameters, such as nprobe, at which an approximate FAISS index reaches a recall."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tern.index.faiss_loading import load_faiss
from tern.index.shortlist import EXACT_SCORE_COST, REFINED_OVERSAMPLING
from tern.index.shortlist_building import float32_blocks

# FAISS's k_factor: the candidates refined for each neighbour that it returns.
_REFINEMENT_FACTORS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
_MAX_REFINED = 16_384
_MAX_EF_SEARCH = 4096
# Recall must exceed the target by so many standard errors, since the cheapest of many passing trials is a lucky one.
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class TunedParameters:
    parameters: str  # as faiss.ParameterSpace reads them
    recall: float  # measured on held-out queries


class _Trial(NamedTuple):
    cost: float  # in compressed codes scanned
    parameters: str


def exact_neighbours(vectors: np.ndarray, queries: np.ndarray, depth: int) -> np.ndarray:
    """[queries, depth]: the rows of each query's true nearest `vectors` by inner product, found in one pass."""
    faiss = load_faiss()
    heap = faiss.ResultHeap(len(queries), depth, keep_max=True)
    start = 0
    for block in float32_blocks(vectors):
        similarities, rows = faiss.knn(queries, block, min(depth, len(block)), faiss.METRIC_INNER_PRODUCT)
        heap.add_result(similarities, rows + start)
        start += len(block)
    heap.finalize()
    return heap.I


def recalls(found: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """[queries]: the fraction of each row of `exact` that is in the same row of `found`."""
    return (found[:, :, None] == exact[:, None, :]).any(axis=1).mean(axis=1)


def tune(index: Any, vectors: np.ndarray, queries: np.ndarray, depth: int, target: float) -> TunedParameters:
    """Set `index` to reach a recall@`depth` of `target`. Half the queries are held out to measure the result."""
    depth = min(depth, len(vectors))
    exact = exact_neighbours(vectors, queries, depth)
    choosing = slice(0, None, 2)
    measuring = slice(1, None, 2) if len(queries) > 1 else choosing
    # `Shortlist` scores these exactly, so it keeps every true neighbour among them.
    fetched = REFINED_OVERSAMPLING * depth if isinstance(index, load_faiss().IndexRefine) else depth

    def recalls_with(parameters: str, half: slice) -> np.ndarray:
        load_faiss().ParameterSpace().set_index_parameters(index, parameters)
        _, found = index.search(queries[half], fetched)
        return recalls(found, exact[half])

    @cache
    def reaches_target(trial: _Trial) -> bool:
        per_query = recalls_with(trial.parameters, choosing)
        standard_error = per_query.std() / np.sqrt(len(per_query))
        return bool(per_query.mean() - _STANDARD_ERRORS * standard_error >= target)

    best = _cheapest_trial(_sweeps(index, fetched), reaches_target)
    return TunedParameters(best.parameters, float(recalls_with(best.parameters, measuring).mean()))


def _cheapest_trial(sweeps: list[list[_Trial]], reaches_target: Callable[[_Trial], bool]) -> _Trial:
    """The most thorough trial if none reaches the target.

    Trials run within a budget that doubles, since the costliest ones scan the whole index for each query.
    """
    most_thorough = sweeps[-1][-1]
    budget = max(sweeps[0][0].cost, 1)
    while True:
        reaching = []
        for sweep in sweeps:
            affordable = [trial for trial in sweep if trial.cost <= budget]
            if affordable and reaches_target(affordable[-1]):
                reaching.append(affordable[bisect.bisect_left(affordable, True, key=reaches_target)])
        if reaching or budget >= most_thorough.cost:
            return min(reaching, default=most_thorough)
        budget *= 2


def _sweeps(index: Any, fetched: int) -> list[list[_Trial]]:
    """One list of trials for each refinement factor. Within a list, cost and recall both rise."""
    faiss = load_faiss()
    if not isinstance(index, faiss.IndexRefine):
        return [_probe_trials(index)]
    probes = _probe_trials(faiss.downcast_index(index.base_index))
    sweeps = []
    for factor in _REFINEMENT_FACTORS:
        if factor * fetched > _MAX_REFINED:
            break
        cost = factor * fetched * EXACT_SCORE_COST
        sweep = [_Trial(probe.cost + cost, f"{probe.parameters},k_factor_rf={factor}".lstrip(",")) for probe in probes]
        sweeps.append(sweep)
    return sweeps


def _probe_trials(index: Any) -> list[_Trial]:
    """The values of an inverted file's `nprobe`, or of an HNSW's `efSearch`. Other structures have nothing to tune."""
    faiss = load_faiss()
    inverted_file = faiss.try_extract_index_ivf(index)
    if inverted_file is not None:
        lists = inverted_file.nlist
        return [_Trial(nprobe * index.ntotal / lists, f"nprobe={nprobe}") for nprobe in _geometric_steps(lists)]
    if isinstance(index, faiss.IndexHNSW):
        return [_Trial(ef * EXACT_SCORE_COST, f"efSearch={ef}") for ef in _geometric_steps(_MAX_EF_SEARCH)]
    return [_Trial(0, "")]


def _geometric_steps(largest: int) -> list[int]:
    return np.unique(np.geomspace(1, largest, 48).round().astype(int)).tolist()
