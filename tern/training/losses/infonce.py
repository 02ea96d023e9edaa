"""Symmetric InfoNCE with in-batch negatives (van den Oord et al., 2018), which is CLIP's loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tern.data.ragged import on_device
from tern.training.losses.base import EncodedBatch, Loss
from tern.training.losses.gather import gather

_COSINE_TEMPERATURE = 0.05
_HARD_NEGATIVE_TEMPERATURE = 0.25  # as a fraction of the temperature
_NEGLIGIBLE_LOGIT = -1e9  # a row of -inf would have a gradient of NaN


class InfoNCE(Loss):
    """The cross-entropy of each pair among the batch's wrong images, plus that among its wrong captions.

    With z = score / temperature, each is log(1 + sum over negatives of exp(z_negative - z_pair)). By default
    `temperature` is 0.05 times `scorer.scale`, the typical number of cosines that a score sums.

    `hard_negative_weight` adds a third such term, in which a pair's only negatives are its image's own wrong texts.
    Those score almost as the right one does, so this term has a lower temperature.
    """

    def __init__(self, temperature: float | None = None, hard_negative_weight: float | None = None) -> None:
        super().__init__()
        self.temperature = temperature
        self.hard_negative_weight = hard_negative_weight

    def forward(self, batch: EncodedBatch) -> tuple[Tensor, dict[str, Tensor]]:
        logits = batch.scores() / (self.temperature or _COSINE_TEMPERATURE * batch.scorer.scale)
        local = batch.pairs.local_captions
        columns = batch.columns[local]
        positive = logits.gather(1, columns[:, None])[:, 0]  # [local captions]
        negatives = logits.masked_fill(batch.positives, _NEGLIGIBLE_LOGIT)
        wrong_images = negatives.logsumexp(1)  # [local captions]
        wrong_captions = gather(negatives.logsumexp(0, keepdim=True), [1] * batch.pairs.ranks).logsumexp(0)  # [images]
        gaps = torch.cat([wrong_images - positive, wrong_captions.index_select(0, columns) - positive])
        loss = (batch.importance[local].repeat(2) * F.softplus(gaps)).sum()
        if self.hard_negative_weight:
            # An image's own texts are all on one rank, so nothing is gathered.
            is_wrong = on_device(batch.pairs.pair_weights[local] == 0, logits.device)
            is_own_negative = (columns[:, None] == columns) & is_wrong  # [local captions, local captions]
            own_gaps = (positive - positive[:, None]) / _HARD_NEGATIVE_TEMPERATURE
            hard_gaps = own_gaps.masked_fill(~is_own_negative, _NEGLIGIBLE_LOGIT).logsumexp(1)
            loss = loss + self.hard_negative_weight * (batch.importance[local] * F.softplus(hard_gaps)).sum()
        return loss, {"loss": loss / len(batch.pairs)}
