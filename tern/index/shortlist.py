"""Nearest-neighbour search in one segment's saved FAISS index, with or without a filter on its rows."""

import math
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tern.index.faiss_loading import load_faiss
from tern.index.small_flat_index import SmallFlatIndex, is_small

SHORTLIST_FILE = "shortlist.faiss"
EXACT_SCORE_COST = 40  # scoring one vector exactly takes about as long as scanning this many compressed codes
# Even refined scores are rounded, and swap close neighbours. So this many times the rows are taken and scored exactly.
REFINED_OVERSAMPLING = 2

# If a plain search scans n rows, one whose filter passes a fraction f must scan n * f ** _DEPTH_EXPONENT passing rows.
_DEPTH_EXPONENT = 0.6
_MIN_FRACTION_TO_POSTFILTER = 0.25  # if fewer rows pass and FAISS cannot filter, they are scanned exactly
_SAMPLED_ROWS = 16_384
_VALUES_IN_CPU_CACHE = 1 << 18
_MIN_GPU_BATCH = 128  # for fewer queries, copying the vectors to a GPU does not pay
_MAX_GPU_NEIGHBOURS = 2048  # FAISS's limit

_NO_ROWS = np.arange(0)


class Shortlist:
    """A memory-mapped FAISS index, whose vectors stay on disk until a search reads them. Its ids are row numbers."""

    def __init__(self, file: Path, vectors: np.ndarray) -> None:
        """`vectors`, fp16 [rows, width], are the vectors that the FAISS index in `file` was built from."""
        self._vectors = vectors
        self._bytes = np.memmap(file, np.uint8, "r")  # FAISS keeps pointers into it
        self._index: Any = SmallFlatIndex(vectors)
        self._refines = False
        self._inverted_file: Any = None
        self._gpu_lock = threading.Lock()  # a GPU index serves one thread at a time
        if not (is_small(*vectors.shape) and self._index.is_saved_in(self._bytes)):
            self._open_with_faiss()

    def _open_with_faiss(self) -> None:
        faiss = load_faiss()
        self._index = faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(self._bytes), self._bytes.size))
        self._refines = isinstance(self._index, faiss.IndexRefine)
        base = faiss.downcast_index(self._index.base_index) if self._refines else self._index
        # These two kinds can apply a filter while they search.
        self._inverted_file = base if isinstance(base, faiss.IndexIVFFastScan | faiss.IndexIVFFlat) else None

    def __len__(self) -> int:
        return int(self._index.ntotal)

    def nearest(self, query: np.ndarray, count: int, mask: np.ndarray | None = None) -> np.ndarray:
        """The rows of `count` vectors near `query`, [width], among those that `mask` marks; all if there are fewer."""
        passing = len(self) if mask is None else int(np.count_nonzero(mask))
        count = min(count, passing)
        if count == 0:
            return _NO_ROWS
        fetched = REFINED_OVERSAMPLING * count if self._refines else count
        if mask is None:
            rows = self._rows_near(query, fetched)
        elif self._inverted_file is not None:
            rows = self._probe_with_filter(query, fetched, mask, passing)
        elif passing >= _MIN_FRACTION_TO_POSTFILTER * len(self):
            rows = self._rows_near(query, 2 * count * len(self) // passing)
            rows = rows[mask[rows]]
        else:
            rows = _NO_ROWS
        rows = rows[rows >= 0][:fetched]  # FAISS pads with -1 where it finds too few
        if len(rows) == count:
            return rows
        if len(rows) < count:
            rows = np.arange(len(self)) if mask is None else np.flatnonzero(mask)
        return self._scan_exactly(query, count, rows)

    def search(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """FAISS's inner products and rows, [queries, count] each.

        With `faiss-gpu`, a large batch on a large exact index runs on the GPUs. A single query never does.
        """
        count = min(int(count), len(self))
        if isinstance(self._index, SmallFlatIndex):
            return self._index.search(queries, count)
        faiss = load_faiss()
        suits_gpu = len(queries) >= _MIN_GPU_BATCH and count <= _MAX_GPU_NEIGHBOURS
        if suits_gpu and isinstance(self._index, faiss.IndexFlat) and faiss.get_num_gpus():
            with self._gpu_lock:
                return self._gpu_index.search(queries, count)
        return self._index.search(queries, count)

    def _rows_near(self, query: np.ndarray, count: int) -> np.ndarray:
        _, rows = self.search(query[None], count)
        return rows[0]

    def _probe_with_filter(self, query: np.ndarray, count: int, mask: np.ndarray, passing: int) -> np.ndarray:
        """Probe as many inverted lists as the filter needs. Returns no rows where an exact scan would be quicker."""
        faiss = load_faiss()
        rows_per_list = len(self) / self._inverted_file.nlist
        fraction = passing / len(self)
        exact_cost = passing * EXACT_SCORE_COST
        if exact_cost < rows_per_list * self._inverted_file.nprobe / math.sqrt(fraction):
            return _NO_ROWS
        nprobe = self._nprobe_for_filter(query, mask, fraction)
        if exact_cost < rows_per_list * nprobe:
            return _NO_ROWS

        # FAISS only points to these objects, so each needs a variable that keeps it alive.
        bitmap = np.packbits(mask, bitorder="little")
        selector = faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))
        probing = faiss.SearchParametersIVF(sel=selector, nprobe=nprobe)
        parameters = probing
        if self._refines:
            parameters = faiss.IndexRefineSearchParameters(k_factor=self._index.k_factor, base_index_params=probing)
        _, rows = self._index.search(query[None], int(count), params=parameters)
        return rows[0]

    def _nprobe_for_filter(self, query: np.ndarray, mask: np.ndarray, fraction: float) -> int:
        """Estimate how many lists to probe. The stricter the filter, the further from the query its best rows lie.

        A sample shows which lists hold passing rows, since a filter such as a category may leave none near the query.
        """
        list_count = self._inverted_file.nlist
        tuned_nprobe = self._inverted_file.nprobe
        sampled_rows, sampled_lists = self._sample
        nearest_lists = np.argsort(-(self._centroids @ query))
        sampled_per_list = np.bincount(sampled_lists, minlength=list_count)[nearest_lists]
        passing_per_list = np.bincount(sampled_lists[mask[sampled_rows]], minlength=list_count)[nearest_lists]
        rows_to_see = sampled_per_list[:tuned_nprobe].sum() * fraction**_DEPTH_EXPONENT
        nprobe = int(np.searchsorted(passing_per_list.cumsum(), rows_to_see)) + 1
        return min(max(nprobe, tuned_nprobe), list_count)

    def _scan_exactly(self, query: np.ndarray, count: int, rows: np.ndarray) -> np.ndarray:
        similarities = np.empty(len(rows), np.float32)
        query_tensor = torch.from_numpy(query)  # torch widens fp16 much faster than NumPy
        step = max(_VALUES_IN_CPU_CACHE // len(query), 1)
        for start in range(0, len(rows), step):
            block = torch.from_numpy(self._vectors.take(rows[start : start + step], axis=0))
            similarities[start : start + step] = (block.float() @ query_tensor).numpy()
        return rows[np.argpartition(-similarities, count - 1)[:count]]

    @cached_property
    def _gpu_index(self) -> Any:
        return load_faiss().index_cpu_to_all_gpus(self._index)

    @cached_property
    def _centroids(self) -> np.ndarray:
        """[lists, width]"""
        return self._inverted_file.quantizer.reconstruct_n(0, self._inverted_file.nlist)

    @cached_property
    def _sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Some random rows, and the inverted list that each lies in."""
        faiss = load_faiss()
        lists = self._inverted_file.invlists
        list_of_row = np.empty(len(self), np.int32)
        for number in range(lists.nlist):
            size = lists.list_size(number)
            if size:
                list_of_row[faiss.rev_swig_ptr(lists.get_ids(number), size)] = number
        rows = np.sort(np.random.default_rng(0).choice(len(self), min(len(self), _SAMPLED_ROWS), replace=False))
        return rows, list_of_row[rows]
