"""Sets how memory for large tensors comes from the system, on Linux.

glibc serves blocks of up to 32 MB from one heap, where the gaps that freed activations leave are seldom reused.
Fine-tuning on a CPU then takes about twice the memory that its activations need. Blocks that are mapped one by one
go back to the system when they are freed, at the price of page faults. Huge pages make those few.
"""

import ctypes
import os
import platform
from pathlib import Path

_M_MMAP_THRESHOLD = -3  # from <malloc.h>
_LARGE_BYTES = 4 * 2**20
_HUGE_PAGE_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")


def use_huge_pages() -> None:
    """Have torch ask for transparent huge pages, unless the user has chosen. It reads this before its first tensor."""
    if _HUGE_PAGE_SETTINGS.is_dir():  # torch would warn of a kernel that has none
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def map_large_blocks() -> None:
    """From now on, give each large block a mapping of its own. Other C libraries are left alone."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
