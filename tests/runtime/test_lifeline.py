"""One of three real ranks fails, while the others wait for it in a collective."""

import pytest

from tests.support import finish, start

PROGRAM = """
import os, signal, sys
import torch.distributed as dist
from tern import TernError
from tern.cli.terminal import reporting
from tern.runtime import lifeline
from tern.runtime.launch import on_devices

lifeline._GRACE_SECONDS = 2
failing, how = int(sys.argv[1]), sys.argv[2]
with reporting(), on_devices(3):
    if dist.get_rank() == failing:
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise TernError("A photo is torn.") if how == "input" else KeyError("a bug")
    if how == "killed" and dist.get_rank() == 0:
        signal.pause()  # as NCCL would, where gloo notices
    dist.barrier()
"""


@pytest.mark.parametrize(
    ("rank", "how", "said"),
    [(2, "input", ": A photo is torn."), (1, "bug", "KeyError: 'a bug'"), (1, "killed", "Rank 1 was killed")],
)
def test_all_ranks_stop_with_that_ranks_message(rank, how, said, tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    _, err = finish(start(script, rank, how, CUDA_VISIBLE_DEVICES=""), status=1)  # returns when all have ended
    assert err.count(said) == 1
    assert f"error: Rank {rank}" in err
    assert err.count("Traceback") == (how == "bug")
