"""Starts or joins a group of processes, through Lightning Fabric, for training and for every other command."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from tern.errors import TernError
from tern.runtime.devices import default_device
from tern.runtime.settings import Hardware

if TYPE_CHECKING:  # it takes seconds to import, which a command on one device should not pay
    from lightning_fabric import Fabric


@contextmanager
def on_devices(devices: int | None) -> Iterator[torch.device]:
    """Yield this rank's device. Without a number of `devices` it is alone, unless torchrun or SLURM started more."""
    if devices is None and not {"TORCHELASTIC_RUN_ID", "SLURM_STEP_NUM_TASKS"} & os.environ.keys():
        yield default_device()
        return
    with process_group(Hardware(devices=devices or "auto")) as fabric:
        yield fabric.device


@contextmanager
def process_group(hardware: Hardware) -> Iterator["Fabric"]:
    """Run the block on every rank.

    Under torchrun or SLURM the processes exist already. Otherwise Lightning starts this command again for each
    further device.
    """
    fabric = _fabric(hardware)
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


def _fabric(hardware: Hardware) -> "Fabric":
    from lightning_fabric import Fabric

    _quieten_lightning()
    accelerator, devices, num_nodes = str(hardware.accelerator), hardware.devices, hardware.num_nodes
    if accelerator == "auto":
        accelerator = default_device().type
    if devices == "auto":
        devices, num_nodes = _launched_shape() or (devices, num_nodes)
    try:
        strategy = "ddp" if num_nodes > 1 else "auto"
        return Fabric(accelerator=accelerator, devices=devices, num_nodes=num_nodes, strategy=strategy)
    except Exception as error:  # Lightning refuses hardware with several classes of error
        raise TernError(f"Cannot use {devices} {accelerator} devices: {' '.join(str(error).split())}") from error


def _launched_shape() -> tuple[int, int] | None:
    """The numbers of processes on each node and of nodes, where torchrun or SLURM has started them."""
    from lightning_fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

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
    for name in ("profilers", "callbacks"):  # these report what the user asked for
        logging.getLogger(f"pytorch_lightning.{name}").setLevel(logging.INFO)
    warnings.filterwarnings("ignore", ".*LeafSpec", module="pytorch_lightning")
    for notice in ("ended before the epoch ended", "in eval mode at the start", "many workers", "logging interval"):
        warnings.filterwarnings("ignore", f".*{notice}")
