"""A tokenizer.json that does all that tern does to a text, so that an application needs no settings."""

import json

import tokenizers
from tokenizers import Regex, normalizers

from tern.backbones.tokenizer import Tokenizer

_FINAL_SIGMA = Regex(r"(?<=\p{Cased})Σ(?!\p{Cased})")  # which Python lower-cases to ς, and `tokenizers` to σ  # noqa: RUF003


def standalone_tokenizer(tokenizer: Tokenizer) -> tokenizers.Tokenizer | None:
    """None for one that needs Python code."""
    if (description := tokenizer.as_json()) is None:
        return None
    steps, model = json.loads(description), tokenizers.Tokenizer.from_str(description).model
    # A caption that spells "[SEP]" is text like any other. The file has no setting for that, so it forgets such tokens.
    steps["added_tokens"] = [
        added for added in steps["added_tokens"] if not added["special"] or model.token_to_id(added["content"]) is None
    ]
    own = tokenizers.Tokenizer.from_str(json.dumps(steps))
    if tokenizer.lower_case:
        lowering = [normalizers.Replace(_FINAL_SIGMA, "ς"), normalizers.Lowercase()]
        own.normalizer = normalizers.Sequence([*lowering, own.normalizer] if own.normalizer else lowering)
    own.no_padding()
    own.enable_truncation(tokenizer.max_tokens)
    return own
