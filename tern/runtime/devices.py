"""Chooses the torch device and precision, logs them, and explains a GPU that is unusable or out of memory."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from pathlib import Path

import torch

from tern.errors import TernError, counted

log = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
_PRECISION_NAMES = {"32-true": "fp32", "bf16-mixed": "bf16", "16-mixed": "fp16"}
_AUTOCAST_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def default_device() -> torch.device:
    """This rank's GPU if there is one, else the CPU."""
    return torch.device("cuda", torch.cuda.current_device()) if usable_gpus() else torch.device("cpu")


def device_of(module: torch.nn.Module) -> torch.device:
    """Where the module's weights are; the CPU if it has none."""
    return next(chain(module.parameters(), module.buffers()), torch.empty(0)).device


def usable_gpus(accelerator: str = "auto") -> int:
    """How many GPUs this process may use. Warns if the machine has one that torch cannot use."""
    if accelerator == "cpu":
        return 0
    with warnings.catch_warnings(action="ignore"):  # the same cause follows, in tern's words
        if torch.cuda.is_available():
            return torch.cuda.device_count()
    if accelerator != "auto":
        raise TernError(f"trainer.accelerator is {accelerator}, but PyTorch has no GPU: {_why_no_gpu()}")
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(_DEVICE_FILES.glob("nvidia[0-9]*")):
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


def allow_tf32(allowed: bool) -> None:
    """Switch TF32, which rounds the inputs of a GPU's fp32 products and convolutions to 10 bits."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """`allow_tf32`, for the block only."""
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    allow_tf32(allowed)
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


@contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    """Turn a GPU's running out of memory into a message that ends with `advice`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        sizes = ". ".join(str(error).split(". ")[:3]).removesuffix(".")  # what was asked for, and what was free
        raise TernError(f"{sizes}. {advice}") from error


@cache  # so once
def _warn_of_unused_gpu() -> None:
    log.warning(
        "THIS MACHINE'S GPU IS NOT USED, so the work will take many times as long. PyTorch says: %s\n"
        "Install a build of PyTorch that fits the driver, or set CUDA_VISIBLE_DEVICES= if the CPU is meant.",
        _why_no_gpu(),
    )


def _why_no_gpu() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA, or the driver's answer
        return " ".join(str(error).split())
    return "it finds none."
