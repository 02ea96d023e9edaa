"""The text tower of a CLIP or SigLIP model, whose outputs lie in the space of its images."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModel

from tern.data.ragged import Ragged, on_device
from tern.errors import TernError
from tern.models.fingerprint import fingerprint
from tern.models.tokenizer import Tokenizer
from tern.pretrained import dual_encoder_config, load_pretrained


def unfreeze(tower: Any, layers: int, ending: list[nn.Module]) -> None:
    """Let the last `layers` of a tower learn, and the `ending` that follows them."""
    if layers > (depth := len(tower.encoder.layers)):
        raise TernError(f"model.unfrozen_layers is {layers}, but a tower has {depth} layers.")
    for module in (*tower.encoder.layers[-layers:], *ending):
        module.requires_grad_(True)


class TextTower(nn.Module):
    """`name` is a hub name or a folder. It never uses dropout, which these models were not trained with."""

    def __init__(self, name: str, unfrozen_layers: int = 0) -> None:
        super().__init__()
        self.architecture = dual_encoder_config(name)
        self.is_clip = self.architecture.model_type == "clip"
        # SigLIP was trained on lower-case text, which its tokenizer does not always see to.
        self.tokenizer = Tokenizer(name, self.architecture.text_config.max_position_embeddings, lower_case=True)
        both = load_pretrained(AutoModel, name, dtype=torch.float32)
        self.both_towers = fingerprint(both)
        self.model = both.text_model
        self.projection = both.text_projection if self.is_clip else self.model.head
        self.width: int = self.projection.out_features
        self.frozen = not unfrozen_layers
        self.requires_grad_(False).train(False)
        if unfrozen_layers:
            unfreeze(self.model, unfrozen_layers, [self.model.final_layer_norm, self.projection])

    def train(self, mode: bool = True) -> "TextTower":
        return super().train(False)

    def forward(self, ids: Ragged) -> Ragged:
        """[tokens] ids -> [tokens, width] states. The last token of each text holds the whole text's vector."""
        real = ids.padding.mask
        longest = real.shape[1]
        # SigLIP attends to its padding and pools the last position, so it needs the length it was trained at.
        # CLIP looks only backwards, so padding changes nothing.
        padded = ids.values.new_full(
            (len(ids), longest if self.is_clip else self.tokenizer.max_tokens), self.tokenizer.pad_id
        )
        padded[:, :longest] = ids.padded().masked_fill(~real, self.tokenizer.pad_id)
        outputs = self.model(input_ids=padded).last_hidden_state
        states = ids.padding.unpad(outputs[:, :longest])
        if not self.is_clip:
            states = states.index_copy(0, on_device(ids.lengths.cumsum() - 1, states.device), outputs[:, -1])
        return ids.with_values(self.projection(states))
