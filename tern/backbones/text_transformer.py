"""The text transformer of CLIP and SigLIP, in plain PyTorch: importing transformers takes twenty times as long as a
query does.

Its weights have transformers' names and order, by which runs, checkpoints and caches know them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _quick_gelu(states: Tensor) -> Tensor:
    return states * torch.sigmoid(1.702 * states)


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": _quick_gelu,
}


class TextTransformer(nn.Module):
    """`sizes` is the model's `text_config`. CLIP's looks only backwards; SigLIP's has its projection as `head`."""

    def __init__(self, sizes: dict[str, Any], is_clip: bool) -> None:
        super().__init__()
        self.embeddings = Embeddings(sizes)
        self.encoder = nn.Module()
        self.encoder.layers = nn.ModuleList(Block(sizes, is_clip) for _ in range(sizes["num_hidden_layers"]))
        self.final_layer_norm = _norm(sizes)
        if not is_clip:
            self.head = nn.Linear(sizes["hidden_size"], sizes["projection_size"])

    def forward(self, ids: Tensor) -> Tensor:
        """[texts, length] -> [texts, length, width], before the projection"""
        states = self.embeddings(ids)
        for block in self.encoder.layers:  # type: ignore[union-attr]
            states = block(states)
        return self.final_layer_norm(states)


class Embeddings(nn.Module):
    def __init__(self, sizes: dict[str, Any]) -> None:
        super().__init__()
        # Not drawn at random: on the meta device, that would import PyTorch's compiler.
        self.token_embedding, self.position_embedding = (
            nn.Embedding.from_pretrained(torch.empty(sizes[rows], sizes["hidden_size"]), freeze=False)
            for rows in ("vocab_size", "max_position_embeddings")
        )

    def forward(self, ids: Tensor) -> Tensor:
        return self.token_embedding(ids) + self.position_embedding(torch.arange(ids.shape[1], device=ids.device))


class Block(nn.Module):
    def __init__(self, sizes: dict[str, Any], is_clip: bool) -> None:
        super().__init__()
        if is_clip:
            self.self_attn, self.layer_norm1 = Attention(sizes, is_causal=True), _norm(sizes)
            self.mlp, self.layer_norm2 = Mlp(sizes), _norm(sizes)
        else:
            self.layer_norm1, self.self_attn = _norm(sizes), Attention(sizes, is_causal=False)
            self.layer_norm2, self.mlp = _norm(sizes), Mlp(sizes)

    def forward(self, states: Tensor) -> Tensor:
        """[texts, length, width] -> the same"""
        states = states + self.self_attn(self.layer_norm1(states))
        return states + self.mlp(self.layer_norm2(states))


class Attention(nn.Module):
    def __init__(self, sizes: dict[str, Any], is_causal: bool) -> None:
        super().__init__()
        width, self.heads, self.is_causal = sizes["hidden_size"], sizes["num_attention_heads"], is_causal
        self.k_proj, self.v_proj, self.q_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))

    def forward(self, states: Tensor) -> Tensor:
        parts = (project(states) for project in (self.q_proj, self.k_proj, self.v_proj))
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=self.is_causal)
        return self.out_proj(attended.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, sizes: dict[str, Any]) -> None:
        super().__init__()
        self.activation = _ACTIVATIONS.get(sizes["hidden_act"]) or _rare_activation(sizes["hidden_act"])
        self.fc1 = nn.Linear(sizes["hidden_size"], sizes["intermediate_size"])
        self.fc2 = nn.Linear(sizes["intermediate_size"], sizes["hidden_size"])

    def forward(self, states: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(states)))


def _norm(sizes: dict[str, Any]) -> nn.LayerNorm:
    return nn.LayerNorm(sizes["hidden_size"], sizes["layer_norm_eps"])


def _rare_activation(name: str) -> Callable[[Tensor], Tensor]:
    from transformers.activations import get_activation

    return get_activation(name)
