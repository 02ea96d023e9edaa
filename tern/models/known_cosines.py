"""Gradients for a few cosines that were computed without them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def with_gradient(cosines: Tensor, left: Tensor, left_rows: Tensor, right: Tensor, right_rows: Tensor) -> Tensor:
    """`cosines`, which must equal `(left[left_rows] * right[right_rows]).sum(-1)`, differentiable as that is.

    `left` and `right` are [vectors, width]; the others share any shape. No row is copied, in either pass.
    """
    return _KnownCosines.apply(cosines, left, left_rows.flatten(), right, right_rows.flatten())


class _KnownCosines(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cosines: Tensor, *operands: Tensor) -> Tensor:
        ctx.save_for_backward(*operands)
        return cosines.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None, Tensor, None]:
        left, left_rows, right, right_rows = ctx.saved_tensors
        weights = gradient.flatten()
        of_left = _weighted_sums(right, right_rows, weights, left_rows, len(left))
        of_right = _weighted_sums(left, left_rows, weights, right_rows, len(right))
        return None, of_left, None, of_right, None


def _weighted_sums(source: Tensor, rows: Tensor, weights: Tensor, targets: Tensor, count: int) -> Tensor:
    """[count, width]: `weights * source[rows]`, added up by `targets`."""
    targets, order = targets.sort(stable=True)
    starts = torch.searchsorted(targets, torch.arange(count, device=targets.device))
    return F.embedding_bag(rows[order], source, starts, mode="sum", per_sample_weights=weights[order])
