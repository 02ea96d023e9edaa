"""Similarity functions: the base class `Scorer`, the cosine, and the base class for late interaction, `Pooling`.

Training, evaluation and search all turn embeddings into scores through a `Scorer`.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tern.data.ragged import Ragged
from tern.errors import TernError
from tern.models.encoding import Encoding
from tern.runtime.targets import Recordable

# Words, and regions, in one block of cosines. A CPU's block (16 MB) is pooled while it is still in cache;
# a GPU's (1 GB) keeps kernel launches few.
_BLOCK_TOKENS = {"cpu": 2048}
_ACCELERATOR_BLOCK_TOKENS = 16384
_ALIGNMENT = 32  # see `_aligned`


class Scorer(Recordable, nn.Module):
    """Scores captions against images. A subclass sets `uses_vectors` and `uses_tokens`, and writes `forward`."""

    uses_vectors: bool  # whether it reads, and so trains, `Encoding.vectors`
    uses_tokens: bool  # whether it reads `Encoding.tokens`
    scale = 1.0  # about how many cosines a score adds up. InfoNCE's default temperature grows with it

    def forward(self, captions: Encoding, images: Encoding) -> Tensor:
        """[captions, images], higher for a better match. A score must depend on its own pair alone."""
        raise NotImplementedError

    def forward_pairs(self, captions: Encoding, images: Encoding, rows: Tensor, columns: Tensor) -> Tensor:
        """[pairs]: `forward(...)[rows, columns]`. The hinge loss differentiates only this, so it should be fast."""
        return self(captions, images).flatten().index_select(0, rows * len(images) + columns)

    def score(self, captions: Encoding, images: Encoding, pairs: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """All scores, or those of some `pairs`, in fp32 whatever the inputs are, so that near scores do not tie."""
        if captions.widths != images.widths:
            raise TernError(
                f"The towers must end in the same width, but texts have {captions.widths} and images {images.widths}."
            )
        with torch.autocast("cpu" if images.vectors.is_meta else images.vectors.device.type, enabled=False):
            captions, images = captions.map(Tensor.float), images.map(Tensor.float)
            scores = self.forward_pairs(captions, images, *pairs) if pairs else self(captions, images)
        wanted = pairs[0].shape if pairs else (len(captions), len(images))
        if scores.shape != wanted:
            raise TernError(f"{type(self).__name__} gave scores of shape {list(scores.shape)}, not {list(wanted)}.")
        return scores

    def single_vectors(self, encoding: Encoding) -> Tensor:
        """[items, width]: the vectors that an index searches. If `vectors` are not trained, use the mean token."""
        if self.uses_vectors or encoding.tokens is None:
            return encoding.vectors
        return F.normalize(encoding.tokens.sum(), dim=1)

    def score_images(self, queries: Encoding, images: Encoding) -> Tensor:
        """[query images, images], on the scale of a cosine."""
        return self.single_vectors(queries) @ self.single_vectors(images).T

    def terms(self) -> list["Scorer"]:
        """The scorers that training applies the loss to, one by one."""
        return [self]


class Cosine(Scorer):
    """TERN's score: the cosine of the caption's vector and the image's."""

    pooling = "cls"  # its name among the values of `model.pooling`
    uses_vectors = True
    uses_tokens = False

    def forward(self, captions: Encoding, images: Encoding) -> Tensor:
        return captions.vectors @ images.vectors.T

    def forward_pairs(self, captions: Encoding, images: Encoding, rows: Tensor, columns: Tensor) -> Tensor:
        return (captions.vectors.index_select(0, rows) * images.vectors.index_select(0, columns)).sum(1)


