import platform
import subprocess
import sys

import pytest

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
