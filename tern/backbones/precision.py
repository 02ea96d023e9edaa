"""Chooses the precision in which an image backbone encodes, and runs it in that."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tern.data.batches import ImageBatch, PixelBatch
from tern.data.precision import check_precision
from tern.errors import TernError
from tern.runtime.cpu_kernels import CpuKernels, cpu_precisions
from tern.runtime.devices import device_of

log = logging.getLogger(__name__)

_LEAST_COSINE = 0.98
_tried_in_int8 = WeakSet[nn.Module]()


def available_precisions(device: torch.device) -> list[str]:
    """The device's default comes first."""
    if device.type == "cuda":
        return [*["bf16"] * torch.cuda.is_bf16_supported(including_emulation=False), "fp16", "fp32"]
    return cpu_precisions() if device.type == "cpu" else ["fp32"]


def choose_precision(
    asked: str | None, device: torch.device, recorded: str | None = None, needs_fp32: bool = False
) -> str:
    """What was `asked` for, which is refused if it cannot be had; else what an earlier run `recorded`; else `auto`.

    Where the recorded one cannot be had, the default stands in, which is then always the more exact.
    """
    available = ["fp32"] if needs_fp32 else available_precisions(device)
    if asked is None and recorded:
        if recorded in available:
            return recorded
        log.info("%s cannot be had here, so photos are encoded in %s.", recorded, available[0])
    if asked is None or asked == "auto":
        return available[0]
    check_precision(asked)
    if asked not in available:
        subject = "A detector" if needs_fp32 else f"This {'GPU' if device.type == 'cuda' else device.type.upper()}"
        raise TernError(f"{subject} cannot encode in {asked}. Choose {' or '.join(available)}.")
    return asked


def run_in(precision: str, backbone: nn.Module, pixels: PixelBatch) -> ImageBatch:
    """The backbone's output, in fp32 whatever it computed in."""
    device = device_of(backbone)
    run = partial(backbone, pixels.map(lambda tensor: tensor.to(device, non_blocking=True)).photos)
    if device.type == "cpu":
        with CpuKernels(precision) as kernels:
            images = run()
        if precision == "int8" and backbone not in _tried_in_int8:
            _check_int8(images, partial(run_in, "fp32", backbone, pixels[:1]), kernels.layers_run)
            _tried_in_int8.add(backbone)
        return images
    if precision == "fp32":
        return run()
    with torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16):
        images = run()
    plain = images.map(Tensor.float)
    if precision == "fp16" and not plain.features.values.isfinite().all():
        raise TernError("This model's values overflow in fp16. Choose the precision fp32.")
    return replace(images, features=plain.features, boxes=plain.boxes, whole=plain.whole)


def _check_int8(images: ImageBatch, first_in_fp32: Callable[[], ImageBatch], layers: int) -> None:
    """Networks differ in how they bear rounding, so each is tried on its first photo."""
    if not layers:
        raise TernError("int8 speeds up linear layers, and this backbone has none that it applies to. Choose fp32.")
    rounded, exact = (own.features.values.mean(0) for own in (images[:1], first_in_fp32()))
    if not (cosine := float(F.cosine_similarity(rounded, exact, dim=0))) >= _LEAST_COSINE:
        log.warning("This model suffers from int8: its first photo has a cosine of %.3f with that in fp32.", cosine)
