"""WiSE-FT (Wortsman et al., CVPR 2022): after fine-tuning, interpolate towards the pretrained weights, which keeps
more of what that model knew.

    weights = (1 - alpha) * pretrained + alpha * fine-tuned

`validation.shares` lists the alphas to try, and validation chooses among them.
"""

import math
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from tern.training.best_weights import BestWeights


class WiseFT(pl.Callback):
    """Interpolates the fine-tuned weights that did best on validation, and offers each result to `BestWeights`.

    It keeps those weights itself, in the checkpoint: the run's best may be the starting weights, or an interpolation.
    This callback precedes `Checkpoints`, since the final checkpoint must record which weights were best.
    """

    def __init__(self, best: BestWeights) -> None:
        self.best = best
        self.module = best.module
        self.settings = best.module.settings.validation
        self.step = 0  # of the best fine-tuned weights
        self.value = -math.inf  # their validation figure
        self.weights: dict[str, Tensor] = {}  # on the CPU; emptied once their interpolations have been validated

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "value": self.value, "weights": self.weights} if self.step else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step = state_dict["step"]
        self.value = state_dict["value"]
        self.weights = state_dict["weights"]

    def on_validation_end(self, trainer: pl.Trainer, *_: Any) -> None:
        value = self.settings.criterion(self.module.metrics)
        if self.settings.shares and not trainer.sanity_checking and value > self.value:
            self.step = trainer.global_step
            self.value = value
            self.weights = self._copy_weights()

    @torch.no_grad()
    def on_train_end(self, *_: Any) -> None:
        """Ends with the latest weights back in the model, so that the run can resume."""
        if not self.weights or not self.module.val_steps:
            return
        model = self.module.model
        latest = self._copy_weights()
        tuned = self.weights
        pretrained = model.pretrained_weights()
        at_start = self.settings.criterion(self.best.start)
        previous = self.value
        for alpha in self._alphas():
            mixed = {name: weight.to(tuned[name]).lerp(tuned[name], alpha) for name, weight in pretrained.items()}
            model.load_state_dict(tuned | mixed)
            metrics = self.module.validate_again()
            label = f"With {alpha:.0%} of the change from the pretrained weights to step {self.step}"
            self.best.consider(metrics, label, self.step, alpha)
            current = self.settings.criterion(metrics)
            if current < previous and previous > at_start:  # the metric has peaked, above the starting weights' value
                break
            previous = current
        model.load_state_dict(latest)
        self.weights = {}

    def _alphas(self) -> list[float]:
        """From the largest down. Alpha 0 is left out where it would give the starting model, which was validated."""
        began_as_pretrained = self.module.settings.init_from is None
        zero_is_known = began_as_pretrained and not self.module.model.needs_calibration
        return sorted((alpha for alpha in self.settings.shares or [] if alpha or not zero_is_known), reverse=True)

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.module.model.state_dict().items()}
