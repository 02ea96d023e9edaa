"""The contrastive cross-entropy."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tern.training.losses.contract import Loss, Step
from tern.training.losses.gather import gather

_COSINE_TEMPERATURE = 0.05
_NEGLIGIBLE_LOGIT = -1e9  # a row of -inf would have a gradient of NaN


class InfoNCE(Loss):
    """The cross-entropy of each pair among the batch's wrong images, plus that among its wrong captions.

    Scores are divided by `temperature`. By default it is 0.05 for each cosine that a score adds up.
    """

    def __init__(self, temperature: float | None = None) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        logits = step.scores() / (self.temperature or _COSINE_TEMPERATURE * step.scorer.scale)
        columns = step.columns[step.pairs.own_captions]
        positive = logits.gather(1, columns[:, None])[:, 0]
        negatives = logits.masked_fill(step.positives, _NEGLIGIBLE_LOGIT)
        other_captions = gather(negatives.logsumexp(0, keepdim=True), [1] * step.pairs.ranks).logsumexp(0)
        gaps = torch.cat([negatives.logsumexp(1) - positive, other_captions.index_select(0, columns) - positive])
        loss = (step.importance[step.pairs.own_captions].repeat(2) * F.softplus(gaps)).sum()
        return loss, {"loss": loss / len(step.pairs)}
