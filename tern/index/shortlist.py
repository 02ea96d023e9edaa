"""The first stage of a search: one vector an item, in FAISS.

Files go through Python, since FAISS's own calls fail on some paths on Windows.
"""

import math
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from tern.errors import TernError
from tern.io.arrays import release_pages
from tern.runtime.progress import progress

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

    def __init__(self, file: Path) -> None:
        self._bytes = np.memmap(file, np.uint8, "r")  # FAISS keeps pointers into it
        self._index = faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(self._bytes), self._bytes.size))
        is_flat = isinstance(self._index, faiss.IndexFlat)
        self._on_gpu = faiss.index_cpu_to_all_gpus(self._index) if is_flat and faiss.get_num_gpus() else None
        self._gpu_lock = threading.Lock()  # a GPU index serves one thread at a time

    def __len__(self) -> int:
        return int(self._index.ntotal)

    def nearest(self, queries: np.ndarray, count: int) -> list[np.ndarray]:
        """For each of `queries`, [queries, width], the rows of up to `count` near vectors."""
        count = min(count, len(self))
        if self._on_gpu is not None and count <= _MOST_GPU_NEIGHBOURS:
            with self._gpu_lock:
                _, found = self._on_gpu.search(queries, count)
        else:
            _, found = self._index.search(queries, count)
        return [rows[rows >= 0] for rows in found]  # FAISS pads with -1 where a probe finds too few


def _cause(error: RuntimeError) -> str:
    """FAISS's message, without the C++ function and line before it."""
    return re.sub(r"^Error in .*?:\d+: ", "", " ".join(str(error).split()))
