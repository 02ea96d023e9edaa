"""Runs a command on one device, or on several where asked."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tern.devices import default_device


@contextmanager
def on_devices(devices: int | str | None, accelerator: str = "auto", num_nodes: int = 1) -> Iterator[torch.device]:
    """Yield this rank's device. Without a number of `devices` it is alone, unless torchrun or SLURM started more."""
    started_by_launcher = "TORCHELASTIC_RUN_ID" in os.environ or "SLURM_STEP_NUM_TASKS" in os.environ
    if devices is None and not started_by_launcher:
        yield default_device()
        return
    from tern.training.launch import process_group  # Lightning takes seconds to import

    with process_group(accelerator, "auto" if devices is None else devices, num_nodes) as fabric:
        yield fabric.device
