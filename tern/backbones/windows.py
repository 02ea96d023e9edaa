"""Regions for a vision transformer, which has no detector: overlapping windows over its grid of patches."""

import torch
from torch import Tensor

_WINDOWS_PER_SIDE = 6
_ROUNDING_SLACK = 1e-3  # so that a cut which falls on a patch's edge does not take in the next patch
_LEAST_EXTENT = 0.01  # the smallest width or height of a box, in patches


def windows(rows: int, columns: int) -> Tensor:
    """[36, 4]: 6 x 6 half-overlapping windows of whole patches, row by row, as x1, y1, x2, y2 in fractions."""

    def spans(patches: int) -> Tensor:
        """[6, 2]: where the windows start and end along one side."""
        cuts = torch.linspace(0, patches, _WINDOWS_PER_SIDE + 2)
        starts = (cuts[:-2] + _ROUNDING_SLACK).floor()
        ends = (cuts[2:] - _ROUNDING_SLACK).ceil()
        return torch.stack([starts, ends], dim=1) / patches

    across, down = torch.broadcast_tensors(spans(columns)[None], spans(rows)[:, None])
    return torch.stack([across, down], dim=3).view(-1, 4)


def boxes_in_photos(boxes: Tensor, seen: Tensor) -> Tensor:
    """Boxes as fractions of a network's input, [boxes, 4] -> as fractions of each photo, [photos, boxes, 4].

    The input shows the centre of a photo: `seen`, [photos, 2], is the fraction of its width and of its height.
    """
    centred = boxes.to(seen.device, non_blocking=True) - 0.5
    return (0.5 + centred * seen.repeat(1, 2)[:, None]).clamp(0, 1)


def coverage(boxes: Tensor, rows: int, columns: int) -> Tensor:
    """[boxes, rows * columns]: the fraction of each patch that lies in each box. No box is left without a patch.

    >>> coverage(torch.tensor([[0.25, 0.0, 1.0, 0.5]]), 2, 2)
    tensor([[0.5000, 1.0000, 0.0000, 0.0000]])
    """

    def overlaps(start: Tensor, end: Tensor, patches: int) -> Tensor:
        """[boxes, patches], along one side."""
        start = (start * patches).clamp(max=patches - _LEAST_EXTENT)
        end = (end * patches).maximum(start + _LEAST_EXTENT)
        edges = torch.arange(patches, device=boxes.device)
        return (end[:, None].minimum(edges + 1) - start[:, None].maximum(edges)).clamp(min=0).round(decimals=4)

    x1, y1, x2, y2 = boxes.unbind(1)
    return (overlaps(y1, y2, rows)[:, :, None] * overlaps(x1, x2, columns)[:, None]).flatten(1)
