"""`model.safetensors`: the weights that did best on validation."""

import logging
import math
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from tern.models.saving import save_weights
from tern.runtime.distributed import from_leader
from tern.training.module import RetrievalModule

log = logging.getLogger(__name__)


class BestWeights(pl.Callback):
    """A whole validation before training makes the starting weights a candidate, so the run cannot be worse."""

    state_key = "Validation"  # its name in checkpoints of every version

    def __init__(self, module: RetrievalModule) -> None:
        self.module = module
        self.best: dict[str, float] = {}
        self.best_step: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_step": self.best_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.best_step = state_dict["best"], state_dict["best_step"]

    def on_validation_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.sanity_checking and trainer.num_sanity_val_steps != math.inf:
            return
        metrics, data = self.module.metrics, self.module.data
        if improved := not self.best or self._merit(metrics) > self._merit(self.best):
            self.best, self.best_step = metrics, trainer.global_step
            self._save()
        shown = "  ".join(f"{key} {metrics[key]:.1f}" for key in ("t2i/r1", "i2t/r1", "rsum"))
        epoch = data.next_step / data.batches.steps_an_epoch
        speed = f" at {self.module.pairs_a_second:,.0f} pairs a second" * bool(self.module.pairs_a_second)
        log.info("Epoch %.4g%s, validation: %s%s", epoch, speed, shown, "  (best)" * improved)

    def on_train_end(self, *_: Any) -> None:
        if not self.best:
            log.info("Nothing was validated, so the run keeps its last weights.")
            model, data = self.module.model.eval(), self.module.data
            model.architecture.calibrate(model, data.store, data.train)
            self._save()

    def _save(self) -> None:
        from_leader(lambda: save_weights(Path(self.module.settings.out), self.module.model, self.module.global_step))

    def _merit(self, metrics: dict[str, float]) -> float:
        """rsum, or an nDCG summed over both directions."""
        best_by = self.module.settings.validation.best_by
        return sum(value for key, value in metrics.items() if key.rpartition("/")[2] == best_by)
