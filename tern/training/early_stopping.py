"""The callback behind `validation.patience`, which ends a run once validation has stopped improving."""

import logging
import math
from typing import Any

import pytorch_lightning as pl

from tern.errors import counted
from tern.training.module import RetrievalModule
from tern.training.settings import ValidationSettings

log = logging.getLogger(__name__)


def reason_to_stop(settings: ValidationSettings, validations_since_best: int) -> str | None:
    """Why a run ends early, for a message; or None if it goes on."""
    if settings.patience is None or validations_since_best < settings.patience:
        return None
    return f"its last {counted(validations_since_best, 'validation')} did not improve {settings.best_by}"


class EarlyStopping(pl.Callback):
    """Counts the validations since the best one. All ranks have the same metrics, so they stop together.

    The starting weights do not count as the best, since fine-tuning often falls below them before it passes them.
    Lightning's own callback would count the validation at each pause, and restore its patience from the checkpoint.
    """

    state_key = "Patience"  # its name in checkpoints

    def __init__(self, module: RetrievalModule) -> None:
        self.module = module
        self.best = -math.inf
        self.validations_since_best = 0

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "validations_since_best": self.validations_since_best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict["best"]
        self.validations_since_best = state_dict["validations_since_best"]

    @property
    def has_stopped(self) -> bool:
        return reason_to_stop(self.module.settings.validation, self.validations_since_best) is not None

    def on_validation_end(self, trainer: pl.Trainer, *_: Any) -> None:
        settings, plan = self.module.settings.validation, self.module.plan
        step = trainer.global_step
        is_only_for_a_pause = trainer.should_stop and step % plan.validation_interval != 0
        if settings.patience is None or trainer.sanity_checking or is_only_for_a_pause:
            return
        value = settings.criterion(self.module.metrics)
        if value > self.best:
            self.best = value
            self.validations_since_best = 0
        elif step < plan.steps:  # a run that has reached its end has not stopped early
            self.validations_since_best += 1
        reason = reason_to_stop(settings, self.validations_since_best)
        if reason:
            trainer.should_stop = True
            log.info("Stopping early, after step %d of %d: %s (validation.patience).", step, plan.steps, reason)
