import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tern import TernError
from tern.runtime import signpost
from tern.runtime.placement import LOOPBACK, Placement
from tern.runtime.rendezvous import Rendezvous
from tests.support import free_port


def test_the_next_job_of_a_sweep_finds_none_of_the_last_ones_keys():
    place = Placement(port=free_port())
    first = Rendezvous(place)
    first.store.set("gpu", "taken")
    first.close()
    second = Rendezvous(place)
    assert not second.store.check(["gpu"])
    second.close()


@pytest.fixture
def taken(monkeypatch):
    """A port at which another program listens and never speaks, as slurmd does."""
    monkeypatch.setattr(signpost, "_SECONDS_FOR_AN_ANSWER", 0.05)
    monkeypatch.setattr(Rendezvous, "is_open", False)
    with socket.create_server((LOOPBACK, 0)) as server:
        yield server.getsockname()[1]


def test_tasks_pass_over_the_ports_of_another_program_and_another_job(taken):
    signpost.put_up(LOOPBACK, (other_job := free_port(),), "7.1", taken)
    place = Placement(ranks=2, step="7.0", signposts=(taken, other_job, free_port()))
    with ThreadPoolExecutor() as pool:
        early = pool.submit(Rendezvous, replace(place, rank=1), 30)
        Rendezvous(place).store.set("word", "met")
        assert early.result().store.get("word") == b"met"


@pytest.mark.parametrize("rank", [0, 1])
def test_each_task_gives_up_when_all_ports_are_taken(rank, taken, monkeypatch):
    monkeypatch.setattr(signpost, "_SECONDS_AMONG_STRANGERS", 0.1)
    with pytest.raises(TernError, match=f"port {taken} of .* Another program is listening. Set MASTER_ADDR"):
        Rendezvous(Placement(rank=rank, ranks=2, step="7.0", signposts=(taken,)))


def test_a_task_gives_up_when_the_first_never_comes(monkeypatch):
    monkeypatch.setattr(Rendezvous, "is_open", False)
    with socket.socket() as closed, pytest.raises(TernError, match=r"did not answer in 0\.1 seconds"):
        closed.bind((LOOPBACK, 0))
        Rendezvous(Placement(rank=1, ranks=2, step="7.0", signposts=(closed.getsockname()[1],)), 0.1)
