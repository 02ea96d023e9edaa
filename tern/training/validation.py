"""Validates after each epoch, and keeps the best weights."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl

from tern.data.collection import Collection
from tern.distributed import from_leader
from tern.evaluation.metrics import evaluate
from tern.evaluation.relevance import relevance
from tern.models.heads import HeadsEncoder
from tern.models.inference import score_collection
from tern.models.run import save_weights
from tern.training.loggers import log_retrievals
from tern.training.module import RetrievalModule

log = logging.getLogger(__name__)


class Validation(pl.Callback):
    """Scores as `tern evaluate` does, shared between the ranks, so that both report the same figures."""

    def __init__(self, module: RetrievalModule, collection: Collection) -> None:
        self.module, self.collection = module, collection
        self.best: dict[str, float] = {}
        self.best_step: int | None = None
        self.relevances: dict[str, np.ndarray] = {}
        from_leader(self._load_relevances)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_step": self.best_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.best_step = state_dict["best"], state_dict["best_step"]

    def on_train_start(self, *_: Any) -> None:
        """A pretrained start is a candidate, so that training never hands back something worse."""
        if isinstance(self.module.model, HeadsEncoder) and not self.module.global_step:
            self._validate()

    def on_train_batch_end(self, *_: Any) -> None:
        if self.module.at_epoch_end:
            self.module.zero_grad()
            self._validate()

    def _validate(self) -> None:
        module, store = self.module, self.module.batches.store
        model = module.model.eval()
        if isinstance(model, HeadsEncoder) and module.global_step:
            model.calibrate(store, module.batches.collection)
        scores = score_collection(model, store, self.collection)
        model.train()
        metrics = from_leader(lambda: self._measure(scores))
        improved = not self.best or self._merit(metrics) > self._merit(self.best)
        if improved:
            self.best, self.best_step = metrics, module.global_step
            from_leader(lambda: save_weights(Path(module.config.out), module.model))
        shown = "  ".join(f"{key} {metrics[key]:.1f}" for key in ("t2i/r1", "i2t/r1", "rsum"))
        epoch = module.global_step / module.batches.steps_an_epoch
        log.info("Epoch %.4g, validation: %s%s", epoch, shown, "  (best)" * improved)

    def _load_relevances(self) -> None:
        names = self.module.config.validation.needed_relevances
        self.relevances = {name: relevance(name, self.collection).matrix for name in names}

    def _measure(self, scores: np.ndarray) -> dict[str, float]:
        metrics = evaluate(scores, self.collection.caption_images, relevance=self.relevances)
        for logger in self.module.trainer.loggers:
            log_retrievals(logger, scores, self.collection, self.module.global_step)
            logger.log_metrics({f"val/{key}": value for key, value in metrics.items()}, self.module.global_step)
            logger.save()
        return metrics

    def _merit(self, metrics: dict[str, float]) -> float:
        """rsum, or an nDCG summed over both directions."""
        best_by = self.module.config.validation.best_by
        return sum(value for key, value in metrics.items() if key.rpartition("/")[2] == best_by)
