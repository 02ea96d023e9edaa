"""A pretrained tokenizer that transformers reads once, and that later commands take from the cache without it."""

from collections.abc import Iterator, Sequence
from functools import partial

from tern.backbones.model_files import TOKENIZER_FILES
from tern.backbones.pretrained import kept_about
from tern.backbones.token_pipeline import TokenPipeline, take_apart
from tern.backbones.tokenizer import Tokenizer, words_by_offsets
from tern.runtime.kept import Facts

_PROBES = ["A red dog,  2 cats & <eos> [SEP]!", " Ünïcode 漢字 🐕\n"]


class KeptTokenizer(Tokenizer):
    def __init__(self, facts: Facts, max_tokens: int, *, lower_case: bool) -> None:
        self._facts, self._pipeline, self.lower_case = facts, TokenPipeline(facts), lower_case
        self.max_tokens = min(max_tokens, facts["max_tokens"])
        self.leading, self.trailing = facts["leading"], facts["trailing"]

    def __len__(self) -> int:
        return self._facts["size"]

    @property
    def mask_id(self) -> int | None:
        return self._facts["mask_id"]

    @property
    def pad_id(self) -> int:
        return self._facts["pad_id"]

    def as_json(self) -> str:
        return self._pipeline.whole.to_str()

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoded.ids for encoded in self._pipeline.encode(texts)]

    def _spans(self, text: str, pieces: int) -> Iterator[tuple[int, int, int]]:
        (encoded,), own = self._pipeline.encode([text]), slice(self.leading, self.leading + pieces)
        return words_by_offsets(text, encoded.word_ids[own], encoded.offsets[own])


def open_tokenizer(name: str, max_tokens: int, *, lower_case: bool) -> Tokenizer:
    """A tokenizer that needs Python code of transformers', as SigLIP 1's does, cannot be kept."""
    if facts := kept_about(name, "tokenizer", ("config.json", *TOKENIZER_FILES), partial(_read, name)):
        return KeptTokenizer(facts, max_tokens, lower_case=lower_case)
    return Tokenizer(name, max_tokens, lower_case=lower_case)


def _read(name: str) -> Facts:
    own = Tokenizer(name, max_tokens=2**31)
    if (description := own.as_json()) is None:
        return {}
    facts = take_apart(description) | {"size": len(own), "mask_id": own.mask_id, "pad_id": own.pad_id}
    facts |= {"max_tokens": own.max_tokens, "leading": own.leading, "trailing": own.trailing}
    return facts if KeptTokenizer(facts, own.max_tokens, lower_case=False)._ids(_PROBES) == own._ids(_PROBES) else {}
