"""The forward half of a training step: from a batch to its loss."""

from collections.abc import Callable, Sequence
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
    source: TrainingBatches, batch: Batch, loss: Loss, chunk_size: int | None = None, dimensions: Sequence[int] = ()
) -> tuple[Tensor, dict[str, Tensor]]:
    """This rank's share of the loss of a batch from `source`, and its shares of the figures to log.

    A `chunk_size` turns on gradient caching: only the encodings are kept, and once their gradients are known
    each chunk runs again, with the same dropout, for its own backward pass.

    With `dimensions`, the loss is the mean over the whole vectors and these prefixes of them, as in Matryoshka
    Representation Learning (Kusupati et al., NeurIPS 2022).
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
    prefixes = [None, *(size for size in dimensions if size < max(images.widths))]
    steps = [
        Step(captions.prefix(size), images.prefix(size), pairs, term, batch.step / source.steps_an_epoch)
        for size in prefixes
        for term in model.scorer.terms()
    ]
    losses, logged = zip(*map(loss, steps), strict=True)
    total = torch.stack(losses).sum() / len(prefixes)
    sums = {name: torch.stack([own[name] for own in logged]).sum() for name in logged[0]}
    figures = {name: value / len(prefixes if name == "loss" else steps) for name, value in sums.items()}
    if model.architecture.distills:
        with torch.no_grad():
            scores = model.scorer.score(captions, images)
        cosines = (Cosine().score(captions.prefix(size), images.prefix(size)) for size in prefixes)
        distillation = torch.stack([distillation_loss(student, scores) for student in cosines]).mean()
        total, figures["distillation"] = total + distillation, distillation / len(pairs)
    return total, {name: value.detach() for name, value in figures.items()}
