"""Attention over sequences that are laid end to end."""

import torch.nn.functional as F
from torch import Tensor

from tern.data.ragged import Padding


def attend(query: Tensor, key: Tensor, value: Tensor, padding: Padding, dropout: float) -> Tensor:
    """Self-attention within each sequence; the inputs and the result are [tokens, heads, head width].

    This is the only step that needs padding, and the cheapest.
    """
    query, key, value = (padding.pad(part).transpose(1, 2) for part in (query, key, value))
    mask = None if padding.real is None else padding.mask[:, None, None]
    attended = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=dropout)
    return padding.unpad(attended.transpose(1, 2))
