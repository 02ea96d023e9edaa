"""How well captions and images match. Training, evaluation and search all score here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from tern.data.ragged import Ragged, on_device

POOLINGS = ("cls", "MrSw", "MwSr", "Symm", "MrAVGw")

# Tokens a side in one block of cosines. A CPU's block (16 MB) is pooled while it is still in cache;
# a GPU's (1 GB) keeps kernel launches few.
_BLOCK_TOKENS = {"cpu": 2048}
_ACCELERATOR_BLOCK_TOKENS = 16384


@dataclass(frozen=True)
class Encoding:
    """Encoded images or captions. Every vector has unit length."""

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
        assert captions.tokens is not None and images.tokens is not None
        region_blocks = list(_blocks(images.tokens))
        rows = [
            torch.cat([_score_block(words, regions, pooling) for regions in region_blocks], dim=1)
            for words in _blocks(captions.tokens)
        ]
        return torch.cat(rows)


def score_pairs(captions: Encoding, images: Encoding, pairs: tuple[Tensor, Tensor], pooling: str) -> Tensor:
    """[pairs]: `score_all(...)[pairs]`, at the cost of those cells alone."""
    rows, columns = pairs
    with _full_precision(captions.vectors):
        if pooling == "cls":
            left, right = captions.vectors.index_select(0, rows), images.vectors.index_select(0, columns)
            return (left.float() * right.float()).sum(1)
        assert captions.tokens is not None and images.tokens is not None
        words, is_word = _padded_rows(captions.tokens, rows)
        regions, is_region = _padded_rows(images.tokens, columns)
        cosines = words @ regions.mT  # [pairs, words, regions]
        return _pool(
            pooling,
            summed_words=lambda: (cosines.amax(2) * is_word).sum(1),
            summed_regions=lambda: (cosines.amax(1) * is_region).sum(1),
            word_counts=lambda: is_word.sum(1),
        )


def _score_block(words: Ragged, regions: Ragged, pooling: str) -> Tensor:
    cosines = regions.values.float() @ words.values.float().T  # [regions, words], real ones only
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


def _padded_rows(sequences: Ragged, rows: Tensor) -> tuple[Tensor, Tensor]:
    """These sequences as [rows, longest, width], and the mask of their real tokens, [rows, longest]."""
    slots, mask = sequences.padding.slots.index_select(0, rows), sequences.padding.mask.index_select(0, rows)
    return sequences.values.index_select(0, slots.flatten()).unflatten(0, slots.shape).float(), mask


def _blocks(sequences: Ragged) -> Iterator[Ragged]:
    """Runs of whole sequences, about equal in tokens and no longer than a block."""
    tokens = len(sequences.values)
    count = -(-tokens // _BLOCK_TOKENS.get(sequences.values.device.type, _ACCELERATOR_BLOCK_TOKENS))
    cuts = np.unique(np.searchsorted(sequences.starts, np.linspace(0, tokens, count + 1)))
    for start, end in pairwise(cuts):
        yield sequences[start:end]


def _full_precision(like: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)
