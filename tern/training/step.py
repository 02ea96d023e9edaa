"""The forward half of a training step: from a batch to its loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tern.models.encoding import Encoding
from tern.models.scorer import Cosine
from tern.runtime.batching import batches_of
from tern.training.batches import Batch, TrainingBatches
from tern.training.losses.contract import Loss, Step
from tern.training.losses.distillation import distillation_loss
from tern.training.losses.gather import gather_encoding


def batch_loss(
    source: TrainingBatches, batch: Batch, loss: Loss, chunk_size: int | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """This rank's share of the loss of a batch from `source`, and its shares of the figures to log.

    A `chunk_size` turns on gradient caching: only the encodings are kept, and once their gradients are known
    each chunk runs again, with the same dropout, for its own backward pass.
    """
    model, pairs = source.model, batch.pairs

    def encode(tower: Callable[[Any], Encoding], inputs: Any) -> Encoding:
        if chunk_size is None:
            return tower(inputs)
        marker = torch.empty(0, device=model.device)  # `checkpoint` keeps the random state of its tensors' devices
        chunks = batches_of(inputs, chunk_size)
        return Encoding.cat([checkpoint(lambda x, _: tower(x), x, marker, use_reentrant=False) for x in chunks])

    own_images, captions = encode(source.images.encode, batch.images), encode(source.texts.encode, batch.texts)
    images = gather_encoding(own_images, pairs.images_per_rank, pairs.region_counts)
    steps = [Step(captions, images, pairs, term, batch.step / source.steps_an_epoch) for term in model.scorer.terms()]
    losses, logged = zip(*map(loss, steps), strict=True)
    total = torch.stack(losses).sum()
    sums = {name: torch.stack([own[name] for own in logged]).sum() for name in logged[0]}
    figures = {name: value if name == "loss" else value / len(steps) for name, value in sums.items()}
    if model.architecture.distills:
        with torch.no_grad():
            scores = model.scorer.score(captions, images)
        distillation = distillation_loss(Cosine().score(captions, images), scores)
        total, figures["distillation"] = total + distillation, distillation / len(pairs)
    return total, {name: value.detach() for name, value in figures.items()}
