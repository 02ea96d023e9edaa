"""Low-rank adapters: peft trains them, and inference adds them into the weights without importing it."""

import re
from typing import Any

import torch
from torch import nn

_ADAPTED = re.compile(r".*\.(self_attn|mlp)\.\w+")  # the linear layers of a block, and of SigLIP's pooling head
_FACTORS, _ADAPTER = ("lora_A", "lora_B"), "default"  # peft's names, under which a run holds them


def expect_adapters(parts: nn.ModuleList, rank: int) -> None:
    """Give the linear layers a place for their factors. Loading those adds their product to the layer's weight."""
    for layer in _adapted(parts).values():
        for name, shape in zip(_FACTORS, ((rank, layer.in_features), (layer.out_features, rank)), strict=True):
            layer.add_module(name, nn.ModuleDict({_ADAPTER: nn.ParameterDict({"weight": torch.zeros(shape)})}))
        layer.register_load_state_dict_pre_hook(_unmerge)
        layer.register_load_state_dict_post_hook(_merge)


def train_adapters(parts: nn.ModuleList, rank: int) -> None:
    """Put peft's adapters in the place of the factors. They start by changing nothing."""
    from peft import LoraConfig, inject_adapter_in_model

    layers = _adapted(parts)
    for layer in layers.values():
        del layer.lora_A, layer.lora_B
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=list(layers)), parts, _ADAPTER)
    for name in layers:  # under autocast, it would copy each input to fp32 and back
        parts.get_submodule(name).cast_input_dtype_enabled = False  # type: ignore[assignment]


def is_input_factor(name: str) -> bool:
    """Whether this weight is an adapter's first factor, which starts at random where the second starts at zero."""
    return f".{_FACTORS[0]}." in name


def _adapted(parts: nn.ModuleList) -> dict[str, nn.Linear]:
    return {name: own for name, own in parts.named_modules() if isinstance(own, nn.Linear) and _ADAPTED.fullmatch(name)}


def _merge(layer: Any, *_: Any, sign: int = 1) -> None:
    if hasattr(layer, _FACTORS[0]):
        first, second = (getattr(layer, name)[_ADAPTER].weight.detach() for name in _FACTORS)
        if second.any():
            layer.weight.detach().addmm_(second, first, alpha=sign)


def _unmerge(layer: nn.Module, *_: Any) -> None:
    _merge(layer, sign=-1)
