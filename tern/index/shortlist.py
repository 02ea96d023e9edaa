"""The first stage of a search: one vector an item, in FAISS.

Files go through Python, since FAISS's own calls fail on some paths on Windows.
"""

import math
import re
import threading
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch

from tern.errors import TernError
from tern.io.arrays import release_pages
from tern.runtime.progress import progress, working

SHORTLIST = "shortlist.faiss"
CODES_A_VECTOR = 40  # scoring one vector exactly takes about as long as scanning so many codes
_DEPTH_EXPONENT = 0.6  # a filter that keeps a share s of the rows must see s ** this of those that a search does
_SAMPLED_ROWS, _CACHED_VALUES = 16_384, 1 << 18
_MOST_EXACT_VALUES = 1 << 23  # a CPU scans so many in about two milliseconds
_VALUES_AT_ONCE = 1 << 22
_SAMPLES_A_LIST, _LEAST_SAMPLES = 64, 16_384
_MOST_GPU_NEIGHBOURS = 2048  # FAISS's limit


def default_factory(count: int, width: int) -> str:
    """The FAISS factory string for `count` vectors: exact while that is quick, else IVF-PQ with 8-bit refinement."""
    if count * width <= _MOST_EXACT_VALUES:
        return "Flat"
    lists = 2 ** round(math.log2(count) / 2)
    return f"IVF{lists},PQ{width // math.gcd(width, 4)}x4fs,Refine(SQ8)"


def empty_index(factory: str, width: int) -> Any:
    try:
        return faiss.index_factory(width, factory, faiss.METRIC_INNER_PRODUCT)
    except RuntimeError as error:
        raise TernError(f"FAISS cannot make {factory!r} at width {width}: {_cause(error)}") from error


def filled_index(factory: str, vectors: np.ndarray) -> Any:
    """An index of `vectors`, [items, width], which may be memory-mapped and are read a block at a time."""
    index = empty_index(factory, vectors.shape[1])
    try:
        if not index.is_trained:
            with working(f"Training {factory} on a sample of {len(vectors):,} vectors"):
                _train(index, vectors)
        with progress("Filling the shortlist", len(vectors)) as advance:
            for block in blocks(vectors):
                index.add(block)
                advance(len(block))
    except RuntimeError as error:
        raise TernError(f"FAISS cannot fill {factory!r} with {len(vectors):,} vectors: {_cause(error)}") from error
    return index


