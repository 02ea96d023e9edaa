"""The papers' triplet loss."""

import numpy as np
import torch
from torch import Tensor

from tern.training.losses.contract import Loss, Step
from tern.training.losses.gather import gather


class HingeLoss(Loss):
    """Each pair should outscore, by `margin`, the hardest other image and the hardest other caption in the batch.

    For the first `warmup_epochs` the hinges against all negatives are summed instead, which guards against collapse.
    """

    def __init__(self, margin: float = 0.2, warmup_epochs: float = 0.0) -> None:
        super().__init__()
        self.margin, self.warmup_epochs = margin, warmup_epochs

    def forward(self, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        pairs, hardest = step.pairs, step.epoch >= self.warmup_epochs
        gaps, importance = _hardest_gaps(step) if hardest else _all_gaps(step)
        hinges = importance * (self.margin + gaps).relu()
        negatives, is_term = ~pairs.positives, pairs.pair_weights > 0
        count = 2 * len(pairs) if hardest else (negatives.sum(1) + negatives.sum(0)[pairs.caption_images]) @ is_term
        loss = hinges.sum()
        return loss, {"loss": loss / len(pairs), "active_hinges": (hinges > 0).sum() / int(np.maximum(count, 1))}

    def when_collapsed(self, epoch: float) -> float | None:
        return 2 * self.margin if epoch >= self.warmup_epochs else None


def _hardest_gaps(step: Step) -> tuple[Tensor, Tensor]:
    """Each hardest negative's score less the pair's own, -inf where there is none; and that pair's importance.
    Both are [2 * own captions].

    Few cells carry gradient, so all are scored without it and only those few are scored again with it.
    """
    with torch.no_grad():
        scores = step.scores().masked_fill(step.positives, -torch.inf)
    (captions, images), own_columns = scores.shape, step.columns[step.pairs.own_captions]
    each_caption, each_image = (torch.arange(size, device=scores.device) for size in scores.shape)
    rows = torch.cat([each_caption, each_caption, scores.argmax(0)])
    columns = torch.cat([own_columns, scores.argmax(1), each_image])
    chosen = step.scorer.score(step.captions, step.images, (rows, columns))
    positive = chosen[:captions]
    negatives = chosen.masked_fill(step.positives[rows, columns], -torch.inf)[captions:]
    other_image, own_other_caption = negatives.split([captions, images])
    # Each rank has put up its hardest caption for every image; the hardest of those is the step's.
    other_caption = gather(own_other_caption[None], [1] * step.pairs.ranks).max(0).values
    gaps = torch.cat([other_image - positive, other_caption.index_select(0, own_columns) - positive])
    return gaps, step.importance[step.pairs.own_captions].repeat(2)


def _all_gaps(step: Step) -> tuple[Tensor, Tensor]:
    """Every negative's score less its pair's own, for the negatives in this rank's rows, and -inf for the rest; and
    that pair's importance. Both are [own captions, images + all captions]."""
    scores = step.scores()
    positive = scores.gather(1, step.columns[step.pairs.own_captions, None])  # [own captions, 1]
    negatives = scores.masked_fill(step.positives, -torch.inf)
    all_positives = gather(positive, step.pairs.captions_per_rank)
    gaps = torch.cat([negatives - positive, negatives.index_select(1, step.columns) - all_positives.T], dim=1)
    by_row = step.importance[step.pairs.own_captions, None].expand_as(scores)
    return gaps, torch.cat([by_row, step.importance.expand(len(scores), -1)], dim=1)
