"""Encodes a search query with a CLIP or SigLIP model, in plain PyTorch, straight from the model's files.

Importing transformers takes twenty times as long as encoding a query, so `tern search` and small batches in the Python
API do without it. Training, evaluation, indexing and exported graphs use transformers' forward pass. `ClipLikeFamily`
compares the two implementations for each model, and uses this one only if they agree.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple
from zipfile import is_zipfile

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from tern.backbones.pretrained import config_values
from tern.backbones.text import TextBackbone
from tern.backbones.text_padding import pad_ids, unpad_states
from tern.backbones.tokenizer import BaseTokenizer
from tern.backbones.tuning import Tuning
from tern.backbones.weights import transformers_weights
from tern.data.ragged import Ragged

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda states: states * torch.sigmoid(1.702 * states),
}
_LORA_A = ".lora_A.default.weight"  # peft's names for an adapter's factors
_LORA_B = ".lora_B.default.weight"


class TextLayout(NamedTuple):
    """The ways in which CLIP's and SigLIP's text encoders differ."""

    is_causal: bool
    projection: str  # the name of the last linear layer, within transformers' model of both halves

    def padded_length(self, tokenizer: BaseTokenizer) -> int | None:
        """The fixed length to pad texts to, or None for a causal encoder. See text_padding.py."""
        return None if self.is_causal else tokenizer.max_tokens


class QueryEncoder(TextBackbone):
    """A pre-norm transformer over a dict of weights, which have the names that `ClipLikeText` gives them.

    The files are mapped into memory, so the image half and the embeddings of unused tokens are never read.
    """

    def __init__(self, name: str, tokenizer: BaseTokenizer, layout: TextLayout) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.layout = layout
        self.config = config_values(name)["text_config"]
        self.activation = _ACTIVATIONS[self.config["hidden_act"]]
        self.weights: dict[str, Tensor] = {}
        for file in transformers_weights(name):
            for key, weight in _map_file(file).items():
                if key.startswith("text_model."):
                    self.weights[key.removeprefix("text_")] = weight.float()
                if key.startswith(f"{layout.projection}."):
                    self.weights["projection" + key.removeprefix(layout.projection)] = weight.float()
        self.width = len(self.weights["projection.weight"])

    def take_tuned_weights(self, tuning: Tuning, tuned_weights: Mapping[str, Tensor]) -> bool:
        """Use a run's fine-tuned weights.

        Returns False, and changes nothing, unless their names and shapes are exactly those that `tuning` trains.
        """
        depth = self.config["num_hidden_layers"]
        blocks = tuple(f"model.encoder.layers.{number}." for number in range(tuning.frozen_blocks(depth), depth))
        expected = {}
        for key, weight in self.weights.items():
            is_in_tuned_block = key.startswith(blocks)
            is_final = not key.startswith(("model.encoder.", "model.embeddings."))
            if (is_final and tuning.trains_final_layers) or (is_in_tuned_block and not tuning.lora_rank):
                expected[key] = tuple(weight.shape)
            elif is_in_tuned_block and tuning.lora_rank and weight.ndim == 2:
                outputs, inputs = weight.shape
                expected[key.removesuffix(".weight") + _LORA_A] = (tuning.lora_rank, inputs)
                expected[key.removesuffix(".weight") + _LORA_B] = (outputs, tuning.lora_rank)
        if expected != {key: tuple(weight.shape) for key, weight in tuned_weights.items()}:
            return False
        self.weights.update(tuned_weights)
        return True

    def forward(self, ids: Ragged) -> Ragged:
        """[tokens] ids -> [tokens, width] states. The last token of each text holds the whole text's vector."""
        self.weights = {key: weight.to(ids.values.device) for key, weight in self.weights.items()}
        padded_length = self.layout.padded_length(self.tokenizer)
        padded = pad_ids(ids, self.tokenizer.pad_id, padded_length)
        positions = self.weights["model.embeddings.position_embedding.weight"][: padded.shape[1]]
        states = F.embedding(padded, self.weights["model.embeddings.token_embedding.weight"]) + positions
        for number in range(self.config["num_hidden_layers"]):
            block = f"model.encoder.layers.{number}"
            states = states + self._attention(f"{block}.self_attn", self._norm(f"{block}.layer_norm1", states))
            states = states + self._mlp(f"{block}.mlp", self._norm(f"{block}.layer_norm2", states))
        tokens = unpad_states(ids, self._norm("model.final_layer_norm", states), padded_length)
        return tokens.map(partial(self._linear, "projection"))

    def _attention(self, layer: str, states: Tensor) -> Tensor:
        def heads(projection: str) -> Tensor:
            projected = self._linear(f"{layer}.{projection}", states)
            return projected.unflatten(2, (self.config["num_attention_heads"], -1)).transpose(1, 2)

        attended = F.scaled_dot_product_attention(
            heads("q_proj"), heads("k_proj"), heads("v_proj"), is_causal=self.layout.is_causal
        )
        return self._linear(f"{layer}.out_proj", attended.transpose(1, 2).flatten(2))

    def _mlp(self, layer: str, states: Tensor) -> Tensor:
        return self._linear(f"{layer}.fc2", self.activation(self._linear(f"{layer}.fc1", states)))

    def _norm(self, layer: str, states: Tensor) -> Tensor:
        weight = self.weights[f"{layer}.weight"]
        return F.layer_norm(states, weight.shape, weight, self.weights[f"{layer}.bias"], self.config["layer_norm_eps"])

    def _linear(self, layer: str, states: Tensor) -> Tensor:
        """Wx + b, plus BAx where the layer has a LoRA adapter."""
        outputs = F.linear(states, self.weights[f"{layer}.weight"], self.weights.get(f"{layer}.bias"))
        if layer + _LORA_A not in self.weights:
            return outputs
        return outputs + F.linear(F.linear(states, self.weights[layer + _LORA_A]), self.weights[layer + _LORA_B])


def _map_file(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".safetensors":
        return safetensors.torch.load_file(file)
    return torch.load(file, map_location="cpu", weights_only=True, mmap=is_zipfile(file))
