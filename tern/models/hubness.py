"""Lowers the scores of hubs: items that lie near many queries, whatever those ask for."""

import torch
from torch import Tensor, nn

EXTRA_WIDTH = 4
SCALE = 0.5  # of the cosine in the score; the other half of each vector's squared length carries the penalties


class Hubness(nn.Module):
    """One side's penalty: `share` of an item's mean cosine with its nearest remembered queries. It starts at zero."""

    queries: Tensor  # [remembered, width]

    def __init__(self, share: float, neighbours: int, remembered: int, width: int) -> None:
        super().__init__()
        self.share, self.neighbours = share, neighbours
        self.register_buffer("queries", torch.zeros(remembered, width))

    def remember(self, queries: Tensor) -> None:
        self.queries.zero_()[: len(queries)] = queries

    def forward(self, vectors: Tensor) -> Tensor:
        """[items, width] -> [items]. None in training, where an item would find its own pair among the queries."""
        if self.training:
            return vectors.new_zeros(len(vectors))
        return self.share * (vectors @ self.queries.T).topk(self.neighbours).values.mean(1)


def with_penalty(vectors: Tensor, penalties: Tensor, *, of_images: bool) -> Tensor:
    """[items, width] -> [items, width + 4], still of unit length, so that any index and any tool can take them.

    A caption's and an image's inner product becomes half of: their cosine, less both penalties.

    >>> unit = torch.tensor([[0.6, 0.8]])
    >>> image = with_penalty(unit, torch.tensor([0.1]), of_images=True)
    >>> caption = with_penalty(unit, torch.tensor([0.3]), of_images=False)
    >>> image @ caption.T, image.norm()
    (tensor([[0.3000]]), tensor(1.))
    """
    own = -penalties.clamp(-0.5, 0.5)
    half, slack, zero = torch.full_like(own, 0.5), (0.25 - own**2).sqrt(), torch.zeros_like(own)
    extra = (own, half, slack, zero) if of_images else (half, own, zero, slack)
    return torch.cat([SCALE**0.5 * vectors, torch.stack(extra, dim=1)], dim=1)
