"""Chooses the numeric precision (fp32, fp16, bf16 or int8) in which photos are encoded, and runs a backbone in it."""

import logging
from dataclasses import replace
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

_MIN_INT8_COSINE = 0.98
_checked_in_int8 = WeakSet[nn.Module]()


def available_precisions(device: torch.device) -> list[str]:
    """The precisions that the device supports, with its default first."""
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return ["bf16", "fp16", "fp32"]
        return ["fp16", "fp32"]
    return cpu_precisions() if device.type == "cpu" else ["fp32"]


def choose_precision(
    asked: str | None, device: torch.device, recorded: str | None = None, needs_fp32: bool = False
) -> str:
    """The precision that was `asked` for; else the one that a store or index has `recorded`; else the default.

    An unavailable precision is an error if it was asked for. If it was only recorded, the default replaces it, and in
    that case the default is always the more exact of the two.
    """
    if device.type == "cpu" and (asked or recorded) in (None, "auto", "fp32"):
        return "fp32"  # return early, since detecting the CPU's instruction sets calls private PyTorch functions
    available = ["fp32"] if needs_fp32 else available_precisions(device)
    if asked is None and recorded:
        if recorded in available:
            return recorded
        log.info("%s cannot be had here, so photos are encoded in %s.", recorded, available[0])
    if asked is None or asked == "auto":
        return available[0]
    check_precision(asked)
    if asked not in available:
        hardware = "GPU" if device.type == "cuda" else device.type.upper()
        subject = "A detector" if needs_fp32 else f"This {hardware}"
        raise TernError(f"{subject} cannot encode in {asked}. Choose {' or '.join(available)}.")
    return asked


def run_in(precision: str, backbone: nn.Module, pixels: PixelBatch) -> ImageBatch:
    """Run the backbone in `precision`. The output is always fp32."""
    device = device_of(backbone)
    if device.type == "cuda":  # from pinned memory, the copy overlaps with the previous batch's computation
        with torch.cuda.device(device):  # otherwise each rank would also initialise the first GPU
            pixels = pixels.map(Tensor.pin_memory)
    photos = pixels.map(lambda tensor: tensor.to(device, non_blocking=True)).photos
    if precision == "fp32":
        return backbone(photos)
    if device.type == "cpu":
        with CpuKernels(precision) as kernels:
            images = backbone(photos)
        if precision == "int8" and backbone not in _checked_in_int8:
            _check_int8(images[:1], backbone(photos[:1]), kernels.layers_run)
            _checked_in_int8.add(backbone)
        return images
    with torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16):
        images = backbone(photos)
    in_fp32 = images.map(Tensor.float)
    if precision == "fp16" and not in_fp32.features.values.isfinite().all():
        raise TernError("This model's values overflow in fp16. Choose the precision fp32.")
    # `replace` keeps the extra fields of a subclass of ImageBatch, which `map` drops.
    return replace(images, features=in_fp32.features, boxes=in_fp32.boxes, whole=in_fp32.whole)


def _check_int8(in_int8: ImageBatch, in_fp32: ImageBatch, quantized_layers: int) -> None:
    """Networks differ in how well they tolerate quantization, so each is compared with fp32 on its first photo."""
    if not quantized_layers:
        raise TernError("int8 speeds up linear layers, and this backbone has none that it applies to. Choose fp32.")
    cosine = float(F.cosine_similarity(in_int8.features.values.mean(0), in_fp32.features.values.mean(0), dim=0))
    if not cosine >= _MIN_INT8_COSINE:  # also true of NaN
        log.warning("This model suffers from int8: its first photo has a cosine of %.3f with that in fp32.", cosine)
