"""The text half of a CLIP or SigLIP model, whose outputs lie in the space of its images."""

import torch
from transformers import AutoModel

from tern.backbones.frozen import fingerprint, leave_out_frozen, recognise_by, unfreeze
from tern.backbones.pretrained import dual_encoder_config, load_pretrained
from tern.backbones.text import TextBackbone
from tern.backbones.tokenizer import Tokenizer
from tern.data.ragged import Ragged, on_device


class ClipText(TextBackbone):
    """`name` is a hub name or a folder. It never uses dropout, which these models were not trained with.

    A run saves only its unfrozen weights, and a `fingerprint` of both halves by which to recognise the rest.
    """

    cache_label = "TextTower"  # existing caches are filed under it

    def __init__(self, name: str, unfrozen_layers: int = 0) -> None:
        super().__init__()
        self.name, architecture = name, dual_encoder_config(name)
        self.is_clip = architecture.model_type == "clip"
        # SigLIP was trained on lower-case text, which its tokenizer does not always see to.
        self.tokenizer = Tokenizer(name, architecture.text_config.max_position_embeddings, lower_case=True)
        both = load_pretrained(AutoModel, name, dtype=torch.float32)
        recognise_by(self, name, fingerprint(both, type(both).__name__))
        self.model = both.text_model
        self.projection = both.text_projection if self.is_clip else self.model.head
        self.width, self.frozen = self.projection.out_features, not unfrozen_layers
        unfreeze(self.model, unfrozen_layers, [self.model.final_layer_norm, self.projection])
        leave_out_frozen(self.train(False))

    def train(self, mode: bool = True) -> "ClipText":
        return super().train(False)

    def forward(self, ids: Ragged) -> Ragged:
        """[tokens] ids -> [tokens, width] states. The last token of each text holds the whole text's vector."""
        real = ids.padding.mask
        longest = real.shape[1]
        # SigLIP attends to its padding and pools the last position, so it needs the length it was trained at.
        # CLIP looks only backwards, so padding changes nothing.
        length = longest if self.is_clip else self.tokenizer.max_tokens
        padded = ids.values.new_full((len(ids), length), self.tokenizer.pad_id)
        padded[:, :longest] = ids.padded().masked_fill(~real, self.tokenizer.pad_id)
        outputs = self.model(input_ids=padded).last_hidden_state
        states = ids.padding.unpad(outputs[:, :longest])
        if not self.is_clip:
            states = states.index_copy(0, on_device(ids.lengths.cumsum() - 1, states.device), outputs[:, -1])
        return ids.with_values(self.projection(states))
