"""Keeps idle threads from holding on to a core that the threads with work need.

After each operation, OpenMP's threads spin for milliseconds in case another follows. If another program takes one of
the cores, a spinning thread keeps a working one waiting, and two threads are slower than one.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

# GNU's OpenMP, on Linux, counts turns of a loop: 300,000 by default. Intel's and LLVM's count milliseconds: 200.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "0"}
_WAIT_SETTINGS = {"OMP_WAIT_POLICY", "KMP_LIBRARY", *_SHORT_SPIN}


def let_idle_threads_sleep() -> None:
    """Shorten the spin, unless the user has chosen how threads wait. OpenMP reads this when torch is imported."""
    if _WAIT_SETTINGS.isdisjoint(os.environ):
        os.environ.update(_SHORT_SPIN)


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """For many brief operations, between which further threads would only spin."""
    import torch  # not before `let_idle_threads_sleep` has run

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
