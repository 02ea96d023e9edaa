"""Tells one set of pretrained weights from another."""

import hashlib

from torch import nn

_SAMPLES_A_TENSOR = 4096


def fingerprint(module: nn.Module) -> bytes:
    """From a sample of each tensor, since all of them can be gigabytes."""
    digest = hashlib.sha256(type(module).__name__.encode())
    for tensor in module.parameters():
        values = tensor.detach().flatten()
        digest.update(values[:: len(values) // _SAMPLES_A_TENSOR | 1].cpu().numpy().tobytes())
    return digest.digest()
