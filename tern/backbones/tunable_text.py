"""The base class of text backbones whose last blocks can be fine-tuned."""

import numpy as np
import torch
from torch import Tensor, nn

from tern.backbones.text import HiddenStates, TextBackbone
from tern.backbones.text_padding import pad_ids, unpad_states
from tern.backbones.tuning import Tunable
from tern.data.ragged import Ragged, on_device
from tern.io.arrays import spans
from tern.runtime.devices import device_of


class TunableTextBackbone(Tunable, TextBackbone):
    """A text backbone in three stages: `embed`, then each of `blocks`, then `project`.

    A subclass writes those and `final_layers`, but no `forward`. The last position stands for the whole text.
    """

    # None if the blocks are causal, so that padding changes nothing. Otherwise every text is padded to this length.
    padded_length: int | None = None

    def embed(self, ids: Tensor) -> Tensor:
        """All that comes before the blocks: [texts, length] -> [texts, length, hidden width]."""
        raise NotImplementedError

    def project(self, states: Tensor) -> Tensor:
        """All that comes after the blocks, for each token by itself: [tokens, hidden width] -> [tokens, width]."""
        raise NotImplementedError

    def run_last_block(self, block: nn.Module, states: Tensor, needed: Tensor) -> Tensor:
        """[texts, length, hidden width] -> [needed, hidden width]. `needed` indexes the flattened positions.

        A subclass can override it, to skip the computation for the other positions in training.
        """
        return self.run_block(block, states).flatten(0, 1).index_select(0, needed)

    def forward(self, ids: Ragged) -> Ragged:
        """[tokens] ids -> [tokens, width] states. The last token of each text holds the whole text's vector."""
        if self.is_being_trained:
            return self.trained_part(self.frozen_part(ids))
        states = self.embed(self._pad(ids))
        for block in self.blocks():
            states = self.run_block(block, states)
        return unpad_states(ids, states, self.padded_length).map(self.project)

    @torch.no_grad()
    def frozen_part(self, ids: Ragged) -> HiddenStates:
        with self._autocast():
            states = self._run_frozen_blocks(self.embed(self._pad(ids)))
        packed = ids.padding.unpad(states) if self.padded_length is None else states.flatten(0, 1)
        return HiddenStates(Ragged(packed, self.positions(ids.lengths)), ids.lengths)

    def trained_part(self, texts: HiddenStates) -> Ragged:
        """[tokens, width], as `forward` gives them. If `gives_tokens` is False, only each text's last token."""
        states = texts.states.padded().float()
        lengths = texts.lengths if self.gives_tokens else np.ones_like(texts.lengths)
        starts = np.arange(len(texts)) * states.shape[1]
        needed = spans(starts, lengths)
        needed[np.cumsum(lengths) - 1] = starts + texts.states.lengths - 1  # the position that the model pools
        with self._autocast():
            outputs = self._run_trained_blocks(states, on_device(needed, states.device))
            return Ragged(self.project(outputs), lengths)

    def positions(self, lengths: np.ndarray) -> np.ndarray:
        """[texts]: how many states `frozen_part` gives for texts of these numbers of tokens."""
        return lengths if self.padded_length is None else np.full_like(lengths, self.padded_length)

    @torch.no_grad()
    def hidden_width(self) -> int:
        """The width of the states between blocks, as measured on one token."""
        return self.embed(torch.zeros(1, 1, dtype=torch.long, device=device_of(self))).shape[-1]

    def _run_trained_blocks(self, states: Tensor, needed: Tensor) -> Tensor:
        """[texts, length, hidden width] -> [needed, hidden width]"""
        blocks = self._trained_blocks()
        if not blocks:
            return states.flatten(0, 1).index_select(0, needed)
        for block in blocks[:-1]:
            states = self._call_trained(self.run_block, block, states)
        return self._call_trained(self.run_last_block, blocks[-1], states, needed)

    def _pad(self, ids: Ragged) -> Tensor:
        return pad_ids(ids, self.tokenizer.pad_id, self.padded_length)
