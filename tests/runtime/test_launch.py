"""Real ranks, started by tern: they fail together, and signals reach them."""

import os
import signal
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import psutil
import pytest

from tern import TernError
from tern.runtime import torchrun
from tern.runtime.placement import Placement
from tests.support import finish, free_port, start

# One rank fails in the given way, while the others wait for it. With no such rank, all wait for a signal.
PROGRAM = """
import os, signal, sys, time
import torch.distributed as dist
from tern import TernError
from tern.cli.terminal import reporting
from tern.errors import Interrupted
from tern.runtime.launch import on_devices

devices, failing, how = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
if "RANK" not in os.environ:
    signal.signal(signal.SIGUSR2, lambda *_: print("requeued"))  # as submitit does
with reporting(), on_devices(devices):
    if how == "signalled":
        received = []
        signal.signal(signal.SIGUSR2, lambda number, _: received.append(number))
        os.write(1, b"ready\\n")
        while not received:
            time.sleep(0.05)
        if dist.get_rank() == 0:
            time.sleep(float(os.environ["SECONDS_TO_SAVE"]))
            print("saved", flush=True)
        raise Interrupted(received[0])
    dist.barrier()
    if dist.get_rank() == failing:
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise TernError("A photo is torn.") if how == "input" else KeyError("a bug")
    if how == "killed":
        signal.pause()  # as NCCL would, where gloo notices
    dist.barrier()
"""


@pytest.fixture
def program(tmp_path):
    script = tmp_path / "program.py"
    script.write_text(PROGRAM)
    return lambda *arguments, **variables: start(script, *arguments, **{"CUDA_VISIBLE_DEVICES": ""} | variables)


def slurm_step():
    """What `srun -N2 -n2` tells both tasks."""
    step = {"JOB_ID": "1", "STEP_ID": "0", "STEP_NUM_TASKS": "2", "STEP_NUM_NODES": "2", "STEP_NODELIST": "node[1-2]"}
    step |= {"LOCALID": "0", "GTIDS": "0"}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "CUDA_VISIBLE_DEVICES": ""}
    return {f"SLURM_{name}": value for name, value in step.items()} | meeting


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "how", "message"),
    [(2, "input", ": A photo is torn."), (1, "bug", "KeyError: 'a bug'"), (1, "killed", "Rank 1 was killed")],
)
def test_all_ranks_stop_with_that_ranks_message(rank, how, message, program):
    _, err = finish(program(3, rank, how), status=1)  # returns when all have ended
    assert err.count(message) == 1
    assert (f"error: Rank {rank}" in err) == (how != "bug")
    assert err.count("Traceback") == (how == "bug")


@pytest.mark.slow
@pytest.mark.parametrize("killed", [0, 1])
def test_a_killed_rank_stops_the_other_tasks_of_srun(killed, program):
    step = slurm_step()
    tasks = [program(1, killed, "killed", **step, SLURM_PROCID=task) for task in "01"]
    messages = [finish(task, *tasks, status=1)[1] for task in tasks]
    assert f"Rank {killed} was killed by SIGKILL" in messages[killed]


def waiting_for_a_signal(program, seconds_to_save=0):
    """The command's process, once its two ranks are ready; and theirs."""
    process = program(2, -1, "signalled", SECONDS_TO_SAVE=str(seconds_to_save))
    assert [process.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
    return process, psutil.Process(process.pid).children()


@pytest.mark.slow
def test_a_schedulers_signal_waits_for_a_slow_checkpoint_and_then_reaches_the_programs_handler(program):
    process, _ = waiting_for_a_signal(program, seconds_to_save=35)  # torchrun itself would allow 30
    process.send_signal(signal.SIGUSR2)
    out, _ = finish(process, status=128 + signal.SIGUSR2)
    assert out.split() == ["saved", "requeued"]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_rank_outlives_the_command(number, status, program):
    process, ranks = waiting_for_a_signal(program)
    assert len(ranks) == 2
    os.kill(process.pid, number)
    out, _ = finish(process, *ranks, status=status)  # returns when all have closed their output
    assert "saved" not in out


def meet(port, rank, ranks=1, seconds=30):
    return torchrun._meet_other_tasks(Placement(rank=rank, world_size=2, port=port, run_id="7.0"), ranks, seconds)


def test_the_next_job_of_a_sweep_finds_none_of_the_last_ones_keys():
    task = Placement(port=free_port())
    first_task, first_store = torchrun._meet_other_tasks(task, 2, 30)
    first_store.set("failure", "1")
    second_task, second_store = torchrun._meet_other_tasks(task, 2, 30)
    assert not second_store.check(["failure"])
    assert first_task.run_id != second_task.run_id  # under which the ranks keep theirs


def test_nodes_with_different_numbers_of_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torchrun, "_launch_numbers", repeat(0))
    port = free_port()
    with ThreadPoolExecutor() as pool:
        for task in [pool.submit(meet, port, rank=1, ranks=4), pool.submit(meet, port, rank=0, ranks=8)]:
            with pytest.raises(TernError, match="different numbers of GPUs"):
                task.result()


@pytest.mark.parametrize("rank", [0, 1])
def test_each_task_gives_up_when_the_port_is_taken(rank, monkeypatch):
    monkeypatch.setattr(torchrun, "_ANSWER_SECONDS", 0.2)
    earlier_threads = set(threading.enumerate())
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        with pytest.raises(TernError, match=f"port {port} of .* Set MASTER_ADDR"):
            meet(port, rank)
    for thread in set(threading.enumerate()) - earlier_threads:
        thread.join(10)  # the client that was given up logs its failure, which belongs in this test's output


@pytest.mark.slow
def test_a_task_exits_cleanly_when_the_program_at_its_port_hangs_up(program):
    class HangsUp(socketserver.BaseRequestHandler):
        def handle(self):
            time.sleep(10)  # as slurmd does, with a caller that it does not understand

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), HangsUp) as server, ThreadPoolExecutor() as pool:
        pool.submit(server.serve_forever)
        try:
            step = slurm_step() | {"MASTER_PORT": str(server.server_address[1])}
            _, err = finish(program(1, -1, "input", **step, SLURM_PROCID="1"), status=1)
        finally:
            server.shutdown()
    assert "Set MASTER_ADDR and MASTER_PORT" in err


@pytest.mark.parametrize(("rank", "message"), [(0, "Not all tasks started"), (1, "cannot meet at port")])
def test_a_task_gives_up_when_the_other_never_comes(rank, message):
    with pytest.raises(TernError, match=message):
        meet(free_port(), rank, seconds=0.2)
