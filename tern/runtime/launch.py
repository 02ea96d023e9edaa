"""Gives a command its device and, with several devices, its torch.distributed process group.

A rank is always a process with torchrun's variables. A command that needs several and was not started by torchrun
hands over to `tern.runtime.torchrun`, which runs it again in that way.
"""

import atexit
import ctypes
import itertools
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import cache, partial

import torch
import torch.distributed as dist

from tern.errors import Interrupted, TernError
from tern.runtime.devices import explaining_memory, log_devices, resolve_precision, usable_gpus
from tern.runtime.placement import Placement, read_placement, warn_of_idle_nodes
from tern.runtime.settings import Hardware
from tern.runtime.tf32 import without_tf32

log = logging.getLogger(__name__)

_HEAD_START_SECONDS = 2  # for rank 0 to print an error that all ranks have
_FIRST_TO_FAIL = "first to fail"  # a key in the ranks' store
# The others wait while the first rank alone computes relevances or trains FAISS.
_COLLECTIVE_TIMEOUT = timedelta(hours=1)
_NO_TIMEOUT = timedelta(days=20)  # about the most milliseconds that fit 31 bits
_PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>
_MEMORY_ADVICE = "Share the GPU with nothing else, take one with more memory, or set CUDA_VISIBLE_DEVICES= for the CPU."

_block_numbers = itertools.count()  # a script may call `process_group` many times
_counter_numbers = itertools.count()


@contextmanager
def on_devices(devices: int | None) -> Iterator[torch.device]:
    """`process_group` on this many devices, by default all GPUs, for work that chooses its precision later."""
    with process_group(Hardware(devices=devices or "auto"), None) as device:
        yield device


@contextmanager
def process_group(
    hardware: Hardware, precision: str | None = "32-true", memory_advice: Callable[[int], str] | None = None
) -> Iterator[torch.device]:
    """Run the block on every rank, and yield this rank's device.

    A process that has to start the ranks does not run the block: see `hand_over_to_ranks`.
    `precision` is only logged. `memory_advice` gives, from the number of ranks, what to tell a user whose GPU is full.
    """
    hand_over_to_ranks(hardware)
    gpus = usable_gpus(hardware.accelerator)
    placement = read_placement()
    # Where Slurm shows each task only its own GPU, that is number 0 for all of them.
    device = torch.device("cuda", placement.local_rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    log_devices(device, precision and resolve_precision(precision, device), placement.world_size, placement.nodes)
    if placement.nodes == 1:
        warn_of_idle_nodes()
    advice = memory_advice(placement.world_size) if memory_advice else _MEMORY_ADVICE
    group = _joined(placement, device) if placement.world_size > 1 else nullcontext()
    with group, explaining_memory(advice), without_tf32():
        yield device


def hand_over_to_ranks(hardware: Hardware) -> None:
    """Return if this process is a rank, or works alone. Otherwise start the ranks, wait, and raise SystemExit."""
    gpus = usable_gpus(hardware.accelerator)
    placement = read_placement(hardware.num_nodes)
    ranks = placement.ranks_to_start(hardware, gpus)
    if placement.launcher == "torchrun" or ranks[0].world_size == 1:
        return
    from tern.runtime.torchrun import run_ranks

    if gpus == 1 and placement.local_world_size > 1:
        _disable_peer_access()
    run_ranks(placement, ranks)


def local_ranks() -> int:
    """How many ranks of the process group run on this node."""
    return read_placement().local_world_size if dist.is_initialized() else 1


def shared_counter() -> Callable[[int], int]:
    """A function that adds to a count of all the ranks, and returns the sum so far. It waits for no other rank.

    Every rank must make its counters in the same order.
    """
    if dist.is_initialized():
        return partial(_store().add, f"counter {next(_counter_numbers)}")
    total = 0

    def add(amount: int) -> int:
        nonlocal total
        total += amount
        return total

    return add


def is_first_to_fail() -> bool:
    """Whether this failing rank should say why. The others mostly have the same error, or have lost this rank."""
    rank = read_placement().rank
    head_start = _HEAD_START_SECONDS if rank > 0 else 0
    if not dist.is_initialized() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":  # there is no store
        time.sleep(head_start)
        return True
    deadline = time.monotonic() + head_start
    try:
        # It looks often, since the store ends with the first node, soon after rank 0 has reported.
        while time.monotonic() < deadline and not _store().check([_FIRST_TO_FAIL]):
            time.sleep(0.05)
        return _store().compare_set(_FIRST_TO_FAIL, "", str(rank)) == str(rank).encode()
    except dist.DistError:  # the first node has ended
        return True


def _disable_peer_access() -> None:
    """NCCL fails when it opens the memory of a GPU that Slurm hides from this task."""
    if "NCCL_P2P_DISABLE" not in os.environ:
        os.environ["NCCL_P2P_DISABLE"] = "1"
        log.warning("Each task sees only its own GPU, so they talk through the host. --gres=gpu:N is faster.")


@contextmanager
def _joined(placement: Placement, device: torch.device) -> Iterator[None]:
    """Join the process group, which then lasts as long as the program. No rank leaves the block before rank 0."""
    if not dist.is_initialized():
        _init_process_group(placement, device)
    leader_has_left = f"rank 0 has left block {next(_block_numbers)}"

    def wait_for_leader() -> None:
        """Rank 0 may have files left to write, and torchrun stops it as soon as another rank exits with a signal."""
        if placement.rank > 0:
            _store().wait([leader_has_left], _NO_TIMEOUT)

    atexit.unregister(_destroy_process_group)  # after a failure, it would wait for ranks that are gone
    try:
        yield
    except Interrupted:  # all ranks raise it at once
        wait_for_leader()
        raise
    finally:
        if placement.rank == 0:
            _store().set(leader_has_left, "")
    wait_for_leader()
    atexit.register(_destroy_process_group)


def _init_process_group(placement: Placement, device: torch.device) -> None:
    if os.environ.get("TERN_END_WITH_PARENT") and sys.platform == "linux":
        # Or `kill -9` of the command would leave its ranks running.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    gpu = device if device.type == "cuda" else None
    if gpu and _store().add(f"gpu/{torch.cuda.get_device_properties(gpu).uuid}", 1) > 1:
        raise TernError("Two ranks have the same GPU. Start no more tasks on a node than it has GPUs for this job.")
    # PyTorch has NCCL only on Linux. gloo also takes tensors on a GPU, and passes them through the host.
    backend, bound_gpu = ("nccl", gpu) if gpu and dist.is_nccl_available() else ("gloo", None)
    dist.init_process_group(
        backend, None, _COLLECTIVE_TIMEOUT, placement.world_size, placement.rank, _store(), device_id=bound_gpu
    )


@cache
def _store() -> dist.Store:
    """The key-value store that torchrun's variables point to."""
    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"tern/{read_placement().run_id}", store)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
