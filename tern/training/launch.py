"""Starts or joins a group of processes, through Lightning, for training and for every other command."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from tern.errors import TernError, check_at_least, check_choice


@contextmanager
def process_group(accelerator: str, devices: int | str, num_nodes: int) -> Iterator[Fabric]:
    """Run the block on every rank.

    Under torchrun or SLURM the processes exist already. Otherwise Lightning starts this command again for each
    further device.
    """
    _quieten_lightning()
    fabric = _fabric(accelerator, devices, num_nodes)
    environment, threads = dict(os.environ), torch.get_num_threads()
    fabric.launch()
    if not fabric.is_global_zero:
        logging.getLogger("tern").setLevel(logging.ERROR)
    yield fabric
    # The next job of a sweep starts processes of its own. Those of torchrun or SLURM stay, and keep their group.
    if fabric.world_size > 1 and _launched_shape() is None:
        fabric.barrier()
        dist.destroy_process_group()
        os.environ.clear()
        os.environ.update(environment)
        torch.set_num_threads(threads)


def _fabric(accelerator: str, devices: int | str, num_nodes: int) -> Fabric:
    check_choice("trainer.accelerator", accelerator, ("auto", "cpu", "cuda", "gpu"))
    check_at_least("trainer.num_nodes", num_nodes, 1)
    if accelerator == "auto":
        accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    if devices == "auto":
        devices, num_nodes = _launched_shape() or (devices, num_nodes)
    if devices != "auto":
        check_at_least("devices", devices, 1)  # type: ignore[arg-type]
    try:
        strategy = "ddp" if num_nodes > 1 else "auto"
        return Fabric(accelerator=accelerator, devices=devices, num_nodes=num_nodes, strategy=strategy)
    except Exception as error:  # Lightning refuses hardware with several classes of error
        raise TernError(f"Cannot use {devices} {accelerator} devices: {' '.join(str(error).split())}") from error


def _launched_shape() -> tuple[int, int] | None:
    """Processes a node and nodes, where torchrun or SLURM has started them."""
    if TorchElasticEnvironment.detect():
        a_node = int(os.environ["LOCAL_WORLD_SIZE"])
        return a_node, int(os.environ["WORLD_SIZE"]) // a_node
    if SLURMEnvironment.detect():
        nodes = int(os.environ.get("SLURM_NNODES", 1))
        return int(os.environ["SLURM_NTASKS"]) // nodes, nodes
    return None


def _quieten_lightning() -> None:
    """Its notices are about its own defaults, which do not apply here."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*resuming from a checkpoint that ended before the epoch ended")
    warnings.filterwarnings("ignore", ".*LeafSpec", module="pytorch_lightning")
    warnings.filterwarnings("ignore", r".*module\(s\) in eval mode at the start of training")
