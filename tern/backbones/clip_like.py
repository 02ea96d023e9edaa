"""What the CLIP and SigLIP families have in common. transformers loads both, with the same module structure."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tern.backbones.cached_tokenizer import open_tokenizer
from tern.backbones.clip_like_query import QueryEncoder, TextLayout
from tern.backbones.family import BackboneFamily
from tern.backbones.frozen import fingerprint
from tern.backbones.pretrained import cached_for_model, config_values, load_pretrained
from tern.backbones.text import TextBackbone
from tern.backbones.text_padding import pad_ids, unpad_states
from tern.backbones.tokenizer import BaseTokenizer
from tern.backbones.tunable_text import TunableTextBackbone
from tern.backbones.tuning import Tuning
from tern.data.ragged import Ragged
from tern.errors import TernError

_MODEL_FILES = ("config.json", "model*.safetensors", "pytorch_model*.bin")
_PROBES = ["a red dog on a boat", "a tree"]
_UNFUSED_ATTENTION = "tern_unfused"


class ClipLikeFamily(BackboneFamily):
    """The base of both families. A subclass sets `text_layout`, and writes `image_backbone` and `embedding_width`."""

    text_layout: TextLayout

    def text_backbone(self) -> TextBackbone:
        return ClipLikeText(self.name, self._tokenizer, self.text_layout)

    def fingerprint(self) -> bytes:
        def compute() -> str:
            model, _ = load_dual_encoder(self.name)
            return fingerprint(model.parameters(), type(model).__name__).hex()

        return bytes.fromhex(cached_for_model(self.name, "fingerprint", _MODEL_FILES, compute))

    def query_encoder(self, tuning: Tuning | None, tuned_weights: Mapping[str, Tensor]) -> TextBackbone | None:
        if not cached_for_model(self.name, "query encoder", _MODEL_FILES, self._query_encoder_is_exact):
            return None
        encoder = QueryEncoder(self.name, self._tokenizer, self.text_layout)
        if tuning is None:
            return None if tuned_weights else encoder
        return encoder if encoder.take_tuned_weights(tuning, tuned_weights) else None

    @cached_property
    def _tokenizer(self) -> BaseTokenizer:
        max_tokens = config_values(self.name)["text_config"]["max_position_embeddings"]
        # SigLIP was trained on lower-case text, but its tokenizer does not always lower-case its input.
        return open_tokenizer(self.name, max_tokens, lower_case=True)

    @torch.no_grad()
    def _query_encoder_is_exact(self) -> bool:
        """Whether `QueryEncoder` gives the same states as transformers for this model.

        Comparing the outputs also catches config settings that `QueryEncoder` does not implement.
        """
        ids = self._tokenizer(_PROBES)
        expected = self.text_backbone()(ids).values
        try:
            found = QueryEncoder(self.name, self._tokenizer, self.text_layout)(ids).values
        except KeyError:  # `QueryEncoder` does not know this model's activation function or weight names
            return False
        return torch.allclose(found, expected, rtol=1e-4, atol=1e-5)


class ClipLikeText(TunableTextBackbone):
    """transformers' text model, followed by its projection into the space of the images."""

    def __init__(self, name: str, tokenizer: BaseTokenizer, layout: TextLayout) -> None:
        super().__init__()
        dual_encoder, missing = load_dual_encoder(name)
        for weight in missing:
            if weight.startswith("text_"):
                raise TernError(
                    f"Cannot load the model {name!r}: It has no {weight!r}. Give one with both its towers whole."
                )
        self.model = dual_encoder.text_model
        self.projection = dual_encoder.get_submodule(layout.projection)
        self.tokenizer = tokenizer
        self.width = self.projection.out_features
        self.is_causal = layout.is_causal
        self.padded_length = layout.padded_length(tokenizer)

    def forward(self, ids: Ragged) -> Ragged:
        if self.is_being_trained:
            return super().forward(ids)
        output = self.model(input_ids=pad_ids(ids, self.tokenizer.pad_id, self.padded_length))
        return unpad_states(ids, output.last_hidden_state, self.padded_length).map(self.projection)

    def embed(self, ids: Tensor) -> Tensor:
        return self.model.embeddings(input_ids=ids)

    def blocks(self) -> Sequence[nn.Module]:
        return self.model.encoder.layers

    def run_block(self, block: nn.Module, states: Tensor) -> Tensor:
        return block(states, _causal_mask(states) if self.is_causal else None)

    def run_last_block(self, block: Any, states: Tensor, needed: Tensor) -> Tensor:
        """Run the MLP only on the `needed` positions: it is position-wise, and two thirds of a block's work."""

        def gather_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0].flatten(0, 1).index_select(0, needed)

        def scatter_output(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            everywhere = output.new_zeros(states.shape).flatten(0, 1)
            return everywhere.index_copy(0, needed, output).view(states.shape)

        with block.mlp.register_forward_pre_hook(gather_input), block.mlp.register_forward_hook(scatter_output):
            return super().run_last_block(block, states, needed)

    def final_layers(self) -> list[nn.Module]:
        return [self.model.final_layer_norm, self.projection]

    def project(self, states: Tensor) -> Tensor:
        return self.projection(self.model.final_layer_norm(states))

    def start_training(self, *, dtype: torch.dtype = torch.float32, checkpoints: bool = False) -> None:
        super().start_training(dtype=dtype, checkpoints=checkpoints)
        use_fastest_attention(self.model)


def load_dual_encoder(name: str) -> tuple[Any, list[str]]:
    """transformers' whole model in fp32, and the names of any weights that its files lack."""
    from transformers import AutoModel

    model, report = load_pretrained(AutoModel, name, dtype=torch.float32, output_loading_info=True)
    return model, sorted(report["missing_keys"])


def use_fastest_attention(model: Any) -> None:
    """Have one of transformers' text or vision models use `_attention`, for training."""
    from transformers import AttentionInterface

    AttentionInterface.register(_UNFUSED_ATTENTION, _attention)
    model.set_attn_implementation(_UNFUSED_ATTENTION)


def _causal_mask(states: Tensor) -> Tensor:
    """[1, 1, length, length], to be added to the attention's logits, for [texts, length, width] states."""
    length = states.shape[1]
    return states.new_full((1, 1, length, length), -torch.inf).triu(1)


def _attention(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    """[items, heads, positions, head width] -> [items, positions, heads, head width], as transformers expects.

    In bf16 on a CPU, plain matrix products train faster than PyTorch's fused attention does.
    """
    if query.device.type == "cpu" and query.dtype == torch.bfloat16 and mask is None:
        weights = ((query * scaling).contiguous() @ key.mT.contiguous()).softmax(-1)
        attended = weights @ value.contiguous()
    else:
        attended = nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scaling)
    return attended.transpose(1, 2), None
