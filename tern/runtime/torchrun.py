"""Does for a command what `torchrun` would: runs it again as one process for each rank, and waits for those.

The processes are started, watched and stopped by torchrun's `start_processes`. Its agent, `elastic_launch`, is left
out: that kills the ranks 30 seconds after a scheduler's signal, when a checkpoint may still be minutes away.

Under `srun` every task does this, and the tasks share one `TCPStore`. So a rank that crashes or is killed leaves a
parent to stop the others, which NCCL would keep waiting until its timeout.
"""

import itertools
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from multiprocessing.pool import ThreadPool
from typing import NoReturn

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext, RunProcsResult, start_processes

from tern.errors import TernError
from tern.runtime import placement
from tern.runtime.placement import Placement, RanksFinished
from tern.runtime.signals import STOP_SIGNALS

log = logging.getLogger(__name__)

_STARTUP_SECONDS = 600  # on a cluster's shared disk, one node may take minutes longer than another to import torch
_ANSWER_SECONDS = 30
_POLL_SECONDS = 0.1
_TERMINAL_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]

_launch_numbers = itertools.count()  # each job of a sweep is one launch, with its own keys in the store


class RendezvousError(TernError):
    """The tasks of a job could not meet."""


def run_ranks(task: Placement, ranks: list[Placement]) -> NoReturn:
    """Run this program as `ranks`, and end as they do: with `RanksFinished`, or by exiting with a failure's status."""
    arguments = _python_arguments()
    task, store = _meet_other_tasks(task, len(ranks), _STARTUP_SECONDS)
    ranks = [replace(rank, port=task.port, run_id=task.run_id) for rank in ranks]
    with _started(arguments, ranks) as (processes, signals):
        status = _wait_for_job(task, ranks, processes, store)
    if status == 0:
        raise RanksFinished
    if not signals:
        sys.exit(status)
    if signals[0] in STOP_SIGNALS and callable(signal.getsignal(signals[0])):
        signal.raise_signal(signals[0])  # for a handler such as submitit's, which requeues the job
    sys.exit(128 + signals[0])


def tell_tasks_of_early_failure(task: Placement) -> None:
    """For a task that fails before it starts its ranks. The job's other tasks would wait for it."""
    with suppress(RendezvousError):
        _meet_other_tasks(task, 0, _ANSWER_SECONDS)


def _python_arguments() -> list[str]:
    if placement.command:
        return ["-P", "-m", "tern", *placement.command]
    if not hasattr(sys.modules["__main__"], "__file__"):
        raise TernError("Each device runs the script again, and a notebook is none. Give trainer.devices=1.")
    return sys.orig_argv[1:]


def _meet_other_tasks(task: Placement, ranks: int, seconds: float) -> tuple[Placement, dist.Store]:
    """Wait until each task has said how many `ranks` it starts. Returns the task, with this launch's port and id."""
    run_id = f"{task.run_id}/{next(_launch_numbers)}"
    try:
        server = _host_store(task.address, task.port) if task.rank == 0 else _connect(task.address, task.port, seconds)
    except (dist.DistError, OSError) as error:
        raise RendezvousError(
            f"The ranks cannot meet at port {task.port} of {task.address}: {str(error).splitlines()[0].rstrip('.')}. "
            "Set MASTER_ADDR and MASTER_PORT to the first node's address and a free port."
        ) from error
    server.set_timeout(timedelta(seconds=seconds))
    store = dist.PrefixStore(run_id, server)
    keys = [f"ranks/{rank}" for rank in range(task.world_size)]
    try:
        store.set(keys[task.rank], str(ranks))
        store.wait(keys)
        counts = {int(count) for count in store.multi_get(keys)}
    except dist.DistStoreError:
        raise RendezvousError(f"Not all tasks started in {seconds} seconds. Run tern in all of them.") from None
    except dist.DistError:
        raise RendezvousError("The first task stopped before all had started. See its message.") from None
    if 0 in counts:
        raise RendezvousError("Another task failed before all had started. See its message.")
    if len(counts) > 1:
        raise RendezvousError("The nodes have different numbers of GPUs. Start one task for each GPU.")
    return replace(task, port=server.port, run_id=run_id), store


