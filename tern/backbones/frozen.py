"""Frozen pretrained weights: which they are, how they are recognised, and leaving them out of a run."""

import hashlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tern.errors import TernError

_SAMPLES_A_TENSOR = 4096


def fingerprint(module: nn.Module, label: str) -> bytes:
    """A hash of `label` and of a sample of each weight, since all of them can be gigabytes."""
    digest = hashlib.sha256(label.encode())
    for tensor in module.parameters():
        values = tensor.detach().flatten()
        digest.update(values[:: len(values) // _SAMPLES_A_TENSOR | 1].cpu().numpy().tobytes())
    return digest.digest()


def recognise_by(backbone: nn.Module, name: str, digest: bytes) -> None:
    """Save `digest` with the backbone, as its `fingerprint`, and refuse to load weights that come with another."""
    backbone.register_buffer("fingerprint", torch.tensor(list(digest)).byte())
    backbone.register_load_state_dict_pre_hook(partial(_check_fingerprint, name))


def leave_out_frozen(backbone: nn.Module) -> None:
    """Keep frozen weights out of the backbone's `state_dict`: it loads them by the pretrained model's name."""
    backbone.register_state_dict_post_hook(_remove_frozen)
    backbone.register_load_state_dict_pre_hook(_restore_frozen)


def _check_fingerprint(name: str, backbone: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    own = backbone.get_buffer("fingerprint").cpu()
    if not torch.equal(own, state.get(f"{prefix}fingerprint", own).cpu()):
        raise TernError(
            f"The weights of {name} have changed since this run or index was made. "
            "Put the earlier ones back, or make it anew in another folder."
        )


def _frozen(backbone: nn.Module, prefix: str) -> dict[str, torch.Tensor]:
    weights = backbone.named_parameters(remove_duplicate=False)
    return {prefix + name: weight for name, weight in weights if not weight.requires_grad}


def _remove_frozen(backbone: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name in _frozen(backbone, prefix):
        del state[name]


def _restore_frozen(backbone: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state.update(_frozen(backbone, prefix) | state)