def blocks(vectors: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, _VALUES_AT_ONCE // vectors.shape[1])
    for start in range(0, len(vectors), step):
        yield vectors[start : start + step].astype(np.float32)
        release_pages(vectors)


def _train(index: Any, vectors: np.ndarray) -> None:
    lists = faiss.try_extract_index_ivf(index)
    if lists is not None and faiss.get_num_gpus():
        # Fast-scan codes have no GPU form, but their clustering has.
        clustering = faiss.index_cpu_to_all_gpus(faiss.IndexFlatIP(lists.d))
        lists.clustering_index = clustering
    stride = max(1, len(vectors) // max(_LEAST_SAMPLES, _SAMPLES_A_LIST * (lists.nlist if lists else 0)))
    random = np.random.default_rng(0)
    index.train(np.concatenate([block[random.random(len(block)) * stride < 1] for block in blocks(vectors)]))
    if lists is not None:
        lists.clustering_index = None


def write_index(index: Any, file: Path) -> None:
    with file.open("wb") as stream:
        faiss.write_index(index, faiss.PyCallbackIOWriter(stream.write))


class Shortlist:
    """A saved FAISS index, whose vectors stay on disk until a search reads them."""

    def __init__(self, file: Path, vectors: np.ndarray) -> None:
        """`vectors`, fp16 [items, width], are those that it was filled with."""
        self._vectors = vectors
        self._bytes = np.memmap(file, np.uint8, "r")  # FAISS keeps pointers into it
        self._index = faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(self._bytes), self._bytes.size))
        self._refines = isinstance(self._index, faiss.IndexRefine)
        base = faiss.downcast_index(self._index.base_index) if self._refines else self._index
        self._lists = base if isinstance(base, faiss.IndexIVFFastScan | faiss.IndexIVFFlat) else None
        is_flat = isinstance(self._index, faiss.IndexFlat)
        self._on_gpu = faiss.index_cpu_to_all_gpus(self._index) if is_flat and faiss.get_num_gpus() else None
        self._gpu_lock = threading.Lock()  # a GPU index serves one thread at a time

    def __len__(self) -> int:
        return int(self._index.ntotal)

    def nearest(self, query: np.ndarray, count: int, mask: np.ndarray | None = None) -> np.ndarray:
        """The rows of `count` vectors near `query`, [width], among those that `mask` marks; all if there are fewer."""
        matching = len(self) if mask is None else int(np.count_nonzero(mask))
        count, found = min(count, matching), np.arange(0)
        if mask is None:
            found = self.search(query[None], count)[1][0]
        elif count and self._lists is not None:
            found = self._probe(query, count, mask, matching)
        elif count and 4 * matching >= len(self):  # not every structure can filter as it searches
            found = self.search(query[None], 2 * count * len(self) // matching)[1][0]
            found = found[mask[found]]
        found = found[found >= 0][:count]  # FAISS pads with -1 where a probe finds too few
        if len(found) == count:
            return found
        return self._exactly(query, count, np.arange(len(self)) if mask is None else np.flatnonzero(mask))

    def search(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """FAISS's cosines and rows, [queries, count] each."""
        count = min(int(count), len(self))
        if self._on_gpu is not None and count <= _MOST_GPU_NEIGHBOURS:
            with self._gpu_lock:
                return self._on_gpu.search(queries, count)
        return self._index.search(queries, count)

    def _probe(self, query: np.ndarray, count: int, mask: np.ndarray, matching: int) -> np.ndarray:
        """Probe as deep as the filter needs, or return nothing where an exact scan of what it keeps is quicker.

        The fewer it keeps, the further out their best lie. A sample shows which lists hold them, since a filter
        such as a category may leave none near the query.
        """
        lists, (sampled, their_lists) = self._lists, self._sample
        assert lists is not None
        share, a_list = matching / len(self), len(self) / lists.nlist
        if matching * CODES_A_VECTOR < a_list * lists.nprobe / math.sqrt(share):
            return np.arange(0)
        order = np.argsort(-(self._centroids @ query))
        seen = np.bincount(their_lists[mask[sampled]], minlength=lists.nlist)[order].cumsum()
        usual = np.bincount(their_lists, minlength=lists.nlist)[order[: lists.nprobe]].sum()
        depth = min(max(int(np.searchsorted(seen, usual * share**_DEPTH_EXPONENT)) + 1, lists.nprobe), lists.nlist)
        if matching * CODES_A_VECTOR < a_list * depth:
            return np.arange(0)
        bits = np.packbits(mask, bitorder="little")
        selector = faiss.IDSelectorBitmap(len(bits), faiss.swig_ptr(bits))
        parameters = probing = faiss.SearchParametersIVF(sel=selector, nprobe=depth)
        if self._refines:
            parameters = faiss.IndexRefineSearchParameters(k_factor=self._index.k_factor, base_index_params=probing)
        return self._index.search(query[None], int(count), params=parameters)[1][0]

    def _exactly(self, query: np.ndarray, count: int, rows: np.ndarray) -> np.ndarray:
        cosines, vector = np.empty(len(rows), np.float32), torch.from_numpy(query)
        step = max(_CACHED_VALUES // len(query), 1)
        for start in range(0, len(rows), step):
            block = torch.from_numpy(self._vectors.take(rows[start : start + step], axis=0))
            cosines[start : start + step] = (block.float() @ vector).numpy()
        return rows[np.argpartition(-cosines, count - 1)[:count]]

    @cached_property
    def _centroids(self) -> np.ndarray:
        assert self._lists is not None
        return self._lists.quantizer.reconstruct_n(0, self._lists.nlist)

    @cached_property
    def _sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Some rows, and the list that each lies in."""
        assert self._lists is not None
        lists, owners = self._lists.invlists, np.empty(len(self), np.int32)
        for number in range(lists.nlist):
            if size := lists.list_size(number):
                owners[faiss.rev_swig_ptr(lists.get_ids(number), size)] = number
        rows = np.sort(np.random.default_rng(0).permutation(len(self))[:_SAMPLED_ROWS])
        return rows, owners[rows]


def _cause(error: RuntimeError) -> str:
    """FAISS's message, without the C++ function and line before it."""
    return re.sub(r"^Error in .*?:\d+: ", "", " ".join(str(error).split()))
