"""Spares a short command the garbage collector's passes over PyTorch's modules, which take most of a second."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """What the block makes is never collected. So nothing is done in a program that has PyTorch's objects already."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
