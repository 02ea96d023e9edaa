"""Transformer encoder layers that compute on real tokens only."""

import torch.nn.functional as F
from torch import Tensor, nn

from tern.data.ragged import Padding, Ragged
from tern.errors import TernError
from tern.models.config import ModelConfig


def attend(query: Tensor, key: Tensor, value: Tensor, padding: Padding, dropout: float) -> Tensor:
    """Self-attention within each sequence; the inputs and the result are [tokens, heads, head width].

    This is the only step that needs padding, and the cheapest.
    """
    query, key, value = (padding.pad(part).transpose(1, 2) for part in (query, key, value))
    mask = None if padding.real is None else padding.mask[:, None, None]
    attended = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=dropout)
    return padding.unpad(attended.transpose(1, 2))


class EncoderLayer(nn.TransformerEncoderLayer):
    """PyTorch's post-norm ReLU layer, with its weights and their names, over tokens laid end to end."""

    def forward(self, tokens: Tensor, padding: Padding) -> Tensor:  # type: ignore[override]
        """[tokens, width] -> [tokens, width]"""
        attention = self.self_attn
        projected = F.linear(tokens, attention.in_proj_weight, attention.in_proj_bias)
        query, key, value = projected.unflatten(1, (3, attention.num_heads, -1)).unbind(1)
        attended = attend(query, key, value, padding, attention.dropout if self.training else 0.0)
        tokens = self.norm1(tokens + self.dropout1(attention.out_proj(attended.flatten(1))))
        return self.norm2(tokens + self.dropout2(self.linear2(self.dropout(F.relu(self.linear1(tokens))))))


class Encoder(nn.Module):
    """A stack of layers, with no norm after it."""

    def __init__(self, depth: int, width: int, config: ModelConfig) -> None:
        super().__init__()
        if depth and width % config.heads:
            raise TernError(f"model.heads is {config.heads}, which does not divide a layer's width, {width}.")
        self.layers = nn.ModuleList(
            EncoderLayer(width, config.heads, config.feedforward, config.dropout) for _ in range(depth)
        )

    def forward(self, sequences: Ragged) -> Ragged:
        tokens = sequences.values
        for layer in self.layers:
            tokens = layer(tokens, sequences.padding)
        return sequences.with_values(tokens)
