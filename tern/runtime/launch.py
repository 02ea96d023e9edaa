"""Gives each command its device, and starts or joins its group of processes."""

import atexit
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from tern.errors import TernError
from tern.runtime import placement
from tern.runtime.devices import explaining_memory, log_devices, resolve_precision, tf32, usable_gpus
from tern.runtime.lifeline import failing_together
from tern.runtime.placement import Placement, launched, warn_of_idle_nodes
from tern.runtime.rendezvous import Rendezvous
from tern.runtime.settings import Hardware

log = logging.getLogger(__name__)

# The others wait while the first rank alone computes relevances or trains FAISS. A failure does not wait for this.
_COLLECTIVE_TIMEOUT = timedelta(hours=1)
_FOR_LESS_MEMORY = (
    "Share the GPU with nothing else, take one with more memory, or set CUDA_VISIBLE_DEVICES= for the CPU."
)


@contextmanager
def on_devices(devices: int | None) -> Iterator[torch.device]:
    """`process_group`, for the commands that take --devices. They name their precision once they have chosen it."""
    with process_group(Hardware(devices=devices or "auto"), None) as device:
        yield device


@contextmanager
def process_group(
    hardware: Hardware, precision: str | None = "32-true", for_less_memory: Callable[[int], str] | None = None
) -> Iterator[torch.device]:
    """Run the block on every rank, and yield this rank's device.

    Under torchrun or srun the processes exist already. Otherwise this program is started again for each further
    device. `for_less_memory` gives, from the number of ranks, the advice for a GPU that runs out of memory.
    """
    gpus, given = usable_gpus(hardware.accelerator), launched(hardware.num_nodes)
    place = given.with_devices(hardware, gpus)
    # Where Slurm shows each task only its own GPU, that is number 0 for all of them.
    device = torch.device("cuda", place.local_rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    log_devices(device, precision and resolve_precision(precision, device), place.ranks, place.nodes)
    if place.nodes == 1:
        warn_of_idle_nodes()
    if place.launcher == "srun" and gpus == 1 < place.local_ranks:
        _do_without_peer_access()
    advice = for_less_memory(place.ranks) if for_less_memory else _FOR_LESS_MEMORY
    with _together(given, place, device), explaining_memory(advice), tf32(False):
        yield device


def local_ranks() -> int:
    """How many ranks share this node."""
    return _Group.current.place.local_ranks if _Group.current else 1


def _do_without_peer_access() -> None:
    """NCCL fails when it opens the memory of a GPU that Slurm hides from this task."""
    if "NCCL_P2P_DISABLE" not in os.environ:
        os.environ["NCCL_P2P_DISABLE"] = "1"
        log.warning("Each task sees only its own GPU, so they talk through the host. --gres=gpu:N is faster.")


class _Group:
    """The ranks of this program. A script keeps them for all its calls, since each rank runs all of the script."""

    current: "_Group | None" = None

    def __init__(self, given: Placement, place: Placement) -> None:
        self.rendezvous, self.blocks = Rendezvous(place), 0
        self.place, self.threads = self.rendezvous.place, torch.get_num_threads()
        self.shares_cores = "OMP_NUM_THREADS" not in os.environ
        if self.shares_cores:
            cores = int(os.environ.get("SLURM_CPUS_ON_NODE", self.threads))
            torch.set_num_threads(min(self.threads, max(cores // place.local_ranks, 1)))
            # For new ranks, and so that Lightning keeps it.
            os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        self.started = [self._start(local_rank) for local_rank in range(given.local_ranks, place.local_ranks)]
        self.rendezvous.wait_for_all()

    def connect(self, device: torch.device, store: dist.Store) -> None:
        gpu = device if device.type == "cuda" else None
        if gpu and store.add(f"gpu/{torch.cuda.get_device_properties(gpu).uuid}", 1) > 1:
            raise TernError("Two ranks have the same GPU. Start no more tasks on a node than it has GPUs for this job.")
        if not dist.is_initialized():
            backend, rank, ranks = "nccl" if gpu else "gloo", self.place.rank, self.place.ranks
            dist.init_process_group(backend, None, _COLLECTIVE_TIMEOUT, ranks, rank, store, device_id=gpu)

    def disband(self) -> None:
        _destroy_process_group()
        self.rendezvous.close()
        for process in self.started:
            process.wait()
        if self.shares_cores:
            del os.environ["OMP_NUM_THREADS"]
            torch.set_num_threads(self.threads)

    def _start(self, local_rank: int) -> subprocess.Popen:
        own = replace(self.place, rank=self.place.rank + local_rank, local_rank=local_rank)
        environment = os.environ | own.variables() | self.rendezvous.variables()
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path)}
        arguments = ["-P", "-m", "tern", *placement.command] if placement.command else sys.orig_argv[1:]
        return subprocess.Popen([sys.executable, *arguments], env=environment)


@contextmanager
def _together(given: Placement, place: Placement, device: torch.device) -> Iterator[None]:
    group = _Group.current
    if group and group.place.ranks != place.ranks:
        raise TernError(f"This program already runs as {group.place.ranks} ranks. Give each call the same devices.")
    if place.ranks == 1:
        yield
        return
    if place.ranks > given.ranks and not (placement.command or hasattr(sys.modules["__main__"], "__file__")):
        raise TernError("Each device runs the script again, and a notebook is none. Give trainer.devices=1.")
    group = _Group.current = group or _Group(given, place)
    group.blocks += 1
    store = dist.PrefixStore(str(group.blocks), group.rendezvous.store)
    atexit.unregister(_destroy_process_group)  # after a failure, it would wait for ranks that are gone
    with failing_together(group.place, store):
        group.connect(device, store)
        yield
    atexit.register(_destroy_process_group)
    if group.started and placement.command:  # the next job of a sweep starts ranks of its own
        _Group.current = None
        group.disband()


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
