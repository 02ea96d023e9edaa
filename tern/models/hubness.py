"""Lowers the scores of hubs: items that lie near many queries, whatever those ask for."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tern.models.encoding import Encoding
from tern.models.scorer import Cosine, Scorer
from tern.models.settings import HeadSettings

SCALE = 0.5  # of a cosine, as a loss sees it, and in the scores of a run without `cosine_scale`
_EXTRA_WIDTH = 4
_SHORTEST_MEAN = 0.5  # of the queries. Theirs is about 0.7 long; a much shorter one would have to bend the vectors
_ITEMS_FOR_THE_MEAN = 1024


class PenalisedCosine(Cosine):
    """Scores the vectors that a `Hubness` gives, or with `cosine_scale` a `FoldedHubness`."""

    scale = SCALE

    def __init__(self, cosine_scale: bool = False) -> None:
        super().__init__()
        self.cosine_scale = cosine_scale

    def score_images(self, queries: Encoding, images: Encoding) -> Tensor:
        """The penalties are meant for texts. Folded ones lie nearly at right angles to all images."""
        if self.cosine_scale:
            return super().score_images(queries, images)
        return without_penalty(queries.vectors) @ without_penalty(images.vectors).T

    def terms(self) -> list[Scorer]:
        return [HalfCosine() if self.cosine_scale else PenalisedCosine()]


class HalfCosine(Cosine):
    """So that a margin or a temperature means the same with and without `cosine_scale`."""

    scale = SCALE

    def forward(self, captions: Encoding, images: Encoding) -> Tensor:
        return SCALE * super().forward(captions, images)

    def forward_pairs(self, captions: Encoding, images: Encoding, rows: Tensor, columns: Tensor) -> Tensor:
        return SCALE * super().forward_pairs(captions, images, rows, columns)


class Hubness(nn.Module):
    """The penalty of images or of captions: a share of an item's mean cosine with its nearest training queries."""

    queries: Tensor  # [remembered, width]

    def __init__(self, settings: HeadSettings, width: int, *, of_images: bool) -> None:
        super().__init__()
        self.share, self.neighbours, self.of_images = settings.hubness, settings.neighbours, of_images
        self.register_buffer("queries", torch.zeros(settings.remembered, width))

    def forget(self) -> None:
        for buffer in self.buffers():
            buffer.zero_()

    def remember(self, queries: Tensor, items: Tensor) -> None:
        """Both are vectors of the training data, [some, width], as the towers gave them after `forget`."""
        self.queries[: len(queries)] = without_penalty(queries)

    def forward(self, vectors: Tensor) -> Tensor:
        """[items, width] -> [items, width + 4]. No penalty in training, where an item would find its own pair."""
        penalties = vectors.new_zeros(len(vectors)) if self.training else self.penalties(vectors)
        return with_penalty(vectors, penalties, of_images=self.of_images)

    def penalties(self, vectors: Tensor) -> Tensor:
        """[items, width] -> [items]"""
        return self.share * (vectors @ self.queries.T).topk(self.neighbours).values.mean(1)


class FoldedHubness(Hubness):
    """Keeps the width of the vectors, and the size and level of their cosines.

    All queries have much the same cosine with their mean, so a small step away from it costs an item much the same
    with each of them. An item steps by how far its penalty exceeds the usual one.
    """

    step: Tensor  # [width]: its inner product with the mean query is 1
    usual: Tensor

    def __init__(self, settings: HeadSettings, width: int, *, of_images: bool) -> None:
        super().__init__(settings, width, of_images=of_images)
        self.register_buffer("step", torch.zeros(width))
        self.register_buffer("usual", torch.zeros(()))

    def remember(self, queries: Tensor, items: Tensor) -> None:
        self.queries[: len(queries)], mean = queries, queries.mean(0)
        self.step.copy_(mean / mean.norm().clamp(min=_SHORTEST_MEAN) ** 2)
        some = items[:: -(-len(items) // _ITEMS_FOR_THE_MEAN)]
        self.usual.copy_(self.penalties(some.to(self.queries.device)).mean())

    def forward(self, vectors: Tensor) -> Tensor:
        """[items, width] -> the same, still of unit length"""
        if self.training:
            return vectors
        return F.normalize(vectors - (self.penalties(vectors) - self.usual)[:, None] * self.step, dim=1)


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
