"""The forward half of a training step: from a batch to its loss."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.inputs import encode_images, encode_texts
from tern.models.scorer import Cosine
from tern.runtime.batching import batches_of
from tern.training.batch import Batch
from tern.training.losses.base import EncodedBatch, Loss
from tern.training.losses.distillation import distillation_loss
from tern.training.losses.gather import gather_encoding


def batch_loss(
    model: DualEncoder,
    batch: Batch,
    loss: Loss,
    chunk_size: int | None = None,
    dimensions: Sequence[int] = (),
    epoch: float = 0.0,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The batch's loss and the figures to log. Summed over the ranks, they give the whole batch's values.

    Args:
        chunk_size: turns on gradient caching; see `_encode_in_chunks`.
        dimensions: makes the loss the mean over the whole vectors and these prefixes of them, as in Matryoshka
            Representation Learning (Kusupati et al., NeurIPS 2022).
        epoch: the fractional number of epochs so far, for a loss that has a schedule.
    """
    pairs = batch.pairs
    local_images = _encode_in_chunks(partial(encode_images, model), batch.images, chunk_size, model.device)
    captions = _encode_in_chunks(partial(encode_texts, model), batch.texts, chunk_size, model.device)
    images = gather_encoding(local_images, pairs.images_per_rank, pairs.region_counts)

    # The loss is summed over the scorer's terms, and averaged over the prefixes.
    prefixes = [None, *(size for size in dimensions if size < max(images.widths))]
    results = [
        loss(EncodedBatch(captions.prefix(size), images.prefix(size), pairs, term, epoch))
        for size in prefixes
        for term in model.scorer.terms()
    ]
    total = torch.stack([value for value, _ in results]).sum() / len(prefixes)
    figures = {}
    for name in results[0][1]:
        summed = torch.stack([logged[name] for _, logged in results]).sum()
        figures[name] = summed / (len(prefixes) if name == "loss" else len(results))

    if model.distills:
        with torch.no_grad():
            teacher = model.scorer.score(captions, images)
        students = [Cosine().score(captions.prefix(size), images.prefix(size)) for size in prefixes]
        distillation = torch.stack([distillation_loss(student, teacher) for student in students]).mean()
        total = total + distillation
        figures["distillation"] = distillation / len(pairs)
    return total, {name: value.detach() for name, value in figures.items()}


def _encode_in_chunks(
    encode: Callable[[Any], Encoding], inputs: Any, chunk_size: int | None, device: torch.device
) -> Encoding:
    """Gradient caching (GradCache; Gao et al., 2021): only the encodings are kept, and once their gradients are known
    each chunk runs again, with the same dropout, for its backward pass. Inputs that fit one chunk run only once."""
    if chunk_size is None or len(inputs) <= chunk_size:
        return encode(inputs)
    marker = torch.empty(0, device=device)  # makes `checkpoint` save and restore this device's random state

    def encode_chunk(chunk: Any, _: Tensor) -> Encoding:
        return encode(chunk)

    chunks = batches_of(inputs, chunk_size)
    return Encoding.cat([checkpoint(encode_chunk, chunk, marker, use_reentrant=False) for chunk in chunks])
