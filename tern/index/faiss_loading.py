"""Imports FAISS when it is first needed, in a way that lets it share a process with PyTorch on macOS."""

import os
import sys
from typing import Any


def load_faiss() -> Any:
    """The `faiss` module. Call this in whichever thread is about to use it, since OpenMP counts threads by caller.

    On macOS, the wheels of FAISS and PyTorch each bring an OpenMP runtime. The second to start aborts the process
    unless it is told not to, and may then crash if it starts threads.
    See https://github.com/faiss-wheels/faiss-wheels/issues/73.
    """
    has_two_runtimes = sys.platform == "darwin"
    if has_two_runtimes:
        os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
    import faiss

    if has_two_runtimes:
        faiss.omp_set_num_threads(1)
    return faiss
