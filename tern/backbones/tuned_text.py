"""The text half of a CLIP or SigLIP model, with last blocks that train."""

import numpy as np
import torch

from tern.backbones.clip_text import ClipText
from tern.backbones.pretrained import config_values
from tern.backbones.text_cache import HalfReadTexts
from tern.backbones.tuning import Tuned, Tuning
from tern.data.ragged import Ragged, on_device


class TunedText(Tuned, ClipText):
    def __init__(self, name: str, tuning: Tuning) -> None:
        super().__init__(name)
        self.frozen, self.is_causal = False, self.is_clip
        self.cut(tuning, [self.model.final_layer_norm, self.projection])

    def forward(self, ids: Ragged) -> Ragged:
        return self.trained_part(self.frozen_part(ids)) if self.is_training else super().forward(ids)

    def positions(self, lengths: np.ndarray) -> np.ndarray:
        """[texts]: how many states the frozen part gives for texts of these numbers of tokens."""
        return lengths if self.is_clip else np.full_like(lengths, self.tokenizer.max_tokens)

    @torch.no_grad()
    def frozen_part(self, ids: Ragged) -> HalfReadTexts:
        with self._precision():
            states = self._through_frozen(self.model.embeddings(self.padded(ids)))
        kept = ids.padding.unpad(states) if self.is_clip else states.flatten(0, 1)
        return HalfReadTexts(Ragged(kept, self.positions(ids.lengths)), ids.lengths)

    def trained_part(self, texts: HalfReadTexts) -> Ragged:
        """[tokens, width], as `ClipText` gives them; without `gives_parts`, only each text's last."""
        lengths = texts.lengths if self.gives_parts else np.ones_like(texts.lengths)
        steps = np.arange(lengths.max())
        wanted = np.where(steps < lengths[:, None] - 1, steps, texts.states.lengths[:, None] - 1)
        with self._precision():
            outputs = self._through_trained(texts.states.padded(), on_device(wanted, texts.states.values.device))
            states = Ragged(outputs, lengths).with_padded(outputs)
            return states.map(self.model.final_layer_norm).map(self.projection)

    def _heads(self) -> int:
        return int(config_values(self.name)["text_config"]["num_attention_heads"])
