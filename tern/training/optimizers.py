"""The optimiser and its learning-rate schedule."""

import inspect
import math
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from tern.backbones.tuning import is_tuned
from tern.errors import TernError
from tern.models.dual_encoder import DualEncoder
from tern.runtime.targets import TARGET, locate, make
from tern.training.plan import RunPlan
from tern.training.settings import OptimSettings


def make_optimizer(model: DualEncoder, loss: nn.Module, settings: OptimSettings) -> Optimizer:
    """One parameter group holds the heads, the scorer and the loss, and the next holds the trainable backbone weights.
    Projections that train beside LoRA adapters count as heads, since the adapters' rate would be too high for them.
    A group without weights is left out, so that the first group's rate, which is logged, is one that is used.

    The default is AdamW, which equals Adam at the published weight decay of 0. It is fused, so that a step makes a
    single pass over the weights.
    """
    pretrained: set[nn.Parameter] = set()
    for backbone in (model.image.backbone, model.text.backbone):
        pretrained.update(backbone.parameters())
        if is_tuned(backbone):
            pretrained.difference_update(backbone.weights_beside_adapters())
    learning = [weight for weight in (*model.parameters(), *loss.parameters()) if weight.requires_grad]
    if not learning:
        raise TernError("This model has no weights to train. Give model.unfrozen_layers=1 or model.vector_heads=true.")
    added = [weight for weight in learning if weight not in pretrained]
    tuned = [weight for weight in learning if weight in pretrained]
    groups = [{"params": weights} for weights in (added, tuned) if weights]
    kind = settings.target or partial(torch.optim.AdamW, fused=True)
    if isinstance(kind, str):
        kind = locate(kind, "optim")
    if not callable(kind):
        raise TernError("optim takes a class, or a partial of one such as partial(SGD, lr=0.1), and not an optimiser.")
    keywords = {"lr": settings.lr, "weight_decay": settings.weight_decay} | (settings.model_extra or {})
    if not settings.weight_decay and "weight_decay" not in inspect.signature(kind).parameters:
        del keywords["weight_decay"]
    given = {name: value for name, value in keywords.items() if value is not None}
    try:
        optimizer = make(Optimizer, given | {TARGET: kind}, "optim", groups)
    except TernError:
        raise
    except (TypeError, ValueError) as error:  # how torch refuses a setting
        raise TernError(f"optim: {error}") from None
    if tuned:
        optimizer.param_groups[-1]["lr"] *= settings.pretrained_lr_scale
    return optimizer


def make_scheduler(optimizer: Optimizer, settings: OptimSettings, plan: RunPlan) -> dict[str, Any]:
    """Lightning's scheduler config: the scheduler, with its stepping interval or the metric that it monitors."""
    if settings.scheduler is None:
        multiplier = partial(lr_multiplier, settings, plan)
        # The partial is wrapped in a lambda, since LambdaLR would checkpoint the attributes of any other callable.
        return {"scheduler": LambdaLR(optimizer, lambda step: multiplier(step)), "interval": "step"}
    scheduler = make(LRScheduler, settings.scheduler, "optim.scheduler", optimizer)
    if isinstance(scheduler, ReduceLROnPlateau):
        return {"scheduler": scheduler, "monitor": "val/rsum" if scheduler.mode == "max" else "train/loss"}
    return {"scheduler": scheduler, "interval": settings.scheduler_interval or "epoch"}


def lr_multiplier(settings: OptimSettings, plan: RunPlan, step: int) -> float:
    """The fraction of the full learning rate at a 0-based step."""
    warmup = min(1.0, (step + 1) / max(plan.warmup_steps, 1))
    if settings.schedule == "cosine":
        return warmup * (1 + math.cos(math.pi * step / plan.steps)) / 2
    if settings.schedule == "step" and step >= settings.decay_epoch * plan.steps_per_epoch:
        return warmup * 0.1
    return warmup
