"""Scores a file's words and regions as a run's are scored."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch

from tern.data.ragged import Ragged
from tern.data.relation import first_occurrences
from tern.data.scores import Scores
from tern.models.encoding import Encoding
from tern.models.formulas import token_scorer
from tern.models.inference import score_among
from tern.runtime.devices import default_device, tf32


class Side(NamedTuple):
    """A file's images or its captions."""

    tokens: np.ndarray  # [tokens, width]
    counts: np.ndarray  # [items in the file]
    rows: np.ndarray  # [items]: those that are evaluated
    vectors: np.ndarray | None  # [items, width], where the pooling uses them

    def encoding(self) -> Encoding:
        tokens = Ragged(torch.from_numpy(self.tokens), self.counts)
        tokens = tokens if np.array_equal(self.rows, np.arange(len(tokens))) else tokens[self.rows]
        return Encoding(torch.zeros(len(tokens), 1) if self.vectors is None else torch.from_numpy(self.vectors), tokens)


class TokenScores(Scores):
    def __init__(self, captions: Side, images: Side, pooling: str, floor_regions: bool) -> None:
        self.scorer, self.device = token_scorer(pooling, floor_regions), default_device()
        self.captions, self.images = captions.encoding(), images.encoding().to(self.device)
        self.shape, words = (len(self.captions), len(self.images)), self.captions.tokens
        assert words is not None
        each = zip(np.split(words.values.numpy(), words.starts[1:]), self.captions.vectors.numpy(), strict=True)
        inputs = (tokens.tobytes() + vector.tobytes() for tokens, vector in each)
        self.originals = first_occurrences(hashlib.blake2b(own).digest() for own in inputs)

    @torch.no_grad()
    def cells(self, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        images = self.images if columns is None else self.images[columns]
        with tf32(False):
            return self.scorer.score(self.captions[rows].to(self.device), images).cpu().numpy()


@torch.no_grad()
def score_images(images: Side, pooling: str) -> np.ndarray:
    """[query images, images]"""
    with tf32(False):
        return score_among(token_scorer(pooling, False), images.encoding().to(default_device()))
