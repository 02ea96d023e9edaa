"""An all-gather with gradients, for tensors whose first dimension differs between ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tern.data.ragged import Ragged, on_device
from tern.models.encoding import Encoding


def gather(own: Tensor, sizes: Sequence[int]) -> Tensor:
    """[sum of sizes, ...]: every rank's tensor, in order. Rank r brings `sizes[r]` rows."""
    return own if len(sizes) == 1 else _Gather.apply(own, tuple(sizes))


def gather_encoding(own: Encoding, sizes: Sequence[int], lengths: np.ndarray | None = None) -> Encoding:
    """Every rank's encoding. Unless given all items' numbers of tokens, `lengths`, this waits for the device."""
    if len(sizes) == 1 or own.tokens is None:
        return Encoding(gather(own.vectors, sizes), own.tokens)
    if lengths is None:
        lengths = gather(on_device(own.tokens.lengths, own.vectors.device), sizes).cpu().numpy()
    tokens_per_rank = np.add.reduceat(lengths, np.cumsum(sizes) - sizes).tolist()
    return Encoding(gather(own.vectors, sizes), Ragged(gather(own.tokens.values, tokens_per_rank), lengths))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, sizes: tuple[int, ...]) -> Tensor:
        ctx.sizes = sizes
        padded = torch.cat([own, own.new_zeros(max(sizes) - len(own), *own.shape[1:])])
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Every rank's loss used these rows, so their gradient is the sum over ranks."""
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.split(ctx.sizes)[dist.get_rank()], None
