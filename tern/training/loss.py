"""The hinge triplet loss or InfoNCE, over the negatives of all ranks.

Only images travel between ranks. Each rank scores its own captions against all of them, which is its rows of
the step's [captions, images] matrix, and the ranks' losses add up to that of a single process.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tern.data.ragged import Ragged, on_device
from tern.models.scoring import Encoding, score_all, score_pairs
from tern.training.gather import gather

_TEACHER_SHARPNESS, _STUDENT_SHARPNESS, _DISTILLATION_WEIGHT = 2.0, 15.0, 0.5
_NEGLIGIBLE_LOGIT = -1e9  # a row of -inf would have a gradient of NaN


@dataclass(frozen=True, kw_only=True)
class Pairs:
    """Which captions go with which images in one step, on all ranks. Captions follow their images' order."""

    image_ids: np.ndarray  # [images]; an image may come twice
    caption_counts: np.ndarray  # [images]
    region_counts: np.ndarray  # [images]
    rank: int = 0
    ranks: int = 1

    def __len__(self) -> int:
        return len(self.caption_images)

    @cached_property
    def caption_images(self) -> np.ndarray:
        """[captions]: the place of each one's image."""
        return np.repeat(np.arange(len(self.image_ids)), self.caption_counts)

    @property
    def own_images(self) -> slice:
        return slice(*self._cuts[self.rank : self.rank + 2].tolist())

    @property
    def own_captions(self) -> slice:
        return slice(*np.searchsorted(self.caption_images, self._cuts[self.rank : self.rank + 2]).tolist())

    def per_rank(self, counts: np.ndarray) -> list[int]:
        """Add up a count per image over each rank's images."""
        return np.add.reduceat(counts, self._cuts[:-1]).tolist()

    @property
    def _cuts(self) -> np.ndarray:
        return np.arange(self.ranks + 1) * len(self.image_ids) // self.ranks


class Hinges(NamedTuple):
    """This rank's part of a step."""

    loss: Tensor  # the sum of its hinges
    active: Tensor  # how many of them are above zero
    total: Tensor  # how many there are
    distillation: Tensor  # to be added to the loss; 0 unless the model distils


def ranking_loss(
    captions: Encoding,
    own_images: Encoding,
    pairs: Pairs,
    *,
    pooling: str,
    margin: float,
    hardest: bool = True,
    temperature: float | None = None,
    distill: bool = False,
) -> Hinges:
    """Each pair's hinges against the hardest other image and caption, or against all of them.

    With a `temperature` it is InfoNCE: the same, with a soft choice of the hardest, a soft hinge and no margin.
    """
    if temperature is not None:
        hardest, margin = False, 0.0
    device = captions.vectors.device
    images = _gather_images(own_images, pairs)
    owners, image_ids = on_device(pairs.caption_images, device), on_device(pairs.image_ids, device)
    same_image = image_ids[owners[pairs.own_captions], None] == image_ids  # [own captions, images]
    # Under hardest negatives few cells carry gradient, so all are scored without it and those few are scored again.
    with torch.set_grad_enabled(torch.is_grad_enabled() and not hardest):
        scores = score_all(captions, images, pooling)
    if hardest:
        gaps = _hardest_gaps(scores, pairs, owners, same_image, partial(score_pairs, captions, images, pooling=pooling))
    elif temperature is not None:
        gaps = _soft_gaps(scores / temperature, pairs, owners, same_image)
    else:
        gaps = _all_gaps(scores, pairs, owners, same_image)
    hinges = (margin + gaps).relu() if temperature is None else F.softplus(gaps)
    distillation = (
        distillation_loss(score_all(captions, images, "cls"), scores.detach()) if distill else hinges.new_zeros(())
    )
    return Hinges(hinges.sum(), (margin + gaps > 0).sum(), (gaps != -torch.inf).sum(), distillation)


def distillation_loss(cosines: Tensor, scores: Tensor) -> Tensor:
    """How far the single vectors' `cosines` are from ranking each caption's images as `scores` do.

    Both are [captions, images]. The scores are standardised, since their scale grows with a caption's length.
    """
    spread = scores.std(1, correction=0, keepdim=True).clamp(min=1e-6)
    teacher = (_TEACHER_SHARPNESS * scores / spread).log_softmax(1)
    student = (_STUDENT_SHARPNESS * cosines).log_softmax(1)
    return _DISTILLATION_WEIGHT * F.kl_div(student, teacher, reduction="sum", log_target=True)


def _hardest_gaps(
    scores: Tensor, pairs: Pairs, owners: Tensor, same_image: Tensor, rescore: Callable[[tuple[Tensor, Tensor]], Tensor]
) -> Tensor:
    """[2 * own captions]: each hardest negative's score less the pair's own; -inf where there is no negative."""
    captions, images = scores.shape
    scores = scores.masked_fill(same_image, -torch.inf)
    owners = owners[pairs.own_captions]
    each_caption, each_image = (torch.arange(size, device=scores.device) for size in scores.shape)
    rows = torch.cat([each_caption, each_caption, scores.argmax(0)])
    columns = torch.cat([owners, scores.argmax(1), each_image])
    chosen = rescore((rows, columns))
    positive = chosen[:captions]
    negatives = chosen.masked_fill(same_image[rows, columns], -torch.inf)[captions:]
    other_image, own_other_caption = negatives.split([captions, images])
    # Each rank has put up its hardest caption for every image; the hardest of those is the step's.
    other_caption = gather(own_other_caption[None], [1] * pairs.ranks).max(0).values
    return torch.cat([other_image - positive, other_caption.index_select(0, owners) - positive])


def _soft_gaps(logits: Tensor, pairs: Pairs, owners: Tensor, same_image: Tensor) -> Tensor:
    """[2 * own captions]: `_hardest_gaps`, with the log of a sum of exponentials in place of each maximum."""
    owners = owners[pairs.own_captions]
    positive = logits.gather(1, owners[:, None])[:, 0]
    negatives = logits.masked_fill(same_image, _NEGLIGIBLE_LOGIT)
    other_captions = gather(negatives.logsumexp(0, keepdim=True), [1] * pairs.ranks).logsumexp(0)
    return torch.cat([negatives.logsumexp(1) - positive, other_captions.index_select(0, owners) - positive])


def _all_gaps(scores: Tensor, pairs: Pairs, owners: Tensor, same_image: Tensor) -> Tensor:
    """Every negative's score less its pair's own, for the negatives in this rank's rows; -inf for the rest."""
    positive = scores.gather(1, owners[pairs.own_captions, None])  # [own captions, 1]
    negatives = scores.masked_fill(same_image, -torch.inf)
    all_positives = gather(positive, pairs.per_rank(pairs.caption_counts))
    return torch.cat([negatives - positive, negatives.index_select(1, owners) - all_positives.T], dim=1).flatten()


def _gather_images(own: Encoding, pairs: Pairs) -> Encoding:
    if pairs.ranks == 1:
        return own
    vectors = gather(own.vectors, pairs.per_rank(np.ones_like(pairs.image_ids)))
    if own.tokens is None:
        return Encoding(vectors)
    return Encoding(
        vectors, Ragged(gather(own.tokens.values, pairs.per_rank(pairs.region_counts)), pairs.region_counts)
    )
