"""What training asks of a loss, and how it runs one that knows only `forward(scores, positives)`.

Only images travel between ranks. Each rank scores its own captions against all of them, which gives its rows of the
step's [captions, images] matrix.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tern.data.ragged import on_device
from tern.errors import TernError
from tern.models.encoding import Encoding
from tern.models.scorer import Scorer
from tern.training.losses.gather import gather, gather_encoding


@dataclass(frozen=True, kw_only=True)
class Pairs:
    """Which captions go with which images in one step, on all ranks. Captions follow their images' order."""

    image_ids: np.ndarray  # [images]; an image may come twice
    caption_counts: np.ndarray  # [images]
    region_counts: np.ndarray | None = None  # [images], where they are known before the images are encoded
    rank: int = 0
    ranks: int = 1

    def __len__(self) -> int:
        return len(self.caption_images)

    @cached_property
    def caption_images(self) -> np.ndarray:
        """[captions]: the column of each one's image."""
        return np.repeat(np.arange(len(self.image_ids)), self.caption_counts)

    @cached_property
    def positives(self) -> np.ndarray:
        """[captions, images]: True where the caption describes the image."""
        return self.image_ids[self.caption_images, None] == self.image_ids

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
        return np.arange(self.ranks + 1) * len(self.image_ids) // self.ranks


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


class WholeMatrixLoss(Loss):
    """Runs a user's loss. Every rank gives it the whole batch, so it need not know of ranks."""

    def __init__(self, own: Callable[..., Tensor]) -> None:
        super().__init__()
        self.own, self.name = own, getattr(own, "__name__", type(own).__name__)
        self.asks_for = set(inspect.signature(getattr(own, "forward", own)).parameters)

    def forward(self, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        pairs = step.pairs
        scores = gather(step.scores(), pairs.captions_per_rank)
        extras: dict[str, Any] = {"images": step.images, "epoch": step.epoch}
        if "captions" in self.asks_for:
            extras["captions"] = gather_encoding(step.captions, pairs.captions_per_rank)
        extras = {name: extras[name] for name in self.asks_for & extras.keys()}
        loss = self.own(scores, on_device(pairs.positives, scores.device), **extras)
        if not isinstance(loss, Tensor) or loss.ndim or (torch.is_grad_enabled() and not loss.requires_grad):
            raise TernError(f"The loss {self.name} must return one number, as a tensor that has gradients.")
        return loss / pairs.ranks, {"loss": loss / pairs.ranks}
