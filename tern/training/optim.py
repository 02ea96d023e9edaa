"""The optimiser and its schedule."""

import math
from typing import Any

import torch

from tern.models.dual_encoder import DualEncoder
from tern.training.config import OptimConfig


def make_optimizer(model: DualEncoder, config: OptimConfig) -> torch.optim.Optimizer:
    """AdamW, which is Adam at the published weight decay of 0. Fused, it passes over the weights once a step."""
    pretrained, learning = set(model.pretrained_parameters()), [w for w in model.parameters() if w.requires_grad]
    groups: list[dict[str, Any]] = [{"params": [weight for weight in learning if weight not in pretrained]}]
    if tuned := [weight for weight in learning if weight in pretrained]:
        groups.append({"params": tuned, "lr": config.lr * config.pretrained_lr_scale})
    return torch.optim.AdamW(groups, lr=config.lr, weight_decay=config.weight_decay, fused=True)


def rate_factor(config: OptimConfig, step: int, steps_an_epoch: int, epochs: int) -> float:
    """The share of the full learning rate at a 0-based step."""
    warmth = min(1.0, (step + 1) / max(config.warmup_steps, 1))
    if config.schedule == "cosine":
        return warmth * (1 + math.cos(math.pi * step / (steps_an_epoch * epochs))) / 2
    return warmth * (0.1 if step >= config.decay_epoch * steps_an_epoch else 1.0)
