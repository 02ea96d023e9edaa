"""Boxes over a grid of patches."""

import torch
from torch import Tensor

_WINDOWS_A_SIDE = 6


def windows(rows: int, columns: int) -> Tensor:
    """[36, 4]: 6 x 6 half-overlapping windows of whole patches, row by row, as fractions of the grid."""

    def spans(side: int) -> Tensor:
        cuts = torch.linspace(0, side, _WINDOWS_A_SIDE + 2)
        return torch.stack([(cuts[:-2] + 1e-3).floor(), (cuts[2:] - 1e-3).ceil()], dim=1) / side

    across, down = torch.broadcast_tensors(spans(columns)[None], spans(rows)[:, None])
    return torch.stack([across, down], dim=3).view(-1, 4)


def coverage(boxes: Tensor, rows: int, columns: int) -> Tensor:
    """[boxes, rows * columns]: the share of each patch that lies in each box. No box is left without a patch.

    >>> coverage(torch.tensor([[0.25, 0.0, 1.0, 0.5]]), 2, 2)
    tensor([[0.5000, 1.0000, 0.0000, 0.0000]])
    """

    def along(start: Tensor, end: Tensor, side: int) -> Tensor:
        start = (start * side).clamp(max=side - 0.01)
        end = (end * side).maximum(start + 0.01)
        edges = torch.arange(side, device=boxes.device)
        return (end[:, None].minimum(edges + 1) - start[:, None].maximum(edges)).clamp(min=0).round(decimals=4)

    x1, y1, x2, y2 = boxes.unbind(1)
    return (along(y1, y2, rows)[:, :, None] * along(x1, x2, columns)[:, None]).flatten(1)