@cache  # so that it stays up between a sweep's jobs, since another task may begin the next one first
def _host_store(address: str, port: int) -> dist.TCPStore:
    has_libuv = sys.platform != "win32"  # PyTorch is built without it there
    return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, use_libuv=has_libuv)


def _connect(address: str, port: int, seconds: float) -> dist.TCPStore:
    deadline = time.monotonic() + seconds
    while True:
        try:
            socket.create_connection((address, port), _ANSWER_SECONDS).close()
            break
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_POLL_SECONDS)
    # In a thread, since a TCPStore ignores its timeout if another program has the port and never answers. Its retries
    # must end well before this wait does: a thread that returns from C++ while Python exits aborts the process.
    client = partial(dist.TCPStore, address, port, timeout=timedelta(seconds=_ANSWER_SECONDS / 6))
    with ThreadPool(1) as pool:
        try:
            return pool.apply_async(client).get(_ANSWER_SECONDS)
        except multiprocessing.TimeoutError:
            raise ConnectionError("Another program is listening.") from None


@contextmanager
def _started(arguments: list[str], ranks: list[Placement]) -> Iterator[tuple[PContext, list[int]]]:
    """Yield the ranks' processes, and a growing list of the signals that were passed on to them."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS + _TERMINAL_SIGNALS}
    if threading.current_thread() is not threading.main_thread():  # which alone may set handlers
        handlers = {}
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").disabled = True  # a failing rank says why
    processes = start_processes(
        name="tern",
        entrypoint=sys.executable,
        args={index: tuple(arguments) for index in range(len(ranks))},
        envs={index: _environment(rank) for index, rank in enumerate(ranks)},
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
    )
    signals: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        signals.append(number)
        for pid in processes.pids().values():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    try:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_IGN if handler is signal.SIG_IGN else pass_on)  # as under nohup
        yield processes, signals
    finally:
        processes.close()  # SIGTERM to any that still run, and SIGKILL after 30 seconds
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _environment(rank: Placement) -> dict[str, str]:
    cores = int(os.environ.get("SLURM_CPUS_ON_NODE", torch.get_num_threads()))
    threads = min(torch.get_num_threads(), max(cores // rank.local_world_size, 1))
    return rank.torchrun_variables() | {
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # rank 0 does not host the store
        "TERN_END_WITH_PARENT": "1",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }


def _wait_for_job(task: Placement, ranks: list[Placement], processes: PContext, store: dist.Store) -> int:
    """The exit status of the first rank to fail, in any task; or else 0."""
    # The first task hosts the store, so it outlasts all.
    awaited_tasks = range(task.world_size) if task.rank == 0 else [task.rank]
    status = None
    try:
        while not store.check([f"finished/{rank}" for rank in awaited_tasks]):
            if store.check(["failure"]):
                return int(store.get("failure"))
            result = processes.wait(timeout=0) if status is None else None
            if result:
                status = _exit_status(result, ranks)
                store.set("failure" if status else f"finished/{task.rank}", str(status))
            time.sleep(_POLL_SECONDS)
    except dist.DistError:  # the first task has ended
        return 1 if status is None else status
    return 0


def _exit_status(result: RunProcsResult, ranks: list[Placement]) -> int:
    if not result.failures:
        return 0
    failure = min(result.failures.values(), key=lambda failure: failure.timestamp)
    if failure.exitcode > 0:
        return failure.exitcode
    cause = ", perhaps for want of memory" if failure.signal_name() == "SIGKILL" else ""
    log.error("Rank %d was killed by %s%s.", ranks[failure.local_rank].rank, failure.signal_name(), cause)
    return 1
