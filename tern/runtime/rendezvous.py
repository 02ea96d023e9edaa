"""Where the ranks find each other, before there is a process group."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from tern.errors import TernError
from tern.runtime import signpost
from tern.runtime.placement import Placement

PATIENCE_SECONDS = 600  # on a cluster's shared disk, one node may take minutes longer than another to import torch
_SECONDS_TO_REPORT = 45


class Rendezvous:
    """A key-value store that all ranks share. The first rank hosts it, unless torchrun does."""

    is_open = False  # in this process
    job = int(os.environ.get("TERN_JOB", 0))  # of a sweep, whose jobs meet at one port, each under keys of its own

    def __init__(self, place: Placement, seconds: float = PATIENCE_SECONDS) -> None:
        Rendezvous.is_open = True
        try:
            store = _meet(place, seconds)
        except (dist.DistError, ConnectionError) as error:
            ports = " or ".join(map(str, place.signposts or [place.port]))
            raise TernError(
                f"The ranks cannot meet at port {ports} of {place.address}: {str(error).splitlines()[0]} "
                "Set MASTER_ADDR and MASTER_PORT to the first node's address and a free port."
            ) from error
        self.place, self.seconds = replace(place, port=store.port), seconds
        self.store = dist.PrefixStore(f"tern/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{self.job}", store)

    def variables(self) -> dict[str, str]:
        """The environment that brings a new process to this job."""
        return {"TERN_JOB": str(self.job)}

    def close(self) -> None:
        Rendezvous.is_open, Rendezvous.job = False, self.job + 1

    def wait_for_all(self) -> None:
        """Return when every rank has come. Raises the message of one that failed on its way."""
        ranks = str(self.place.ranks)
        try:
            if self.store.compare_set("ranks", "", ranks) != ranks.encode():
                self.store.set("failure", "The nodes have different numbers of GPUs. Start one task for each GPU.")
            arrived = self._arrive(stop_at="failure")
            if self.store.check(["failure"]):
                raise TernError(self.store.get("failure").decode(errors="replace"))
        except dist.DistError:
            raise TernError("The first rank stopped before all had started. See its message.") from None
        if arrived < self.place.ranks:
            raise TernError(
                f"Only {arrived} of {ranks} ranks started in {self.seconds} seconds. Run tern in all tasks."
            )

    def _arrive(self, stop_at: str) -> int:
        """Wait until all ranks have arrived, that key is set, or time is up. Returns how many have."""
        deadline, arrived = time.monotonic() + self.seconds, self.store.add("arrived", 1)
        while arrived < self.place.ranks and not self.store.check([stop_at]) and time.monotonic() < deadline:
            time.sleep(0.05)
            arrived = self.store.add("arrived", 0)
        return arrived


def _meet(place: Placement, seconds: float) -> dist.TCPStore:
    hosts = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if not place.signposts:
        return _store(place.address, place.port, hosts, seconds)
    if not hosts:
        port = signpost.look_up(place.address, place.signposts, place.step, seconds)
        return _store(place.address, port, False, seconds)
    store = _store(place.address, 0, True, PATIENCE_SECONDS)
    signpost.put_up(place.address, place.signposts, place.step, store.port)
    return store


@cache  # so it stays up between a sweep's jobs, since another node may begin the next one first
def _store(address: str, port: int, hosts: bool, seconds: float) -> dist.TCPStore:
    return dist.TCPStore(address, port, None, hosts, timedelta(seconds=seconds), False, multi_tenant=True)


def report_early_failure(place: Placement, message: str) -> None:
    """Tell the other ranks, which would wait for this one, that it has failed before meeting them."""
    if not Rendezvous.is_open:
        with suppress(TernError, dist.DistError):  # they have ended already
            rendezvous = Rendezvous(place, _SECONDS_TO_REPORT)
            rendezvous.store.set("failure", message.encode(errors="replace").decode())
            rendezvous._arrive(stop_at="never")
            time.sleep(1)  # for the last one to read it
