"""The text half of an open_clip model, with its tokenizer."""

import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from tern.backbones.frozen import fingerprint, leave_out_frozen, recognise_by
from tern.backbones.open_clip_model import load_open_clip, opening, shared_width
from tern.backbones.text import TextBackbone
from tern.backbones.tokenizer import Tokenizer, has_words
from tern.data.ragged import Ragged, on_device
from tern.errors import TernError


class OpenClipTokenizer(Tokenizer):
    """open_clip's own, which cleans a text as the model's training did."""

    def __init__(self, name: str) -> None:
        with opening(name) as (open_clip, source):
            self._own = own = open_clip.get_tokenizer(source)
        self._is_built_in = isinstance(own, open_clip.SimpleTokenizer)
        if not self._is_built_in:
            if not isinstance(own, open_clip.tokenizer.HFTokenizer) or own.tokenizer_mode:
                raise TernError(f"{name} has neither CLIP's tokenizer nor a plain Hugging Face one. Choose another.")
            if not has_words(own.tokenizer):
                raise TernError(f"{name} has no tokenizer files. Put them beside its open_clip_config.json.")
            own.tokenizer.split_special_tokens = True  # a caption that spells "[SEP]" is text like any other
            own.tokenizer.model_max_length = int(1e30)  # or it would warn of texts that are yet to be cut
        self.lower_case, self.max_tokens = False, own.context_length
        word, whole = own.encode("a"), own.encode("a", add_special_tokens=True)
        self.leading = whole.index(word[0])
        self.trailing = len(whole) - len(word) - self.leading

    def __len__(self) -> int:
        return self._own.vocab_size

    @property
    def mask_id(self) -> None:
        return None

    @property
    def pad_id(self) -> int:
        return self._own.pad_token_id or 0

    def as_json(self) -> None:
        return None

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        if self._is_built_in:
            texts = [re.sub("(?i)<(?=(start|end)_of_text>)", "< ", text) for text in texts]
        return [self._own.encode(text, add_special_tokens=True) for text in texts]

    def _count(self, text: str) -> int:
        return len(self._ids([text])[0]) - self.leading - self.trailing

    def _spans(self, text: str, pieces: int) -> Iterator[tuple[int, int, int]]:
        return self._words_by_spaces(text, pieces)


class OpenClipText(TextBackbone):
    """Always frozen. A word is its state through the projection that the whole text takes. In a tower other than
    open_clip's plain transformer, each word is given the whole text's vector."""

    frozen = True

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.tokenizer, self.width = name, OpenClipTokenizer(name), shared_width(name)
        both, _ = load_open_clip(name)
        recognise_by(self, name, fingerprint(both, "open_clip"))
        self.model = model = both.text
        self.has_words = model.output_tokens = type(model).__name__ == "TextTransformer" and model.cls_emb is None
        # Padding changes nothing for a tower that looks only backwards, and pools at the text's end.
        self.needs_padding = not (
            self.has_words and model.attn_mask is not None and model.pool_type in ("argmax", "eos")
        )
        leave_out_frozen(self.train(False))

    def forward(self, ids: Ragged) -> Ragged:
        """[tokens] ids -> [tokens, width] states. The last token of each text holds the whole text's vector."""
        real, pad_id = ids.padding.mask, self.tokenizer.pad_id
        longest = real.shape[1]
        padded = ids.values.new_full((len(ids), self.tokenizer.max_tokens if self.needs_padding else longest), pad_id)
        padded[:, :longest] = ids.padded().masked_fill(~real, pad_id)
        if not self.has_words:
            return ids.with_padded(self.model(padded)[:, None].expand(-1, longest, -1))
        whole, tokens = self.model(padded)
        words = self._project(ids.padding.unpad(tokens[:, :longest]))
        ends = on_device(ids.lengths.cumsum() - 1, words.device)
        return ids.with_values(torch.index_copy(words, 0, ends, whole.to(words.dtype)))

    def _project(self, states: Tensor) -> Tensor:
        if (projection := self.model.text_projection) is None:
            return states
        return projection(states) if isinstance(projection, nn.Module) else states @ projection
