"""Watches the loss: logs it, shows progress, and notices when it is not finite or has collapsed."""

import logging
import time
from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from tern.distributed import from_leader
from tern.errors import TernError
from tern.progress import progress
from tern.training.batches import Batch
from tern.training.module import RetrievalModule

log = logging.getLogger(__name__)

_COLLAPSE_STEPS, _COLLAPSE_TOLERANCE = 50, 0.02


class Monitor(pl.Callback):
    """Each step's figures stay on the device until `flush`, so that no step waits for them."""

    def __init__(self, module: RetrievalModule) -> None:
        self.module = module
        self.hinges: list[Tensor] = []
        self.pair_counts: list[int] = []
        self.recent_losses: deque[float] = deque(maxlen=_COLLAPSE_STEPS)
        self.has_warned = False
        self.stack = ExitStack()

    def on_train_start(self, *_: Any) -> None:
        self.advance = self.stack.enter_context(progress("Training", self.module.total_steps, self.module.global_step))

    def on_train_batch_start(self, *_: Any) -> None:
        if not self.hinges:  # after a flush, so validation and checkpoints stay out of the rate
            self.started = time.perf_counter()

    def on_train_batch_end(self, _: pl.Trainer, __: pl.LightningModule, outputs: Any, batch: Batch, ___: int) -> None:
        self.hinges.append(outputs["hinges"])
        self.pair_counts.append(len(batch.pairs))
        self.advance(1)
        if self.module.at_epoch_end or self.module.global_step % self.module.config.trainer.log_every_n_steps == 0:
            self.flush()

    def on_train_end(self, *_: Any) -> None:
        self.stack.close()

    def on_exception(self, *_: Any) -> None:
        self.stack.close()

    def flush(self) -> None:
        """Check and log the steps since the last call. All ranks call it together."""
        if not self.hinges:
            return
        module, pairs = self.module, torch.tensor(self.pair_counts)
        losses, active, counts, distillation = (
            module.trainer.strategy.reduce(torch.stack(self.hinges), reduce_op="sum").cpu().T
        )
        seconds = time.perf_counter() - self.started
        self.hinges, self.pair_counts = [], []
        for step, loss in enumerate(losses / pairs, module.global_step - len(pairs)):
            if not loss.isfinite():
                from_leader(partial(self._refuse, step, float(loss)))
            if module.mines_hardest(step):
                self._watch_for_collapse(float(loss))
        figures = {
            "train/loss": float(losses.sum() / pairs.sum()),
            "train/active_hinges": float(active.sum() / counts.sum().clamp(min=1)),
            "train/pairs_per_second": float(pairs.sum() / seconds),
            "train/lr": module.trainer.optimizers[0].param_groups[0]["lr"],
            "epoch": module.global_step / module.batches.steps_an_epoch,
        }
        if module.config.model.distill:
            figures["train/distillation"] = float(distillation.sum() / pairs.sum())
        for logger in module.loggers:
            logger.log_metrics(figures, module.global_step)
            logger.save()

    def _refuse(self, step: int, loss: float) -> None:
        batches = self.module.batches
        batches.store.check_finite(batches.store_rows(step))
        raise TernError(
            f"The loss is {loss} at step {step + 1}. The last good checkpoint is kept. "
            "Train into a new folder with a lower optim.lr."
        )

    def _watch_for_collapse(self, loss: float) -> None:
        self.recent_losses.append(loss)
        config = self.module.config
        stuck_at = 2 * config.loss.margin * (2 if config.model.pooling == "fused" else 1)  # it has two losses
        stuck = sum(abs(recent - stuck_at) < _COLLAPSE_TOLERANCE * stuck_at for recent in self.recent_losses)
        if stuck == _COLLAPSE_STEPS and not self.has_warned:
            self.has_warned = True
            log.warning(
                "The loss has sat at twice the margin for %d steps: the embeddings have collapsed, so all pairs "
                "score alike. Start with summed hinges (loss.warmup_epochs=1), or lower optim.lr.",
                _COLLAPSE_STEPS,
            )
