"""Which of a job's processes this is, from the variables that its launcher has set. Nothing heavy is imported."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from tern.errors import TernError, counted

if TYPE_CHECKING:
    from tern.runtime.settings import Hardware

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_SLURM_PORTS = range(15_000, 30_000)  # below those that Linux hands out by itself
_PORT_OFFSETS = (0, 3_751, 7_502, 11_253)  # far apart, since a service often takes several in a row

# The arguments of `tern` that run the current command alone. Without them, further ranks repeat the whole script.
command: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class Placement:
    launcher: str | None = None  # torchrun or srun
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1  # on this node
    nodes: int = 1
    address: str = LOOPBACK  # where the ranks meet
    port: int = 0  # 0 for any free one
    step: str = ""  # under srun, its job and number
    signposts: tuple[int, ...] = ()  # under srun, the ports at one of which the first rank tells the others `port`

    def variables(self) -> dict[str, str]:
        """The environment that tells a new process this placement, in torchrun's terms."""
        values = {"RANK": self.rank, "WORLD_SIZE": self.ranks, "MASTER_ADDR": self.address, "MASTER_PORT": self.port}
        values |= {"LOCAL_RANK": self.local_rank, "LOCAL_WORLD_SIZE": self.local_ranks, "GROUP_WORLD_SIZE": self.nodes}
        return {name: str(value) for name, value in values.items()}

    def with_devices(self, hardware: "Hardware", gpus: int) -> Self:
        """This process's place once all ranks run. A node's only process starts one more for each further device."""
        if hardware.num_nodes not in (1, self.nodes):
            raise TernError(
                f"trainer.num_nodes is {hardware.num_nodes}, but this command runs on {self.nodes}. "
                "Leave that out, and start it on all nodes with srun or torchrun."
            )
        if self.launcher == "torchrun" or self.ranks > self.nodes:
            if hardware.devices not in ("auto", self.local_ranks):
                raise TernError(
                    f"{hardware.devices} devices were asked for, but {self.launcher} has started {self.local_ranks} "
                    "processes on this node, which take one each. Leave out the number of devices."
                )
            return self
        count = max(gpus, 1) if hardware.devices == "auto" else hardware.devices
        if 0 < gpus < count:
            raise TernError(f"{count} devices were asked for, but this process sees {counted(gpus, 'GPU')}.")
        return replace(self, rank=self.rank * count, ranks=self.ranks * count, local_ranks=count)


def launched(nodes: int = 1) -> Placement:
    """Where a launcher has put this process. With none, several `nodes` are started by hand, each with a NODE_RANK."""
    given = os.environ
    if {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"} <= given.keys():  # before Slurm, which may have started torchrun
        ranks, local_ranks = int(given["WORLD_SIZE"]), int(given["LOCAL_WORLD_SIZE"])
        return Placement(
            launcher="torchrun",
            rank=int(given["RANK"]),
            ranks=ranks,
            local_rank=int(given["LOCAL_RANK"]),
            local_ranks=local_ranks,
            nodes=int(given.get("GROUP_WORLD_SIZE", ranks // local_ranks)),
            address=given["MASTER_ADDR"],
            port=int(given["MASTER_PORT"]),
        )
    if int(given.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _is_typed_in_a_slurm_shell():
        return _slurm_task()
    if nodes > 1 and {"NODE_RANK", "MASTER_ADDR", "MASTER_PORT"} <= given.keys():
        address, port = given["MASTER_ADDR"], int(given["MASTER_PORT"])
        return Placement(rank=int(given["NODE_RANK"]), ranks=nodes, nodes=nodes, address=address, port=port)
    return Placement()


@contextmanager
def running_command(arguments: list[str]) -> Iterator[None]:
    global command
    outer, command = command, arguments
    try:
        yield
    finally:
        command = outer


def is_follower() -> bool:
    """Whether a launcher started this process as a rank other than 0. It works without a process group."""
    place = launched()
    return bool(place.rank if place.launcher else int(os.environ.get("NODE_RANK") or 0))


def warn_of_idle_nodes() -> None:
    if (nodes := int(os.environ.get("SLURM_JOB_NUM_NODES", 1))) > 1 and "SLURM_STEP_NUM_TASKS" not in os.environ:
        log.warning("This job has %d nodes, and only this one works. To use all, write `srun` before `tern`.", nodes)


def _slurm_task() -> Placement:
    """Only `srun` sets the variables of a step. A batch script has the job's, which count tasks that do not exist."""
    given, nodes = os.environ, int(os.environ["SLURM_STEP_NUM_NODES"])
    first_node = re.sub(r"\[(\d+)[^]]*]", r"\1", given["SLURM_STEP_NODELIST"]).partition(",")[0]
    job, step = int(given["SLURM_JOB_ID"]), int(given["SLURM_STEP_ID"])
    ports = tuple(_SLURM_PORTS[(101 * job + step + offset) % len(_SLURM_PORTS)] for offset in _PORT_OFFSETS)
    return Placement(
        launcher="srun",
        rank=int(given["SLURM_PROCID"]),
        ranks=int(given["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(given["SLURM_LOCALID"]),
        local_ranks=len(given["SLURM_GTIDS"].split(",")),
        nodes=nodes,
        address=given.get("MASTER_ADDR") or (first_node if nodes > 1 else LOOPBACK),
        step=f"{job}.{step}",
        signposts=(int(given["MASTER_PORT"]),) if given.get("MASTER_PORT") else ports,
    )


def _is_typed_in_a_slurm_shell() -> bool:
    """In `srun -n8 --pty bash`, the task that leads the terminal's session is the shell, and no other runs tern."""
    return "SLURM_PTY_PORT" in os.environ and any(map(os.isatty, range(3))) and os.getsid(0) != os.getpid()
