"""Training in fp16, for GPUs without bf16 (Micikevicius et al., ICLR 2018).

Small gradients would round to zero in fp16, so the loss is multiplied by a scale before the backward pass. A step whose
gradients overflow changes no weight and halves the scale. It still counts as a step, for the data and the schedule.
"""

import math
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.precision import MixedPrecision
from torch.optim import Optimizer

from tern.errors import TernError

# PyTorch starts at 2**16, for a loss that is a mean. tern's are sums, and a short run has no steps to spare on halving.
_FIRST_SCALE_PER_BATCH = 2**14
_GROWTH_STEPS = 200  # the scale doubles after so many steps without an overflow
_LEAST_SCALE = 2**-14  # gradients that overflow even so are not finite at any scale


class Fp16Precision(MixedPrecision):
    """Lightning's fp16, on any device, where clipping and callbacks see true gradients under a fused optimiser too.

    Lightning saves the scale in the checkpoint under this class's name.
    """

    scaler: "_GradScaler"

    def __init__(self, device: torch.device, batch_size: int) -> None:
        scale = _FIRST_SCALE_PER_BATCH / 2 ** round(math.log2(batch_size))  # a power of two, which rounds nothing
        super().__init__("16-mixed", device.type, _GradScaler(device.type, scale, growth_interval=_GROWTH_STEPS))

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: pl.LightningModule, closure: Callable[[], Any], **keywords: Any
    ) -> Any:
        def backward_and_unscale() -> Any:
            loss = closure()
            self.scaler.unscale_(optimizer)
            return loss

        return super().optimizer_step(optimizer, model, backward_and_unscale, **keywords)

    def state_dict(self) -> dict[str, Any]:
        """Refuse a checkpoint of a run that skips every step. Reading the scale more often would make steps wait."""
        if self.scaler.get_scale() < _LEAST_SCALE:
            raise TernError(
                "The gradients keep overflowing in fp16, so no step changes the weights. The last good checkpoint is "
                "kept. Continue with trainer.precision=32-true."
            )
        return super().state_dict()


class _GradScaler(torch.amp.GradScaler):
    """Unscales once a step, however often it is asked. Lightning asks too, unless the optimiser is fused."""

    has_unscaled = False

    def unscale_(self, optimizer: Optimizer) -> None:
        if not self.has_unscaled:
            super().unscale_(optimizer)
            self.has_unscaled = True

    def update(self, new_scale: Any = None) -> None:
        super().update(new_scale)
        self.has_unscaled = False
