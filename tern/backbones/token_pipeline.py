"""A pipeline of the `tokenizers` library, in a form that opens at once.

Building SigLIP 2's byte-pair model takes over a second and 330 MB. But such a model only ever joins neighbouring
symbols, so a few texts need only the few tokens that they contain, and the merges between those.
"""

import json
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import tokenizers

from tern.runtime.kept import Facts

_FEW_CHARACTERS = 10_000


def take_apart(description: str) -> Facts:
    """What `TokenPipeline` takes, from the text of a tokenizer.json."""
    steps = json.loads(description) | {"padding": None, "truncation": None}
    model = steps["model"]
    only_joins = model["type"] == "BPE" and not (model["continuing_subword_prefix"] or model["ignore_merges"])
    # An added token outside the vocabulary takes its id from the vocabulary's size.
    if not only_joins or any(added["content"] not in model["vocab"] for added in steps["added_tokens"]):
        return {"steps": steps}
    ids, pairs = model.pop("vocab"), model.pop("merges")
    merges = np.array([(ids[left], ids[right], ids[left + right]) for left, right in pairs], np.int32).reshape(-1, 3)
    joined = set(merges[:, 2].tolist())
    return {
        "steps": steps,
        "ids": ids,
        "symbols": [token for token, number in ids.items() if number not in joined],
        "merges": merges,  # [merges, 3], by rank: the left token, the right one, and what they make
        "longest": max(map(len, ids)),
        "last_id": max(ids.values()),
    }


class TokenPipeline:
    """Threads may share it."""

    def __init__(self, parts: Facts) -> None:
        self.parts = parts

    def encode(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        is_few = "merges" in self.parts and sum(map(len, texts)) <= _FEW_CHARACTERS
        return (self._with_tokens(self._contained(texts)) if is_few else self.whole).encode_batch(texts)

    @cached_property
    def whole(self) -> tokenizers.Tokenizer:
        return self._with_tokens(set(self.parts["ids"])) if "merges" in self.parts else _built(self.parts["steps"])

    @cached_property
    def _speller(self) -> tokenizers.Tokenizer:
        """It stops before the first merge."""
        return self._with_tokens(set(self.parts["symbols"]), with_merges=False)

    def _contained(self, texts: Sequence[str]) -> set[str]:
        """Each token that some neighbouring symbols of a text add up to."""
        runs = (
            "".join(symbols[start:end])
            for symbols in (spelt.tokens for spelt in self._speller.encode_batch(texts))
            for start in range(len(symbols))
            for end in range(start + 1, min(start + self.parts["longest"], len(symbols)) + 1)
        )
        return self.parts["ids"].keys() & runs

    def _with_tokens(self, tokens: set[str], *, with_merges: bool = True) -> tokenizers.Tokenizer:
        steps, ids, merges = self.parts["steps"], self.parts["ids"], self.parts["merges"]
        added = {added["content"] for added in steps["added_tokens"]}
        names = {ids[token]: token for token in tokens | added | ({steps["model"]["unk_token"]} & ids.keys())}
        is_in = np.zeros(self.parts["last_id"] + 1, bool)
        is_in[list(names)] = with_merges
        merges = merges[is_in[merges[:, 2]]]
        pairs = [(names[left], names[right]) for left, right, _ in merges[is_in[merges].all(1)].tolist()]
        vocabulary = {token: number for number, token in names.items()}
        return _built(steps | {"model": steps["model"] | {"vocab": vocabulary, "merges": pairs}})


def _built(steps: Facts) -> tokenizers.Tokenizer:
    pipeline = tokenizers.Tokenizer.from_str(json.dumps(steps))
    pipeline.encode_special_tokens = True  # a caption that spells "[SEP]" is text like any other
    return pipeline
