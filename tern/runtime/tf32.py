"""Switches TF32, which rounds the inputs of a GPU's fp32 products and convolutions to 10 bits.

PyTorch has two interfaces for this, and reading the older one raises once they disagree. Only the newer one,
`fp32_precision`, is used here. The caller's settings are put back, whichever interface they were made with.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import backends

# Each switch follows those before it, unless it has been set itself. `cudnn` stands for all of CUDA.
_SWITCHES: tuple[Any, ...] = (
    backends,
    backends.cudnn,
    backends.cuda.matmul,
    backends.cudnn.conv,  # type: ignore[attr-defined]
    backends.cudnn.rnn,
)

_lock = threading.Lock()
_open_blocks = 0  # of `without_tf32`, in all threads
_callers_settings = ExitStack()


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute in true fp32. The switches belong to the process, so the last thread to leave puts them back."""
    global _open_blocks
    with _lock:
        if not _open_blocks:
            _callers_settings.enter_context(_fp32_precision("ieee"))
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _callers_settings.close()


@contextmanager
def with_tf32() -> Iterator[None]:
    """Allow TF32 for a part of a training step."""
    with _fp32_precision("tf32"):
        yield


@contextmanager
def _fp32_precision(precision: str) -> Iterator[None]:
    """Set only the switches that do not follow an earlier one, so that those which did still do so afterwards."""
    with ExitStack() as stack:
        for switch in _SWITCHES:
            if switch.fp32_precision != precision:
                stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = precision
        yield
