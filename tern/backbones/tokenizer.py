"""Captions to token ids."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tern.backbones.pretrained import load_pretrained
from tern.data.ragged import Ragged
from tern.errors import TernError
from tern.runtime.batching import batches_of

log = logging.getLogger(__name__)


def has_words(tokenizer: Any) -> bool:
    """Of no files, transformers makes a tokenizer with only the special tokens."""
    return len(tokenizer) > len(tokenizer.all_special_ids)


def words_by_offsets(
    text: str, word_ids: Sequence[int | None], offsets: Sequence[tuple[int, int]]
) -> Iterator[tuple[int, int, int]]:
    """Each word's start, end and number of tokens, from what a tokenizer says of each token."""
    words: list[list[tuple[int, int]]] = []
    previous = None
    for number, (start, end) in zip(word_ids, offsets, strict=True):
        # Some tokenizers take a whole text for one word, and begin a piece with each space.
        if not words or number != previous or text[start : start + 1].isspace():
            words.append([])
        words[-1].append((start, end))
        previous = number
    return ((word[0][0], word[-1][1], len(word)) for word in words)


class Tokenizer:
    """A Hugging Face tokenizer that gives unpadded ids and knows where its special tokens stand.

    `leading` and `trailing` count those before and after the words. `len` is the size of the vocabulary.
    """

    def __init__(self, name_or_folder: str, max_tokens: int, *, lower_case: bool = False) -> None:
        from transformers import AutoTokenizer  # slow to import

        self.lower_case = lower_case
        self._tokenizer = load_pretrained(AutoTokenizer, name_or_folder, has_words)
        if not has_words(self._tokenizer):
            raise TernError(f"{name_or_folder} has no tokenizer files. Name a text model that has them.")
        self.max_tokens = min(max_tokens, self._tokenizer.model_max_length)
        special = self._tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        self.leading, self.trailing = special.index(0), special[::-1].index(0)

    def __len__(self) -> int:
        return len(self._tokenizer)

    @property
    def mask_id(self) -> int | None:
        """The token that hides a word."""
        mask, unknown = self._tokenizer.mask_token_id, self._tokenizer.unk_token_id
        return unknown if mask is None else mask

    @property
    def pad_id(self) -> int:
        return self._tokenizer.pad_token_id or 0

    def __call__(self, texts: Sequence[str]) -> Ragged:
        """[tokens]: each text's ids, special tokens included, cut to `max_tokens`."""
        parts, truncated = [], 0
        for chunk in batches_of([text.lower() if self.lower_case else text for text in texts], 10_000):
            rows = self._ids(chunk)
            truncated += sum(len(row) > self.max_tokens for row in rows)
            rows = [row if len(row) <= self.max_tokens else self._truncate(row) for row in rows]
            ids = torch.from_numpy(np.fromiter(chain.from_iterable(rows), dtype=np.int64))
            parts.append(Ragged(ids, np.array([len(row) for row in rows])))
        if truncated:
            log.warning("Cut %d of %d texts to the limit of %d tokens.", truncated, len(texts), self.max_tokens)
        return Ragged.cat(parts)

    def words(self, text: str, pieces: int) -> tuple[list[str], np.ndarray]:
        """The words, as typed, that the text's first `pieces` tokens spell, and how many tokens each has."""
        read = text.lower() if self.lower_case else text
        shown = text if len(read) == len(text) else read
        spans = list(self._spans(read, pieces))
        return [shown[start:end].strip() for start, end, _ in spans], np.array([count for *_, count in spans], int)

    def save(self, folder: Path) -> None:
        try:
            self._tokenizer.save_pretrained(folder)
        except Exception as error:  # `tokenizers` reports a full disk as a bare Exception
            raise OSError(f"Cannot write the tokenizer to {folder}: {error}") from error

    def as_json(self) -> str | None:
        """As a tokenizer.json, which neither lower-cases nor cuts texts; None if it needs Python code."""
        return self._tokenizer.backend_tokenizer.to_str() if self._tokenizer.is_fast else None

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        # A caption that spells "[SEP]" is text like any other.
        return self._tokenizer(texts, verbose=False, split_special_tokens=True)["input_ids"]

    def _count(self, text: str) -> int:
        """Of tokens, without the special ones."""
        return len(self._tokenizer.tokenize(text, split_special_tokens=True))

    def _spans(self, text: str, pieces: int) -> Iterator[tuple[int, int, int]]:
        """Each word's start, end and number of tokens."""
        return (self._words_by_offsets if self._tokenizer.is_fast else self._words_by_spaces)(text, pieces)

    def _words_by_offsets(self, text: str, pieces: int) -> Iterator[tuple[int, int, int]]:
        encoded = self._tokenizer(text, verbose=False, split_special_tokens=True, return_offsets_mapping=True)
        own = slice(self.leading, self.leading + pieces)
        return words_by_offsets(text, encoded.word_ids()[own], encoded["offset_mapping"][own])

    def _words_by_spaces(self, text: str, pieces: int) -> Iterator[tuple[int, int, int]]:
        """For a tokenizer without offsets, such as SigLIP 1's. A word has the tokens that it adds."""
        before = 0
        for word in re.finditer(r"\S+", text):
            if before == pieces:
                return
            so_far = min(self._count(text[: word.end()]), pieces)
            if so_far > before:  # SigLIP 1 drops punctuation
                yield *word.span(), so_far - before
                before = so_far

    def _truncate(self, ids: list[int]) -> list[int]:
        return ids[: self.max_tokens - self.trailing] + ids[len(ids) - self.trailing :]
