"""What passes between real ranks."""

import pytest

from tests.support import finish, start

PROGRAM = """
import os, pickle
from unittest.mock import patch
import torch.distributed as dist
from tern.runtime.distributed import from_leader
from tern.runtime.launch import on_devices

with on_devices(2), patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gather:
    received = from_leader(lambda: bytes(100_000))
    gathered = sum(len(pickle.dumps(call.args)) for call in gather.call_args_list)
    os.write(1, f"{len(received)} {gathered < 1000}\\n".encode())
"""


@pytest.mark.slow
def test_the_leaders_result_is_not_gathered(tmp_path):
    """A gather takes the result's size times the number of ranks, which for an export's plan is gigabytes."""
    (script := tmp_path / "program.py").write_text(PROGRAM)
    out, _ = finish(start(script, CUDA_VISIBLE_DEVICES=""))
    assert out.splitlines() == ["100000 True"] * 2
