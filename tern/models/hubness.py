"""Lowers the scores of hubs: items that lie near many queries, whatever those ask for."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tern.models.encoding import Encoding
from tern.models.scorer import Cosine
from tern.models.settings import HeadSettings

_EXTRA_WIDTH = 4
SCALE = 0.5  # of the cosine in the score; the other half of each vector's squared length carries the penalties


class PenalisedCosine(Cosine):
    """Scores vectors from `with_penalty`. The penalties are meant for texts, so two images are compared without."""

    scale = SCALE

    def score_images(self, queries: Encoding, images: Encoding) -> Tensor:
        return without_penalty(queries.vectors) @ without_penalty(images.vectors).T


class Hubness(nn.Module):
    """The penalty of images or of captions: a share of an item's mean cosine with its nearest training queries."""

    queries: Tensor  # [remembered, width]

    def __init__(self, settings: HeadSettings, width: int) -> None:
        super().__init__()
        self.share, self.neighbours = settings.hubness, settings.neighbours
        self.register_buffer("queries", torch.zeros(settings.remembered, width))

    def remember(self, queries: Tensor) -> None:
        self.queries.zero_()[: len(queries)] = queries

    def forward(self, vectors: Tensor) -> Tensor:
        """[items, width] -> [items]. Zero in training, where an item would find its own pair among the queries."""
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


def without_penalty(vectors: Tensor) -> Tensor:
    """[items, width + 4] -> [items, width], of unit length"""
    return F.normalize(vectors[:, :-_EXTRA_WIDTH], dim=1)
