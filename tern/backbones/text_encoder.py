"""Any Hugging Face text encoder as a backbone."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModel

from tern.backbones.attention import attend
from tern.backbones.pretrained import canonical_name, load_pretrained
from tern.backbones.text import TextBackbone
from tern.backbones.tokenizer import Tokenizer
from tern.backbones.weights import identify
from tern.data.provenance import Weights
from tern.data.ragged import Padding, Ragged
from tern.errors import TernError

_UNPADDED = "tern_unpadded"


def _unpadded_attention(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, __: None, *, padding: Padding, dropout: float, **___: Any
) -> tuple[Tensor, None]:
    """Attention for transformers when a batch is one row of captions: inputs are [1, heads, tokens, head width]."""
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return attend(query, key, value, padding, dropout)[None], None


AttentionInterface.register(_UNPADDED, _unpadded_attention)


class TextEncoder(TextBackbone):
    """The first `layers` layers of the text encoder at `source`, a hub name or a folder, with its tokenizer.

    Without `pretrained` only its sizes are read, for weights that come from a run.
    """

    cache_label = "TextBackbone"  # existing caches are filed under it

    def __init__(
        self,
        source: str,
        layers: int | None = None,
        max_tokens: int = 512,
        frozen: bool = False,
        pretrained: bool = True,
    ) -> None:
        super().__init__()
        self.architecture = load_pretrained(AutoConfig, source)
        sizes = self.architecture.get_text_config()
        if not hasattr(sizes, "vocab_size"):
            raise TernError(f"{source} is not a text model. Name a Hugging Face text encoder.")
        if layers:
            _truncate(sizes, layers, source)
        self.width = sizes.hidden_size
        positions = getattr(sizes, "max_position_embeddings", -1)  # XLNet says -1 for no limit
        self.tokenizer = Tokenizer(source, min(max_tokens, positions) if positions > 0 else max_tokens)

        # BERT's positions are known to count from 0 in each caption, so it can go without padding.
        self.unpadded = self.architecture.model_type == "bert"
        options: dict[str, Any] = {"dtype": torch.float32}
        options |= {"attn_implementation": _UNPADDED} if self.unpadded else {}
        if pretrained:
            model = load_pretrained(AutoModel, source, config=self.architecture, **options)
        else:
            model = AutoModel.from_config(self.architecture, **options)
        self.model = _text_encoder(model)
        self.frozen, self._source = frozen, canonical_name(source) if pretrained else None
        self.uses_all_weights = frozen or self.unpadded  # SigLIP has a head, XLNet segments, and so on
        self.requires_grad_(not self.frozen).train()

    def forward(self, ids: Ragged) -> Ragged:
        if self.unpadded:
            positions = ids.positions()
            output = self.model(
                input_ids=ids.values[None],
                position_ids=positions[None],
                token_type_ids=torch.zeros_like(positions)[None],
                padding=ids.padding,
            )
            return ids.with_values(output.last_hidden_state[0])
        output = self.model(input_ids=ids.padded(), attention_mask=ids.padding.mask.long())
        return ids.with_padded(output.last_hidden_state)

    @property
    def pretrained(self) -> dict[str, Weights]:
        return {self._source: identify(self._source)} if self._source else {}

    def save_files(self, folder: Path) -> None:
        self.architecture.save_pretrained(folder)
        self.tokenizer.save(folder)


def _truncate(sizes: Any, layers: int, source: str) -> None:
    """Cut a configuration down to its first layers, with any setting that it lists layer by layer."""
    if layers > (depth := sizes.num_hidden_layers):
        raise TernError(f"model.text_layers is {layers}, but {source} has {depth} layers.")
    try:
        sizes.num_hidden_layers = layers
    except NotImplementedError:
        raise TernError(f"The layers of {source} cannot be cut. Set model.text_layers=null.") from None
    for name, value in list(vars(sizes).items()):
        if isinstance(value, list | tuple) and len(value) == depth and ("layer" in name or "attention" in name):
            setattr(sizes, name, value[:layers])


def _text_encoder(model: Any) -> nn.Module:
    """The part of a model that turns ids into states. DDP would wait for the gradients of any other part."""
    if hasattr(model, "text_model"):
        model = model.text_model
    elif model.config.is_encoder_decoder:
        model = model.get_encoder()
    if hasattr(model, "pooler"):
        model.pooler = None
    return model
