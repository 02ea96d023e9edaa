"""Makes Lightning's `Trainer` use the device and process group that tern has set up, and launch nothing itself.

It also silences the notices that Lightning would give about such a setup.
"""

import logging
import warnings
from typing import Any

import torch
from lightning_fabric.plugins.environments import LightningEnvironment
from pytorch_lightning.accelerators import CUDAAccelerator

from tern.runtime.distributed import rank, world_size


class ExistingProcessGroup(LightningEnvironment):
    """To Lightning, each rank is a node with one device. That fits however a launcher has spread tasks and GPUs."""

    creates_processes_externally = True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return rank()

    def teardown(self) -> None:
        """The group outlives the trainer."""


class ExistingGpu(CUDAAccelerator):
    def setup_device(self, device: torch.device) -> None:
        """The GPU is already set. Lightning would also read TF32's older switch, which raises if the two disagree."""


def hardware_arguments(device: torch.device) -> dict[str, Any]:
    """The `Trainer`'s arguments for this rank's device, to go with the plugin `ExistingProcessGroup`."""
    if device.type == "cuda":
        return {"accelerator": ExistingGpu(), "devices": [device.index], "num_nodes": world_size()}
    return {"accelerator": "cpu", "devices": 1, "num_nodes": world_size()}


def quieten_lightning() -> None:
    """Silence Lightning's notices about its defaults, which do not apply here."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in ("profilers", "callbacks"):  # these report what the user asked for
        logging.getLogger(f"pytorch_lightning.{name}").setLevel(logging.INFO)
    warnings.filterwarnings("ignore", ".*LeafSpec", module="pytorch_lightning")
    for notice in ("in eval mode at the start", "many workers", "logging interval"):
        warnings.filterwarnings("ignore", f".*{notice}")
    warnings.filterwarnings("ignore", "GPU available but not used|The `srun` command")
    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # when fp16 skips the first step
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # older PyTorch lacks its successor
