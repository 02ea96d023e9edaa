"""What training asks of a loss.

Only images travel between ranks. Each rank scores its own captions against all of them, which gives its rows of the
step's [captions, images] matrix.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from tern.data.ragged import on_device
from tern.models.encoding import Encoding
from tern.models.scorer import Scorer


@dataclass(frozen=True, kw_only=True)
class Pairs:
    """Which captions go with which images in one step, on all ranks. Captions follow their images' order."""

    caption_counts: np.ndarray  # [images]; an image may come twice
    weights: np.ndarray  # [captions, images], from the relation: above 0 where the image is right for the caption
    pair_weights: np.ndarray  # [captions]: of each with its own image; 0 for a hard negative
    image_ids: Sequence[str] = ()
    caption_ids: Sequence[str | None] = ()  # None for a hard negative
    fields: Sequence[Mapping[str, Any]] = ()  # of each caption and its image
    region_counts: np.ndarray | None = None  # [images], where they are known before the images are encoded
    rank: int = 0
    ranks: int = 1

    def __len__(self) -> int:
        """The right pairs, each of which is a term of the loss."""
        return int(np.count_nonzero(self.pair_weights))

    @cached_property
    def caption_images(self) -> np.ndarray:
        """[captions]: the column of each one's image."""
        return np.repeat(np.arange(len(self.caption_counts)), self.caption_counts)

    @cached_property
    def positives(self) -> np.ndarray:
        """[captions, images]: True where the image is right for the caption, and so no negative."""
        return self.weights > 0

    def importance(self, weights: np.ndarray) -> np.ndarray:
        """What terms with these weights are multiplied by: log(1 + weight), over its mean for the right pairs.

        The logarithm keeps a pair with thousands of clicks from drowning the others. The mean keeps the loss's scale.
        """
        return (np.log1p(weights) / (np.log1p(self.pair_weights).sum() / len(self))).astype(np.float32)

    @property
    def own_images(self) -> slice:
        return slice(*self._cuts[self.rank : self.rank + 2].tolist())

    @property
    def own_captions(self) -> slice:
        return slice(*np.searchsorted(self.caption_images, self._cuts[self.rank : self.rank + 2]).tolist())

    @property
    def images_per_rank(self) -> list[int]:
        return np.diff(self._cuts).tolist()

    @property
    def captions_per_rank(self) -> list[int]:
        return np.add.reduceat(self.caption_counts, self._cuts[:-1]).tolist()

    @property
    def _cuts(self) -> np.ndarray:
        return np.arange(self.ranks + 1) * len(self.caption_counts) // self.ranks


@dataclass(frozen=True)
class Step:
    """An encoded batch, as one rank sees it."""

    captions: Encoding  # this rank's
    images: Encoding  # all ranks'
    pairs: Pairs
    scorer: Scorer
    epoch: float = 0.0  # how many have passed

    def scores(self) -> Tensor:
        """[own captions, images]"""
        return self.scorer.score(self.captions, self.images)

    @cached_property
    def positives(self) -> Tensor:
        """[own captions, images]"""
        return on_device(self.pairs.positives[self.pairs.own_captions], self.images.vectors.device)

    @cached_property
    def importance(self) -> Tensor:
        """[all captions]: the factor of each pair's term."""
        return on_device(self.pairs.importance(self.pairs.pair_weights), self.images.vectors.device)

    @cached_property
    def columns(self) -> Tensor:
        """[all captions]: the column of each one's image."""
        return on_device(self.pairs.caption_images, self.images.vectors.device)


class Loss(nn.Module):
    """A loss that each rank computes a share of. The shares add up to what one process would get."""

    def forward(self, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        """This rank's share of the loss, and its shares of the figures to log, among them `loss`."""
        raise NotImplementedError

    def when_collapsed(self, epoch: float) -> float | None:
        """The logged loss if all pairs scored alike, where that is a known trap."""
        return None
