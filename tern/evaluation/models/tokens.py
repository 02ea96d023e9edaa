"""Late-interaction scores of the word and region vectors in a file of embeddings, by the scorers that runs use."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from tern.data.ragged import Ragged
from tern.data.relation import first_occurrences
from tern.data.scores import Scores
from tern.models.encoding import Encoding
from tern.models.formulas import token_scorer
from tern.models.inference import score_among
from tern.runtime.devices import default_device
from tern.runtime.tf32 import without_tf32


class TokenEmbeddings(NamedTuple):
    """The regions of a file's images, or the words of its captions."""

    tokens: np.ndarray  # [tokens, width], one item after another
    counts: np.ndarray  # [items in the file]: each item's number of tokens
    rows: np.ndarray  # [items]: the file's row of each evaluated item
    vectors: np.ndarray | None  # [items, width], where the pooling uses single vectors too

    def encoding(self) -> Encoding:
        """The encoding of the evaluated items. Its single vectors are placeholders if the pooling uses none."""
        tokens = Ragged(torch.from_numpy(self.tokens), self.counts)
        if not np.array_equal(self.rows, np.arange(len(tokens))):
            tokens = tokens[self.rows]
        vectors = torch.zeros(len(tokens), 1) if self.vectors is None else torch.from_numpy(self.vectors)
        return Encoding(vectors, tokens)


class TokenScores(Scores):
    """[captions, images]: each pair's word-region cosines, pooled as `pooling` says."""

    def __init__(self, captions: TokenEmbeddings, images: TokenEmbeddings, pooling: str, floor_regions: bool) -> None:
        self.scorer = token_scorer(pooling, floor_regions)
        self.device = default_device()
        self.captions = captions.encoding()
        self.images = images.encoding().to(self.device)
        self.shape = len(self.captions), len(self.images)
        self.originals = first_occurrences(_digests(self.captions))

    @torch.no_grad()
    def cells(self, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        images = self.images if columns is None else self.images[columns]
        with without_tf32():
            return self.scorer.score(self.captions[rows].to(self.device), images).cpu().numpy()


@torch.no_grad()
def score_images(images: TokenEmbeddings, pooling: str) -> np.ndarray:
    """[query images, images]"""
    with without_tf32():
        return score_among(token_scorer(pooling, False), images.encoding().to(default_device()))


def _digests(captions: Encoding) -> Iterator[bytes]:
    """A hash of each caption's words and vector."""
    assert captions.tokens is not None
    for words, vector in zip(captions.tokens.to_bytes(), captions.vectors.numpy(), strict=True):
        yield hashlib.blake2b(words + vector.tobytes()).digest()
