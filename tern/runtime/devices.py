"""Chooses the torch device and precision, logs them, and explains a GPU that is unusable or out of memory."""

import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain, takewhile
from pathlib import Path

import torch

from tern.errors import TernError, counted

log = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
_OLDEST_FOR_CUDA_13 = (7, 5)  # the compute capability of a T4. A V100 has 7.0, and a GTX 1080 6.1
_PRECISION_NAMES = {"32-true": "fp32", "bf16-mixed": "bf16", "16-mixed": "fp16"}
_AUTOCAST_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def default_device() -> torch.device:
    """This rank's GPU if there is one, else the CPU."""
    return torch.device("cuda", torch.cuda.current_device()) if usable_gpus() else torch.device("cpu")


def choose_device(device: str | torch.device | None) -> torch.device:
    """The device that the caller names, if PyTorch can use it; or else the default."""
    if device is None:
        return default_device()
    device = torch.device(device)
    if device.type == "cuda":
        index = device.index or 0
        if index >= _visible_gpus() or not _has_kernels(index):
            raise TernError(f"`device` is {device}, but PyTorch cannot use that GPU. {_why_no_gpu(index)}")
    return device


def device_of(module: torch.nn.Module) -> torch.device:
    """Where the module's weights are; the CPU if it has none."""
    return next(chain(module.parameters(), module.buffers()), torch.empty(0)).device


def usable_gpus(accelerator: str = "auto") -> int:
    """How many GPUs this process may use. Warns if the machine has one that torch cannot use."""
    if accelerator == "cpu":
        return 0
    gpus = _working_gpus()
    if gpus:
        return gpus
    if accelerator != "auto":
        raise TernError(f"trainer.accelerator is {accelerator}, but PyTorch can use no GPU. {_why_no_gpu(0)}")
    if _has_visible_gpu():
        _warn_of_unused_gpu()
    return 0


def resolve_precision(setting: str, device: torch.device) -> str:
    """A precision as Lightning names it. `auto` is bf16 or else fp16 on a GPU; `fastest` is also bf16 on a CPU."""
    if setting not in ("auto", "fastest"):
        return setting
    if device.type == "cuda":
        # GPUs before Ampere only emulate bf16, which is slower than fp32.
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    return "bf16-mixed" if setting == "fastest" and torch.cpu._is_avx512_bf16_supported() else "32-true"


def autocast_dtype(setting: str, device: torch.device) -> torch.dtype:
    """The type in which matrix products are computed under this setting of `trainer.precision`."""
    return _AUTOCAST_DTYPES[resolve_precision(setting, device)]


def log_devices(device: torch.device, precision: str | None = "32-true", ranks: int = 1, nodes: int = 1) -> None:
    """Log a line such as `Running on the CPU in fp32, as 2 ranks.`"""
    line = f"Running on {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'the CPU'}"
    if precision:
        line += f" in {_PRECISION_NAMES[precision]}"
    line += f", as {counted(ranks, 'rank')}"
    if nodes > 1:
        line += f" on {nodes} nodes"
    if device.type == "cpu" and torch.backends.mps.is_available():
        line += ". Apple's GPU is not used"
    log.info("%s.", line)


@contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    """Turn a GPU's running out of memory into a message that ends with `advice`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        sizes = ". ".join(str(error).split(". ")[:3]).removesuffix(".")  # what was asked for, and what was free
        raise TernError(f"{sizes}. {advice}") from error


def _visible_gpus() -> int:
    with warnings.catch_warnings(action="ignore"):  # the same cause follows, in tern's words
        return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _working_gpus() -> int:
    """How many GPUs come before the first that torch has no kernels for. CUDA lists the fastest first."""
    return len(list(takewhile(_has_kernels, range(_visible_gpus()))))


def _has_visible_gpu() -> bool:
    if _visible_gpus():
        return True
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def _has_kernels(index: int) -> bool:
    """Whether this build of torch runs on that GPU. It finds even those on which its first operation would fail.

    Code for `sm_86` runs on compute capabilities 8.6 to 8.9. Code for `compute_86` is compiled anew for any later one.
    """
    with warnings.catch_warnings(action="ignore"):  # the same cause follows, in tern's words
        major, minor = torch.cuda.get_device_capability(index)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, target_major, target_minor in targets:
        is_late_enough = (major, minor) >= (int(target_major), int(target_minor))
        if is_late_enough and (kind == "compute" or major == int(target_major)):
            return True
    return not targets  # a build for AMD's GPUs names none of these


@cache  # so once
def _warn_of_unused_gpu() -> None:
    log.warning(
        "THIS MACHINE'S GPU IS NOT USED, so the work will take many times as long. %s\n"
        "If the CPU is meant, set CUDA_VISIBLE_DEVICES= to silence this.",
        _why_no_gpu(0),
    )


def _why_no_gpu(index: int) -> str:
    """Why torch cannot use the GPU of this number, and what to install."""
    if index < _visible_gpus():
        major, minor = torch.cuda.get_device_capability(index)
        is_old = (major, minor) < _OLDEST_FOR_CUDA_13
        build = "for CUDA 12.6 (cu126), which PyTorch has up to version 2.14" if is_old else "for a later CUDA"
        return (
            f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}, of compute "
            f"capability {major}.{minor}. Install the builds of torch and torchvision {build}."
        )
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA, or the driver's answer
        cause = " ".join(str(error).split()).removesuffix(".")
        return f"PyTorch says: {cause}. Install a build of PyTorch that fits the driver."
    return f"It finds {counted(_visible_gpus(), 'GPU')}."
