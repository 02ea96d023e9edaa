"""The callback that writes `model.safetensors`: the weights that did best on validation."""

import logging
import math
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from tern.models.history import Point, append_history
from tern.models.saving import save_weights
from tern.runtime.distributed import from_leader
from tern.training.module import RetrievalModule

log = logging.getLogger(__name__)


class BestWeights(pl.Callback):
    """Saves the weights whenever a validation beats the best so far.

    After a full validation before training, the starting weights compete too, so the result cannot be worse than them.
    """

    state_key = "Validation"  # its name in checkpoints

    def __init__(self, module: RetrievalModule) -> None:
        self.module = module
        self.out = Path(module.settings.out)
        self.best: dict[str, float] = {}  # the metrics of the best weights
        self.best_step: int | None = None
        self.alpha = 1.0  # WiSE-FT's mixing coefficient, if the best weights are interpolated
        self.start: dict[str, float] = {}  # the metrics of the starting weights, if they were validated

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_step": self.best_step, "alpha": self.alpha, "start": self.start}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict["best"]
        self.best_step = state_dict["best_step"]
        self.alpha = state_dict["alpha"]
        self.start = state_dict["start"]

    def on_validation_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.sanity_checking and trainer.num_sanity_val_steps != math.inf:  # only a few batches
            return
        module = self.module
        if not trainer.global_step:
            self.start = module.metrics
        self.consider(module.metrics, self._progress(), trainer.global_step)

    def on_train_end(self, *_: Any) -> None:
        if not self.best:
            log.info("Nothing was validated, so the run keeps its last weights.")
            self.module.model.eval()
            self.module.calibrate()
            self._save(self.module.global_step)

    def consider(self, metrics: dict[str, float], label: str, step: int, alpha: float = 1.0) -> None:
        """Log the `metrics` of the model's present weights, which are from `step`, and save those if they are the best
        so far."""
        settings = self.module.settings.validation
        value = settings.criterion(metrics)
        line = "  ".join(f"{key} {metrics[key]:.1f}" for key in ("t2i/r1", "i2t/r1", "rsum"))
        if settings.best_by != "rsum":
            line += f"  summed {settings.best_by} {value:.4f}"
        from_leader(lambda: append_history(self.out, [Point(step, settings.best_by, value, alpha)]))
        if not self.best or value > settings.criterion(self.best):
            self.best = metrics
            self.best_step = step
            self.alpha = alpha
            self._save(step)
            line += "  (best)"
        log.info("%s, validation: %s", label, line)

    def _progress(self) -> str:
        step, plan = self.module.global_step, self.module.plan
        if not step:
            return "Before training"
        return f"Step {step} of {plan.steps}, epoch {step / plan.steps_per_epoch:.3g}, {self.module.training_status}"

    def _save(self, step: int) -> None:
        from_leader(lambda: save_weights(self.out, self.module.model, step))
