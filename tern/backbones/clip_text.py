"""The text half of a CLIP or SigLIP model, whose outputs lie in the space of its images."""

import torch
from torch import Tensor
from transformers import AutoModel

from tern.backbones.frozen import fingerprint, leave_out_frozen, recognise_by
from tern.backbones.pretrained import dual_encoder_config, load_pretrained
from tern.backbones.text import TextBackbone
from tern.backbones.tokenizer import Tokenizer
from tern.data.ragged import Ragged, on_device


class ClipText(TextBackbone):
    """`name` is a hub name or a folder. It never uses dropout, which these models were not trained with.

    A run saves only the weights that trained, and a `fingerprint` of both halves by which to recognise the rest.
    """

    cache_label = "TextTower"  # existing caches are filed under it

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, architecture = name, dual_encoder_config(name)
        self.is_clip = architecture.model_type == "clip"
        # SigLIP was trained on lower-case text, which its tokenizer does not always see to.
        self.tokenizer = Tokenizer(name, architecture.text_config.max_position_embeddings, lower_case=True)
        both = load_pretrained(AutoModel, name, dtype=torch.float32)
        recognise_by(self, name, fingerprint(both, type(both).__name__))
        self.model = both.text_model
        self.projection = both.text_projection if self.is_clip else self.model.head
        self.width, self.frozen = self.projection.out_features, True
        leave_out_frozen(self.requires_grad_(False).train(False))

    def train(self, mode: bool = True) -> "ClipText":
        return super().train(False)

    def padded(self, ids: Ragged) -> Tensor:
        """[texts, length]: the ids as the network takes them."""
        real = ids.padding.mask
        longest = real.shape[1]
        # SigLIP attends to its padding and pools the last position, so it needs the length it was trained at.
        # CLIP looks only backwards, so padding changes nothing.
        length = longest if self.is_clip else self.tokenizer.max_tokens
        padded = ids.values.new_full((len(ids), length), self.tokenizer.pad_id)
        padded[:, :longest] = ids.padded().masked_fill(~real, self.tokenizer.pad_id)
        return padded

    def forward(self, ids: Ragged) -> Ragged:
        """[tokens] ids -> [tokens, width] states. The last token of each text holds the whole text's vector."""
        outputs = self.model(input_ids=self.padded(ids)).last_hidden_state
        states = ids.padding.unpad(outputs[:, : ids.lengths.max()])
        if not self.is_clip:
            states = states.index_copy(0, on_device(ids.lengths.cumsum() - 1, states.device), outputs[:, -1])
        return ids.with_values(self.projection(states))
