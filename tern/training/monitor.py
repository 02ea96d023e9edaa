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

from tern.errors import TernError
from tern.runtime.distributed import from_leader
from tern.runtime.progress import progress
from tern.training.batches import Batch
from tern.training.module import RetrievalModule

log = logging.getLogger(__name__)

_COLLAPSE_STEPS, _COLLAPSE_TOLERANCE = 50, 0.02


class Monitor(pl.Callback):
    """Each step's figures stay on the device until `flush`, so that no step waits for them."""

    def __init__(self, module: RetrievalModule) -> None:
        self.module, self.stack, self.has_warned = module, ExitStack(), False
        self.pending: list[tuple[int, int, dict[str, Tensor]]] = []  # each step, its number of pairs, and its figures
        self.were_collapsed: deque[bool] = deque(maxlen=_COLLAPSE_STEPS)

    def on_train_start(self, trainer: pl.Trainer, *_: Any) -> None:
        total = min(trainer.estimated_stepping_batches, self.module.settings.trainer.max_steps or torch.inf)
        if trainer.global_step:
            log.info("Continuing after step %d of %d.", trainer.global_step, total)
        self.advance = self.stack.enter_context(progress("Training", int(total), trainer.global_step, self._speed))

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        self.steps_before = trainer.global_step
        if not self.pending:  # after a flush, so that validation and checkpoints stay out of the pairs a second
            self.started = time.perf_counter()

    def on_train_batch_end(self, trainer: pl.Trainer, _: Any, outputs: Any, batch: Batch, __: int) -> None:
        self.pending.append((batch.step, len(batch.pairs), outputs["figures"]))
        if trainer.global_step > self.steps_before:  # and not only a gradient accumulated
            self.advance(1)
            is_due = trainer.global_step % self.module.settings.trainer.log_every_n_steps == 0
            if is_due or trainer.is_last_batch or trainer.should_stop:
                self.module.log_dict(self.flush(), logger=False)

    def on_train_end(self, *_: Any) -> None:
        self.stack.close()

    def on_exception(self, *_: Any) -> None:
        self.stack.close()

    def flush(self) -> dict[str, float]:
        """Check, log and return the mean figures of the steps since the last call. All ranks call it together."""
        if not self.pending:
            return {}
        module, (steps, pair_counts, figures), self.pending = self.module, zip(*self.pending, strict=True), []
        shares = torch.stack([torch.stack(list(own.values())) for own in figures])
        columns = dict(zip(figures[0], module.trainer.strategy.reduce(shares, reduce_op="sum").cpu().T, strict=True))
        seconds = time.perf_counter() - self.started
        pairs, an_epoch = torch.tensor(pair_counts), module.data.batches.steps_an_epoch
        for step, loss in zip(steps, columns["loss"], strict=True):
            if not loss.isfinite():
                from_leader(partial(self._refuse, step, float(loss)))
            self._watch_for_collapse(float(loss), step / an_epoch)
        means = {f"train/{name}": float((values * pairs).sum() / pairs.sum()) for name, values in columns.items()}
        means["train/pairs_per_second"] = module.pairs_a_second = sum(pair_counts) / seconds
        means["train/lr"] = float(module.trainer.optimizers[0].param_groups[0]["lr"])
        module.write_to_loggers(means | {"epoch": module.data.next_step / an_epoch})
        return means

    def _speed(self) -> str:
        return f"{self.module.pairs_a_second:,.0f} pairs a second." if self.module.pairs_a_second else ""

    def _refuse(self, step: int, loss: float) -> None:
        batches = self.module.data.batches
        batches.store.check_finite(batches.store_rows(step))
        raise TernError(
            f"The loss is {loss} at step {step + 1}. The last good checkpoint is kept. "
            "Train into a new folder with a lower optim.lr."
        )

    def _watch_for_collapse(self, loss: float, epoch: float) -> None:
        stuck_at = (self.module.loss.when_collapsed(epoch) or 0) * len(self.module.model.scorer.terms())
        self.were_collapsed.append(abs(loss - stuck_at) < _COLLAPSE_TOLERANCE * stuck_at)
        if sum(self.were_collapsed) == _COLLAPSE_STEPS and not self.has_warned:
            self.has_warned = True
            log.warning(
                "The loss has sat at twice the margin for %d steps: the embeddings have collapsed, so all pairs "
                "score alike. Start with summed hinges (loss.warmup_epochs=1), or lower optim.lr.",
                _COLLAPSE_STEPS,
            )