class SingleVectorCosine(Scorer):
    """The score by which an index shortlists for another `scorer`: the cosine of that one's `single_vectors`."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer
        self.uses_vectors = scorer.uses_vectors
        self.uses_tokens = scorer.uses_tokens

    def forward(self, captions: Encoding, images: Encoding) -> Tensor:
        return self.single_vectors(captions) @ self.single_vectors(images).T

    def single_vectors(self, encoding: Encoding) -> Tensor:
        return self.scorer.single_vectors(encoding)


class Pooling(Scorer):
    """Late interaction: a score made from the cosine of every word with every region. A subclass writes `pool`.

    The cosines are computed block by block, so memory stays small however many pairs are scored.
    """

    uses_vectors = False
    uses_tokens = True

    def pool(self, cosines: Tensor, is_word: Tensor, is_region: Tensor) -> Tensor:
        """[..., words, regions] -> [...]. The masks, [..., words, 1] and [..., 1, regions], are False for padding."""
        raise NotImplementedError

    def forward(self, captions: Encoding, images: Encoding) -> Tensor:
        assert captions.tokens is not None and images.tokens is not None
        region_blocks = list(_blocks(images.tokens))
        scores = captions.vectors.new_empty(len(captions), len(images))
        # Without gradients the blocks reuse one buffer: fresh ones, among small allocations, fragment the heap.
        buffer = None if torch.is_grad_enabled() else scores.new_empty(0)
        for rows, words in _blocks(captions.tokens):
            aligned = _aligned(words.values).T
            for columns, regions in region_blocks:
                out = None if buffer is None else buffer.resize_(len(regions.values), aligned.shape[1])
                cosines = torch.mm(regions.values, aligned, out=out)[:, : len(words.values)]
                scores[rows, columns] = self._pool_block(cosines, words, regions)
        return scores

    def forward_pairs(self, captions: Encoding, images: Encoding, rows: Tensor, columns: Tensor) -> Tensor:
        assert captions.tokens is not None and images.tokens is not None
        return self._pool_pairs(PairTokens.of(captions.tokens, rows), PairTokens.of(images.tokens, columns))

    def _pool_block(self, cosines: Tensor, words: Ragged, regions: Ragged) -> Tensor:
        """[regions, words] -> [captions, images]"""
        padded = words.padding.pad(regions.padding.pad(cosines).permute(2, 0, 1)).transpose(1, 2)
        return self._checked_pool(padded, words.padding.mask[:, None, :, None], regions.padding.mask[None, :, None])

    def _pool_pairs(self, words: "PairTokens", regions: "PairTokens") -> Tensor:
        """[pairs]"""
        return self._checked_pool(words.padded() @ regions.padded().mT, words.mask[:, :, None], regions.mask[:, None])

    def _checked_pool(self, cosines: Tensor, is_word: Tensor, is_region: Tensor) -> Tensor:
        scores = self.pool(cosines, is_word, is_region)
        if scores.shape != cosines.shape[:-2]:
            shapes = f"{list(cosines.shape)} to {list(cosines.shape[:-2])}, not to {list(scores.shape)}"
            raise TernError(f"{type(self).__name__}.pool must reduce cosines of shape {shapes}.")
        return scores


class PairTokens(NamedTuple):
    """The words, or the regions, of some caption-image pairs."""

    values: Tensor  # [tokens, width], of all sequences
    slots: Tensor  # [pairs, longest]: the rows of `values` in each pair's sequence
    mask: Tensor  # [pairs, longest]: False for padding

    @staticmethod
    def of(sequences: Ragged, rows: Tensor) -> "PairTokens":
        slots, mask, _ = sequences.padding
        return PairTokens(sequences.values, slots.index_select(0, rows), mask.index_select(0, rows))

    def padded(self) -> Tensor:
        """[pairs, longest, width]"""
        return self.values.index_select(0, self.slots.flatten()).unflatten(0, self.slots.shape)


def _aligned(vectors: Tensor) -> Tensor:
    """Pad a large matrix with zero rows to a multiple of `_ALIGNMENT`: an unaligned product can take a third longer."""
    return F.pad(vectors, (0, 0, 0, -len(vectors) % _ALIGNMENT)) if len(vectors) > 4 * _ALIGNMENT else vectors


def _blocks(sequences: Ragged) -> Iterator[tuple[slice, Ragged]]:
    """Cut a batch between its sequences, into blocks of about equal numbers of tokens."""
    tokens = len(sequences.values)
    count = math.ceil(tokens / _BLOCK_TOKENS.get(sequences.values.device.type, _ACCELERATOR_BLOCK_TOKENS))
    cuts = np.unique(np.searchsorted(sequences.starts, np.linspace(0, tokens, count + 1)))
    for start, end in pairwise(cuts.tolist()):
        yield slice(start, end), sequences[start:end]
