"""Trains, fills and saves the FAISS index of a segment's single vectors."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tern.errors import TernError
from tern.index.faiss_loading import load_faiss
from tern.index.small_flat_index import SmallFlatIndex, is_small
from tern.io.arrays import release_pages
from tern.runtime.progress import progress, working

_VALUES_PER_BLOCK = 1 << 22
_TRAINING_VECTORS_PER_LIST = 64
_MIN_TRAINING_VECTORS = 16_384


def default_factory(count: int, width: int) -> str:
    """The FAISS factory string for `count` vectors: exact while that is quick, else IVF-PQ with 8-bit refinement.

    The PQ codes describe each vector's residual from its list's centroid (the `r`). Among millions of vectors, codes of
    whole vectors cannot tell the best ten from the next few thousand.
    """
    if is_small(count, width):
        return "Flat"
    lists = 2 ** round(math.log2(count) / 2)
    subquantizers = width // math.gcd(width, 4)
    return f"IVF{lists},PQ{subquantizers}x4fsr,Refine(SQ8)"


def empty_index(factory: str, width: int) -> Any:
    faiss = load_faiss()
    try:
        return faiss.index_factory(width, factory, faiss.METRIC_INNER_PRODUCT)
    except RuntimeError as error:
        raise TernError(f"FAISS cannot make {factory!r} at width {width}: {_cause(error)}") from error


def filled_index(factory: str, vectors: np.ndarray) -> Any:
    """A FAISS index of `vectors`, [items, width], which may be memory-mapped and are read a block at a time."""
    if factory == "Flat" and is_small(*vectors.shape):
        return SmallFlatIndex(vectors)
    index = empty_index(factory, vectors.shape[1])
    try:
        if not index.is_trained:
            with working(f"Training {factory} on a sample of {len(vectors):,} vectors"):
                _train(index, vectors)
        _reserve_refinement_codes(index, len(vectors))
        with progress("Filling the shortlist", len(vectors)) as advance:
            for block in float32_blocks(vectors):
                index.add(block)
                advance(len(block))
    except RuntimeError as error:
        raise TernError(f"FAISS cannot fill {factory!r} with {len(vectors):,} vectors: {_cause(error)}") from error
    return index


def write_index(index: Any, file: Path) -> None:
    """The file goes through Python, since FAISS's own calls fail on some paths on Windows."""
    if isinstance(index, SmallFlatIndex):
        index.write(file)
        return
    faiss = load_faiss()
    with file.open("wb") as stream:
        faiss.write_index(index, faiss.PyCallbackIOWriter(stream.write))


def float32_blocks(vectors: np.ndarray) -> Iterator[np.ndarray]:
    """One pass over memory-mapped vectors, in constant memory."""
    step = max(1, _VALUES_PER_BLOCK // vectors.shape[1])
    for start in range(0, len(vectors), step):
        yield vectors[start : start + step].astype(np.float32)
        release_pages(vectors)


def _reserve_refinement_codes(index: Any, count: int) -> None:
    """They are most of an index. FAISS would grow their array by copying it, which takes twice the memory."""
    faiss = load_faiss()
    if isinstance(index, faiss.IndexRefine):
        refinement = faiss.downcast_index(index.refine_index)
        if isinstance(refinement, faiss.IndexFlatCodes):
            refinement.codes.resize(count * refinement.code_size)
            refinement.codes.resize(0)  # a C++ vector keeps its capacity


def _train(index: Any, vectors: np.ndarray) -> None:
    """Train on a random sample. With `faiss-gpu`, the k-means of an inverted file (IVF) runs on the GPUs."""
    faiss = load_faiss()
    inverted_file = faiss.try_extract_index_ivf(index)
    sample_size = _MIN_TRAINING_VECTORS
    if inverted_file is not None:
        sample_size = max(sample_size, _TRAINING_VECTORS_PER_LIST * inverted_file.nlist)
    one_in = max(1, len(vectors) // sample_size)
    random = np.random.default_rng(0)
    sample = np.concatenate([block[random.random(len(block)) * one_in < 1] for block in float32_blocks(vectors)])

    if inverted_file is None or not faiss.get_num_gpus():
        index.train(sample)
        return
    # Fast-scan codes have no GPU implementation, but their k-means can run on a GPU.
    # FAISS holds only a raw pointer to this index, so the variable keeps it alive.
    gpu_index = faiss.index_cpu_to_all_gpus(faiss.IndexFlatIP(inverted_file.d))
    inverted_file.clustering_index = gpu_index
    index.train(sample)
    inverted_file.clustering_index = None


def _cause(error: RuntimeError) -> str:
    """FAISS's message, without the C++ function and line before it."""
    return re.sub(r"^Error in .*?:\d+: ", "", " ".join(str(error).split()))
