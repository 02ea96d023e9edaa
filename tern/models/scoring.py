"""How well captions and images match. Training, evaluation and search all score here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tern.data.ragged import Ragged, on_device
from tern.models.known_cosines import with_gradient

# Tokens a side in one block of cosines. A CPU's block (16 MB) is pooled while it is still in cache;
# a GPU's (1 GB) keeps kernel launches few.
_BLOCK_TOKENS = {"cpu": 2048}
_ACCELERATOR_BLOCK_TOKENS = 16384
_ALIGNMENT = 32


@dataclass(frozen=True)
class Encoding:
    """Encoded images or captions. Every vector has unit length, but for "fused" words: theirs is their weight."""

    vectors: Tensor  # [items, width]: the output at position 0
    tokens: Ragged | None = None  # [regions or words, width]; TERAN only

    @staticmethod
    def cat(parts: Sequence["Encoding"]) -> "Encoding":
        tokens = [part.tokens for part in parts if part.tokens is not None]
        return Encoding(torch.cat([part.vectors for part in parts]), Ragged.cat(tokens) if tokens else None)

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, rows: slice) -> "Encoding":
        return Encoding(self.vectors[rows], None if self.tokens is None else self.tokens[rows])

    def to(self, device: torch.device) -> "Encoding":
        tokens = None if self.tokens is None else self.tokens.with_values(self.tokens.values.to(device))
        return Encoding(self.vectors.to(device), tokens)


def score_all(captions: Encoding, images: Encoding, pooling: str) -> Tensor:
    """[captions, images], in fp32 whatever the inputs are, so that near scores do not tie."""
    with _full_precision(captions.vectors):
        if pooling == "cls":
            return captions.vectors.float() @ images.vectors.float().T
        if pooling == "fused":
            return score_all(captions, images, "cls") + score_all(captions, images, "MrSw")
        assert captions.tokens is not None and images.tokens is not None
        region_blocks = list(_blocks(images.tokens))
        scores = captions.vectors.new_empty(len(captions), len(images), dtype=torch.float32)
        # Without gradients the blocks share a buffer: fresh ones, among small allocations, fragment the heap.
        buffer = None if torch.is_grad_enabled() else scores.new_empty(0)
        for rows, words in _blocks(captions.tokens):
            aligned = _aligned(words.values.float()).T
            for columns, regions in region_blocks:
                out = None if buffer is None else buffer.resize_(len(regions.values), aligned.shape[1])
                cosines = torch.mm(regions.values.float(), aligned, out=out)
                scores[rows, columns] = _pool_block(cosines, words, regions, pooling)
        return scores


def score_pairs(captions: Encoding, images: Encoding, pairs: tuple[Tensor, Tensor], pooling: str) -> Tensor:
    """[pairs]: `score_all(...)[pairs]`, at the cost of those cells alone."""
    rows, columns = pairs
    with _full_precision(captions.vectors):
        if pooling == "cls":
            left, right = captions.vectors.index_select(0, rows), images.vectors.index_select(0, columns)
            return (left.float() * right.float()).sum(1)
        assert captions.tokens is not None and images.tokens is not None
        words, regions = _Rows.of(captions.tokens, rows), _Rows.of(images.tokens, columns)
        with torch.no_grad():
            cosines = words.padded() @ regions.padded().mT  # [pairs, words, regions]
        return _pool(
            pooling,
            summed_words=lambda: _pair_maxsim(cosines, regions, words),
            summed_regions=lambda: _pair_maxsim(cosines.mT, words, regions),
            word_counts=lambda: words.mask.sum(1),
        )


class _Rows(NamedTuple):
    """One side of some pairs."""

    values: Tensor  # [tokens, width], of all sequences
    slots: Tensor  # [pairs, longest]: the tokens of each pair's sequence
    mask: Tensor  # [pairs, longest]: True where a slot is real

    @staticmethod
    def of(sequences: Ragged, rows: Tensor) -> "_Rows":
        slots, mask, _ = sequences.padding
        return _Rows(sequences.values.float(), slots.index_select(0, rows), mask.index_select(0, rows))

    def padded(self) -> Tensor:
        return self.values.index_select(0, self.slots.flatten()).unflatten(0, self.slots.shape)


def _pair_maxsim(cosines: Tensor, maxed: _Rows, summed: _Rows) -> Tensor:
    """[pairs, summed tokens, maxed tokens] -> [pairs]. Only the winning cosines are differentiated."""
    best, winners = cosines.max(2)
    best = with_gradient(best, summed.values, summed.slots, maxed.values, maxed.slots.gather(1, winners))
    return (best * summed.mask).sum(1)


def _aligned(vectors: Tensor) -> Tensor:
    """With rows of zeros up to a round number: a product with an odd number of columns can take a third longer."""
    return F.pad(vectors, (0, 0, 0, -len(vectors) % _ALIGNMENT)) if len(vectors) > 4 * _ALIGNMENT else vectors


def _pool_block(cosines: Tensor, words: Ragged, regions: Ragged, pooling: str) -> Tensor:
    """[regions, words and their alignment] -> [captions, images]"""
    cosines = cosines[:, : len(words.values)]
    return _pool(
        pooling,
        summed_words=lambda: _maxsim(cosines, regions, words),
        summed_regions=lambda: _maxsim(cosines.T, words, regions).T,
        word_counts=lambda: on_device(words.lengths, cosines.device)[:, None],
    )


def _maxsim(cosines: Tensor, maxed: Ragged, summed: Ragged) -> Tensor:
    """[maxed tokens, summed tokens] -> [summed sequences, maxed sequences]"""
    return summed.with_values(maxed.padding.pad(cosines).amax(1).T.contiguous()).sum()


def _pool(
    pooling: str,
    *,
    summed_words: Callable[[], Tensor],
    summed_regions: Callable[[], Tensor],
    word_counts: Callable[[], Tensor],
) -> Tensor:
    """Each pooling, from the sum of the words' best cosines and the sum of the regions' best."""
    match pooling:
        case "MrSw":
            return summed_words()
        case "MwSr":
            return summed_regions()
        case "Symm":
            return summed_words() + summed_regions()
        case "MrAVGw":
            return summed_words() / word_counts()
    raise ValueError(f"unknown pooling {pooling!r}")


def _blocks(sequences: Ragged) -> Iterator[tuple[slice, Ragged]]:
    """Runs of whole sequences, about equal in tokens and no longer than a block."""
    tokens = len(sequences.values)
    count = -(-tokens // _BLOCK_TOKENS.get(sequences.values.device.type, _ACCELERATOR_BLOCK_TOKENS))
    cuts = np.unique(np.searchsorted(sequences.starts, np.linspace(0, tokens, count + 1)))
    for start, end in pairwise(cuts.tolist()):
        yield slice(start, end), sequences[start:end]


def _full_precision(like: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)
