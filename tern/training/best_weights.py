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
        self.start: dict[str, float] = {}  # of the starting weights, where they were validated
        self.share = 1.0

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_step": self.best_step, "start": self.start, "share": self.share}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.best_step = state_dict["best"], state_dict["best_step"]
        self.start, self.share = state_dict.get("start", {}), state_dict.get("share", 1.0)

    def on_validation_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.sanity_checking and trainer.num_sanity_val_steps != math.inf:
            return
        module = self.module
        if not trainer.global_step:
            self.start = module.metrics
        epoch = module.data.next_step / module.data.batches.steps_an_epoch
        speed = f" at {module.pairs_a_second:,.0f} pairs a second" * bool(module.pairs_a_second)
        self.consider(module.metrics, f"Epoch {epoch:.4g}{speed}")

    def consider(self, metrics: dict[str, float], label: str, share: float = 1.0) -> None:
        """Keep the model's present weights if they are the best. They hold this `share` of what training changed."""
        if improved := not self.best or self.merit(metrics) > self.merit(self.best):
            self.best, self.best_step, self.share = metrics, self.module.global_step, share
            self._save()
        shown = "  ".join(f"{key} {metrics[key]:.1f}" for key in ("t2i/r1", "i2t/r1", "rsum"))
        if (best_by := self.module.settings.validation.best_by) != "rsum":
            shown += f"  summed {best_by} {self.merit(metrics):.4f}"
        log.info("%s, validation: %s%s", label, shown, "  (best)" * improved)

    def on_train_end(self, *_: Any) -> None:
        if not self.best:
            log.info("Nothing was validated, so the run keeps its last weights.")
            model, data = self.module.model.eval(), self.module.data
            model.architecture.calibrate(model, data.store, data.train)
            self._save()

    def _save(self) -> None:
        from_leader(lambda: save_weights(Path(self.module.settings.out), self.module.model, self.module.global_step))

    def merit(self, metrics: dict[str, float]) -> float:
        """rsum, or an nDCG summed over both directions."""
        best_by = self.module.settings.validation.best_by
        return sum(value for key, value in metrics.items() if key.rpartition("/")[2] == best_by)
