"""Keeps regions and words in 8 bits a number. Quantizing what was restored gives the same codes again."""

import numpy as np
import torch


def quantize(tokens: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Absmax quantization of [tokens, width]: int8 codes, and each token's norm in fp16, to restore its scale."""
    scales = 127 / tokens.abs().amax(1, keepdim=True).clamp(min=1e-12)
    return (tokens * scales).round_().to(torch.int8).numpy(), tokens.norm(dim=1).half().numpy()


def dequantize(codes: np.ndarray, lengths: np.ndarray) -> torch.Tensor:
    """float32 [tokens, width]"""
    directions = torch.from_numpy(codes).float()
    scales = torch.from_numpy(lengths).float() / directions.norm(dim=1).clamp(min=1)
    return directions.mul_(scales[:, None])
