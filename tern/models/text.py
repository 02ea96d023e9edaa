"""The pretrained part of the text tower: any Hugging Face text encoder."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModel

from tern.data.arrays import spans
from tern.data.ragged import Padding, Ragged, on_device
from tern.errors import TernError
from tern.models.config import ModelConfig
from tern.models.layers import attend
from tern.models.tokenizer import Tokenizer
from tern.pretrained import load_pretrained

_UNPADDED = "tern_unpadded"


def _unpadded_attention(
    _: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    __: None,
    *,
    padding: Padding,
    dropout: float,
    **___: Any,
) -> tuple[Tensor, None]:
    """Attention for transformers when a batch is one row of captions: inputs are [1, heads, tokens, head width]."""
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return attend(query, key, value, padding, dropout)[None], None


AttentionInterface.register(_UNPADDED, _unpadded_attention)


class TextBackbone(nn.Module):
    """The first `text_layers` layers of a text encoder, with its tokenizer.

    It is read from `source`, a hub name or a folder. Without `pretrained` only its shape is read, for weights
    that come from elsewhere.
    """

    def __init__(self, config: ModelConfig, source: str, *, pretrained: bool) -> None:
        super().__init__()
        self.architecture = load_pretrained(AutoConfig, source)
        sizes = self.architecture.get_text_config()
        if not hasattr(sizes, "vocab_size"):
            raise TernError(f"{source} is not a text model. Name a Hugging Face text encoder.")
        if (config.text_layers or 0) > sizes.num_hidden_layers:
            raise TernError(
                f"model.text_layers is {config.text_layers}, but {source} has {sizes.num_hidden_layers} layers."
            )
        sizes.num_hidden_layers = config.text_layers or sizes.num_hidden_layers
        self.width: int = sizes.hidden_size
        positions = getattr(sizes, "max_position_embeddings", config.max_tokens)
        self.tokenizer = Tokenizer(source, min(config.max_tokens, positions))

        # BERT's positions are known to count from 0 in each caption, so it can go without padding.
        self.unpadded = self.architecture.model_type == "bert"
        options = {"dtype": torch.float32} | ({"attn_implementation": _UNPADDED} if self.unpadded else {})
        if pretrained:
            model = load_pretrained(AutoModel, source, config=self.architecture, **options)
        else:
            model = AutoModel.from_config(self.architecture, **options)
        self.model = _text_encoder(model)
        self.frozen = config.freeze_text
        self.requires_grad_(not self.frozen).train()

    def train(self, mode: bool = True) -> "TextBackbone":
        return super().train(mode and not self.frozen)

    def forward(self, ids: Ragged) -> Ragged:
        """[tokens] ids -> [tokens, width] states"""
        if self.unpadded:
            positions = on_device(spans(np.zeros_like(ids.lengths), ids.lengths), ids.values.device)
            output = self.model(
                input_ids=ids.values[None],
                position_ids=positions[None],
                token_type_ids=torch.zeros_like(positions)[None],
                padding=ids.padding,
            )
            return ids.with_values(output.last_hidden_state[0])
        output = self.model(input_ids=ids.padded(), attention_mask=ids.padding.mask.long())
        return ids.with_values(ids.padding.unpad(output.last_hidden_state))

    def save_description(self, folder: Path) -> None:
        """Write all but the weights, as a `source` for later."""
        self.architecture.save_pretrained(folder)
        self.tokenizer.save(folder)


def _text_encoder(model: Any) -> nn.Module:
    """The part of a model that turns ids into states. DDP would wait for the gradients of any other part."""
    if hasattr(model, "text_model"):
        model = model.text_model
    elif model.config.is_encoder_decoder:
        model = model.get_encoder()
    if hasattr(model, "pooler"):
        model.pooler = None
    return model
