import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import finish, start

# Freeing a mapped block of 16 MB teaches glibc to serve the next one from its heap.
PROGRAM = """
import ctypes, sys
from tern.runtime.allocator import map_large_blocks

libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
libc.free(ctypes.c_void_p(libc.malloc(2**24)))
if sys.argv[1] == "True":
    map_large_blocks()
print("heap" if libc.malloc(2**23) < libc.sbrk(0) else "mapped")
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is set up")
@pytest.mark.parametrize(("is_called", "place"), [(False, "heap"), (True, "mapped")])
def test_a_large_block_stays_out_of_the_heap(is_called, place):
    output = subprocess.run([sys.executable, "-c", PROGRAM, str(is_called)], capture_output=True, text=True, check=True)
    assert output.stdout.strip() == place


# The kernel lists "hg" among the flags of a mapping for which huge pages were asked.
HUGE_PAGES_PROGRAM = """
import tern, torch

def advised():
    return sum("hg" in line.split() for line in open("/proc/self/smaps") if line.startswith("VmFlags"))

before = advised()
tensor = torch.empty(2**26)
print(advised() > before)
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").is_dir(), reason="this kernel has no huge pages")
@pytest.mark.parametrize(("users_settings", "is_advised"), [({}, True), ({"THP_MEM_ALLOC_ENABLE": "0"}, False)])
def test_a_large_tensor_gets_huge_pages_unless_the_user_says_otherwise(users_settings, is_advised, monkeypatch):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    printed, _ = finish(start("-c", HUGE_PAGES_PROGRAM, **users_settings))
    assert printed.strip() == str(is_advised)
