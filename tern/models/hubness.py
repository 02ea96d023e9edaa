"""The hubness correction: lowers the scores of hubs, the items that lie near many unrelated queries.

It is cross-domain similarity local scaling (CSLS; Conneau et al., ICLR 2018), with training data as the queries:

    score(text, image) = cos(text, image) - penalty(text) - penalty(image)
    penalty(item) = alpha * mean of the item's cosines with its k nearest training queries

alpha is `model.hubness`, which at 0.5 ranks as CSLS does, and k is `model.neighbours`. An image's queries are captions,
and a caption's are images. The run stores those queries' vectors, which is why the correction is off by default.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tern.models.settings import HeadSettings

# A floor on the norm of the mean query, which is usually about 0.7. A much smaller norm would make the shift large
# enough to distort the vectors.
_SHORTEST_MEAN = 0.5
_ITEMS_FOR_THE_MEAN = 1024  # the most items from which the mean penalty is estimated


class HubnessCorrection(nn.Module):
    """The last layer of one tower, which holds a bank of training queries.

    It folds each item's penalty into the item's vector, so that a plain inner product applies the penalty in any index.
    """

    queries: Tensor  # [remembered, width]

    def __init__(self, settings: HeadSettings, width: int) -> None:
        super().__init__()
        self.alpha = settings.hubness
        self.neighbours = settings.neighbours
        self.register_buffer("queries", torch.zeros(settings.remembered, width), persistent=self.alpha > 0)

    def reset(self) -> None:
        """Turn the correction off until the next `fit`."""
        for buffer in self.buffers():
            buffer.zero_()

    def fit(self, queries: Tensor, items: Tensor) -> None:
        """Fit to `queries` and `items`: training vectors, each [count, width], that were encoded after `reset`."""
        raise NotImplementedError

    def penalties(self, vectors: Tensor) -> Tensor:
        """[items, width] -> [items]"""
        return self.alpha * (vectors @ self.queries.T).topk(self.neighbours).values.mean(1)


class MeanShiftCorrection(HubnessCorrection):
    """Applies the penalty by moving the item's vector v against the mean query m:

        v' = normalize(v - (penalty(v) - mean penalty) * m / |m|^2)

    CLIP's and SigLIP's queries lie in a narrow cone, so q . m / |m|^2 is near 1 for every query q, and q . v' is near
    q . v - (penalty(v) - mean penalty). The vectors keep their width, and the scores stay about as high on average.
    """

    step: Tensor  # [width]: m / |m|^2
    usual: Tensor  # the mean penalty of the training items

    def __init__(self, settings: HeadSettings, width: int) -> None:
        super().__init__(settings, width)
        self.register_buffer("step", torch.zeros(width))
        self.register_buffer("usual", torch.zeros(()))

    def fit(self, queries: Tensor, items: Tensor) -> None:
        self.queries[: len(queries)] = queries
        mean = queries.mean(0)
        self.step.copy_(mean / mean.norm().clamp(min=_SHORTEST_MEAN) ** 2)
        sample = items[:: math.ceil(len(items) / _ITEMS_FOR_THE_MEAN)]
        self.usual.copy_(self.penalties(sample.to(self.queries.device)).mean())

    def forward(self, vectors: Tensor) -> Tensor:
        """[items, width] -> the same, of unit length.

        There is no penalty in training, where an item's own positive may be among the stored queries.
        """
        if self.training:
            return vectors
        return F.normalize(vectors - (self.penalties(vectors) - self.usual)[:, None] * self.step, dim=1)
