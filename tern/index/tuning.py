"""Chooses the cheapest search parameters, such as nprobe, at which an approximate index reaches a recall target."""

import bisect
from dataclasses import dataclass
from functools import cache
from typing import Any

import faiss
import numpy as np

from tern.index.shortlist import CODES_A_VECTOR, blocks

_REFINED_SHARES = (2, 4, 8, 16, 32, 64)  # candidates that are ranked again, per neighbour asked for
_MOST_GRAPH_DEPTH = 4096


@dataclass(frozen=True)
class Tuning:
    parameters: str  # as faiss.ParameterSpace reads them
    recall: float  # on queries that had no part in the choice


def exact_neighbours(vectors: np.ndarray, queries: np.ndarray, depth: int) -> np.ndarray:
    """[queries, depth]: the rows of each query's true nearest `vectors` by inner product, found in one pass."""
    best, start = faiss.ResultHeap(len(queries), depth, keep_max=True), 0
    for block in blocks(vectors):
        cosines, rows = faiss.knn(queries, block, min(depth, len(block)), faiss.METRIC_INNER_PRODUCT)
        best.add_result(cosines, rows + start)
        start += len(block)
    best.finalize()
    return best.I


def recalls(found: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """[queries]: the share of each row of `exact` that is in the same row of `found`."""
    return (found[:, :, None] == exact[:, None, :]).any(axis=1).mean(axis=1)


def tune(index: Any, vectors: np.ndarray, queries: np.ndarray, depth: int, target: float) -> Tuning:
    """Set `index` to reach recall `target` at `depth`. Half the queries choose its parameters; half measure them."""
    depth = min(depth, len(vectors))
    exact = exact_neighbours(vectors, queries, depth)
    choosing, measuring = slice(0, None, 2), slice(min(1, len(queries) - 1), None, 2)

    def run(parameters: str, part: slice) -> np.ndarray:
        faiss.ParameterSpace().set_index_parameters(index, parameters)
        return recalls(index.search(queries[part], depth)[1], exact[part])

    @cache
    def suffices(parameters: str) -> bool:
        """Whether recall passes by two standard errors, since the cheapest setting to pass has often been lucky."""
        shares = run(parameters, choosing)
        return bool(shares.mean() - 2 * shares.std() / np.sqrt(len(shares)) >= target)

    ladders = _ladders(index, depth)
    chosen, least_cost = ladders[-1][-1][1], np.inf  # the most thorough, should none suffice
    for ladder in ladders:
        cheaper = [rung for rung in ladder if rung[0] < least_cost]
        first = bisect.bisect_left(cheaper, True, key=lambda rung: suffices(rung[1]))
        if first < len(cheaper):
            least_cost, chosen = cheaper[first]
    return Tuning(chosen, float(run(chosen, measuring).mean()))


def _ladders(index: Any, depth: int) -> list[list[tuple[float, str]]]:
    """For each refinement factor, its (cost in codes scanned, FAISS parameters) pairs, cheapest first."""
    refines = isinstance(index, faiss.IndexRefine)
    base = faiss.downcast_index(index.base_index) if refines else index
    probes: list[tuple[float, list[str]]] = [(0, [])]
    if (lists := faiss.try_extract_index_ivf(base)) is not None:
        probes = [(n * index.ntotal / lists.nlist, [f"nprobe={n}"]) for n in _steps(lists.nlist)]
    elif isinstance(base, faiss.IndexHNSW):
        probes = [(n * CODES_A_VECTOR, [f"efSearch={n}"]) for n in _steps(_MOST_GRAPH_DEPTH)]
    refinements = [(share * depth * CODES_A_VECTOR, [f"k_factor_rf={share}"]) for share in _REFINED_SHARES]
    return [
        [(cost + more, ",".join(setting + also)) for cost, setting in probes]
        for more, also in (refinements if refines else [(0, [])])
    ]


def _steps(most: int) -> list[int]:
    return np.unique(np.geomspace(1, most, 48).round().astype(int)).tolist()
