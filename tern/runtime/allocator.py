"""Keeps the C library's heap from growing far beyond the tensors that are in use.

glibc serves blocks of up to 32 MB from one heap, where the gaps that freed activations leave are seldom reused.
Fine-tuning on a CPU then takes about twice the memory that its activations need. Blocks that are mapped one by one
go back to the system when they are freed, at the price of page faults.
"""

import ctypes
import platform

_M_MMAP_THRESHOLD = -3  # from <malloc.h>
_LARGE_BYTES = 4 * 2**20


def map_large_blocks() -> None:
    """From now on, give each large block a mapping of its own. Other C libraries are left alone."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
