"""Faster linear layers for inference on a CPU, in fp32, bf16 or int8, from the oneDNN that PyTorch ships.

They stand in for `F.linear` within a block and in its thread alone. So no network is rewritten: it can still be
saved, trained, or run at another precision by another thread.
"""

import math
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_LEAST_TOKENS = 40  # of each photo. Pooling heads see fewer: they cost little, and rounding them costs most
_MIXED_CHANNELS = 32


def cpu_precisions() -> list[str]:
    """Those that this CPU has instructions for."""
    is_x86 = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
    has_int8 = is_x86 and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return ["fp32", *["bf16"] * (is_x86 and torch.cpu._is_avx512_bf16_supported()), *["int8"] * has_int8]


def fastest_fp32(device: torch.device) -> AbstractContextManager[Any]:
    """For a block that may run on any device, with or without gradients."""
    is_faster = device.type == "cpu" and not torch.is_grad_enabled() and _mkl_is_slow()
    return CpuKernels("fp32") if is_faster else nullcontext()


class CpuKernels(TorchFunctionMode):
    """Runs the linear layers that read all of a photo's or a text's tokens in `precision`, and all else in fp32."""

    def __init__(self, precision: str) -> None:
        super().__init__()
        self.precision, self.layers_run = precision, 0
        self._last: tuple[Tensor, int, tuple[Tensor, Tensor]] | None = None

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if (
            function is F.linear
            and not keywords
            and _reads_all_tokens(arguments[0])
            and not torch.is_autocast_enabled("cpu")
        ):
            self.layers_run += 1
            return self._linear(*arguments)
        return function(*arguments, **keywords or {})

    def _linear(self, tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """[photos, tokens, inputs] -> [photos, tokens, outputs]"""
        if self.precision == "fp32":
            return (_onednn_linear if _mkl_is_slow() else F.linear)(tokens, weight, bias)
        if self.precision == "bf16":
            own_bias = None if bias is None else bias.bfloat16()
            return _onednn_linear(tokens.bfloat16(), _converted(weight, Tensor.bfloat16), own_bias).float()
        (codes, scales), (packed, weight_scales, zeros) = self._codes(tokens), _converted(weight, _int8_weight)
        sums = torch.ops.onednn.qlinear_pointwise(
            codes, 1.0, 128, packed, weight_scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        outputs = sums.mul_(scales) if bias is None else torch.addcmul(bias, sums, scales, out=sums)
        return outputs.unflatten(0, tokens.shape[:-1])

    def _codes(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 [all tokens, inputs] around 128, and each token's scale. Query, key and value share them."""
        version = 0 if tokens.is_inference() else tokens._version
        if not (self._last and self._last[0] is tokens and self._last[1] == version):
            mixed = _mixed(tokens.flatten(0, -2))
            scales = _largest(mixed) / 127
            codes = torch.addcmul(torch.tensor(128.5), mixed, 1 / scales, out=mixed).to(torch.uint8)
            self._last = tokens, version, (codes, scales)
        return self._last[2]


def _reads_all_tokens(inputs: Tensor) -> bool:
    return inputs.dtype == torch.float32 and inputs.ndim > 2 and math.prod(inputs.shape[1:-1]) >= _LEAST_TOKENS


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


@cache
def _mkl_is_slow() -> bool:
    """MKL, which `F.linear` calls, leaves the AVX-512 of AMD's processors unused."""
    with suppress(OSError):
        has_avx512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
        return has_avx512 and "AuthenticAMD" in Path("/proc/cpuinfo").read_text(encoding="utf-8")
    return False


_conversions = WeakIdKeyDictionary()


def _converted(weight: Tensor, convert: Callable[[Tensor], Any]) -> Any:
    """`convert(weight)`, kept for as long as the weight lives and is not changed."""
    key = convert, 0 if weight.is_inference() else weight._version
    held = _conversions.get(weight)
    if held is None or held[0] != key:
        held = _conversions[weight] = key, convert(weight.detach())
    return held[1]


def _int8_weight(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[outputs, inputs] -> its packed codes, and the scale and the zero point of each output."""
    mixed = _mixed(weight)
    # Without VNNI, pairs of products are summed in 16 bits, which full-range weights would overflow.
    scales = _largest(mixed) / (127 if torch.cpu._is_vnni_supported() else 63)
    packed = torch.ops.onednn.qlinear_prepack((mixed / scales).round_().to(torch.int8), None)
    return packed, scales.flatten(), torch.zeros(len(weight), dtype=torch.long)


def _mixed(rows: Tensor) -> Tensor:
    """[rows, channels], with each group of channels turned by an orthogonal matrix.

    A few channels of a transformer are many times larger than the rest, which would all round to zero beside them.
    Turning spreads them over their group. Tokens and weights are turned alike, so their products stay the same.
    """
    side = math.gcd(rows.shape[1], _MIXED_CHANNELS)
    return _onednn_linear(rows.reshape(-1, side), _hadamard(side)).view(rows.shape)


@cache
def _hadamard(side: int) -> Tensor:
    if side == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2), _hadamard(side // 2))


def _largest(rows: Tensor) -> Tensor:
    """[rows, 1]: the largest magnitude in each, and never zero."""
    return torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-20)
