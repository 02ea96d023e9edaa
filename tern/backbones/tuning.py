"""Cuts a CLIP or SigLIP network in two: first blocks that stay frozen, and the rest, which trains."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tern.backbones.frozen import fingerprint
from tern.backbones.lora import expect_adapters, train_adapters
from tern.errors import TernError
from tern.runtime.devices import device_of


@dataclass(frozen=True)
class Tuning:
    """What trains: the last `layers` blocks, through adapters of rank `lora_rank` or else whole."""

    layers: int | Literal["all"]
    lora_rank: int | None = None


class Tuned(nn.Module):
    """Mixed into a backbone. Once loaded it is the plain network with other weights; after `start_training` it runs
    as `trained_part(frozen_part(...))`, so that what the frozen part gives can be cached."""

    model: Any
    is_causal = False
    gives_parts = True  # False spares training the regions or words, where the scorer has no use for them
    is_training = False

    def cut(self, tuning: Tuning, ending: Sequence[nn.Module]) -> None:
        """`ending` is what follows the blocks. The network must be frozen so far."""
        blocks = self.model.encoder.layers
        layers = len(blocks) if tuning.layers == "all" else tuning.layers
        if layers > len(blocks):
            raise TernError(f"model.unfrozen_layers is {layers}, but a tower has {len(blocks)} layers.")
        self.tuning, self.frozen_blocks, self._ending = tuning, len(blocks) - layers, list(ending)
        if tuning.lora_rank:
            expect_adapters(self._trained_modules(), tuning.lora_rank)
        else:
            self._trained_modules().requires_grad_()

    def start_training(self, *, in_bf16: bool = False, checkpoints: bool = False) -> None:
        """Call it before a run's weights are loaded. With `checkpoints`, each block runs again for its gradients."""
        self.is_training, self.in_bf16, self.checkpoints, self.heads = True, in_bf16, checkpoints, self._heads()
        label = f"{type(self).__name__} {self.frozen_blocks} {in_bf16} {self._preprocessing()}"
        trained = set(self._trained_modules().parameters())
        frozen = nn.ParameterList(weight for weight in self.model.parameters() if weight not in trained)
        self.cache_name = fingerprint(frozen, label).hex()
        if self.tuning.lora_rank:
            train_adapters(self._trained_modules(), self.tuning.lora_rank)

    def _heads(self) -> int:
        return int(self.model.config.num_attention_heads)

    def _preprocessing(self) -> str:
        """Whatever decides the frozen part's output, besides the weights and the item."""
        return ""

    def _trained_modules(self) -> nn.ModuleList:
        return nn.ModuleList([*self.model.encoder.layers[self.frozen_blocks :], *self._ending])

    def _precision(self) -> torch.autocast:
        """The training's, also where it validates or fills the cache: on a CPU, fp32 can take five times as long."""
        return torch.autocast(device_of(self).type, torch.bfloat16, enabled=self.in_bf16)

    def _through_frozen(self, states: Tensor) -> Tensor:
        """[items, positions, width] embeddings -> the same, in fp16 as the cache holds them"""
        for block in self.model.encoder.layers[: self.frozen_blocks]:
            states = self._through(block, states)
        return states.half() if self.frozen_blocks else states

    def _through_trained(self, states: Tensor, wanted: Tensor | None = None) -> Tensor:
        """[items, positions, width] -> the same, or only the `wanted` positions, [items, some]"""
        *blocks, last = self.model.encoder.layers[self.frozen_blocks :]
        through = partial(checkpoint, self._through, use_reentrant=False) if self.checkpoints else self._through
        states = states.float()
        for block in blocks:
            states = through(block, states)
        return through(last, states, wanted)

    def _through(self, block: Any, states: Tensor, wanted: Tensor | None = None) -> Tensor:
        """The block's own forward pass, except that positions which are not `wanted` give only keys and values."""
        attention, mask = block.self_attn, None
        asking = seen = self._rounded(block.layer_norm1(states))
        if wanted is not None:
            places = torch.arange(states.shape[1], device=states.device)
            mask = (places <= wanted[..., None])[:, None] if self.is_causal else None
            states, asking = (own.take_along_dim(wanted[..., None], dim=1) for own in (states, seen))
        parts = attention.q_proj(asking), attention.k_proj(seen), attention.v_proj(seen)
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = _attend(query, key, value, mask, self.is_causal and mask is None)
        states = states + attention.out_proj(attended.transpose(1, 2).flatten(2))
        return states + block.mlp(self._rounded(block.layer_norm2(states)))

    def _rounded(self, states: Tensor) -> Tensor:
        """Once, where autocast would do it for each layer and adapter that reads them."""
        return states.bfloat16() if self.in_bf16 else states


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    """All are [items, heads, positions, head width]. In bf16 on a CPU, plain products train two to four times as
    fast as PyTorch's fused attention does."""
    if query.device.type != "cpu" or query.dtype != torch.bfloat16 or is_causal or mask is not None:
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal)
    weights = ((query * query.shape[-1] ** -0.5).contiguous() @ key.mT.contiguous()).softmax(-1)
    return weights @ value.contiguous()
