"""The callback that watches the loss: logs it, shows progress, and notices when it is not finite or has collapsed."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from torch import Tensor

from tern.errors import TernError
from tern.models.history import LOSS, Point, append_history
from tern.runtime.distributed import from_leader
from tern.runtime.progress import progress
from tern.training.batch import Batch
from tern.training.module import RetrievalModule

log = logging.getLogger(__name__)

# Collapse is reported when the loss stays within this relative tolerance of its collapsed value for this many steps.
_COLLAPSE_STEPS = 50
_COLLAPSE_TOLERANCE = 0.02


class _PendingStep(NamedTuple):
    step: int  # the batch's, from 0
    optimizer_step: int  # the one that the batch contributes to, from 1
    pair_count: int
    image_ids: Sequence[str]
    figures: dict[str, Tensor]  # this rank's, still on the device


class LossMonitor(pl.Callback):
    """Each step's figures stay on the device until `flush`, so that no step has to synchronise with it."""

    def __init__(self, module: RetrievalModule) -> None:
        self.module = module
        self.progress_bar = ExitStack()
        self.pending: list[_PendingStep] = []
        self.were_collapsed: deque[bool] = deque(maxlen=_COLLAPSE_STEPS)  # one flag for each of the latest steps
        self.has_warned = False

    def on_train_start(self, trainer: pl.Trainer, *_: Any) -> None:
        module = self.module
        if trainer.global_step:
            log.info("Continuing after step %d of %d.", trainer.global_step, module.plan.steps)
        last_step = min(module.plan.steps, module.settings.trainer.max_steps or module.plan.steps)
        bar = progress("Training step", last_step, trainer.global_step, lambda: module.training_status)
        self.advance = self.progress_bar.enter_context(bar)

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        self.steps_before = trainer.global_step
        if not self.pending:  # restart the clock after a flush, so the throughput omits validation and checkpoints
            self.started = time.perf_counter()

    def on_train_batch_end(self, trainer: pl.Trainer, _: Any, outputs: Any, batch: Batch, __: int) -> None:
        pairs = batch.pairs
        step = _PendingStep(batch.step, self.steps_before + 1, len(pairs), pairs.image_ids, outputs["figures"])
        self.pending.append(step)
        if trainer.global_step == self.steps_before:  # this batch only accumulated gradients
            return
        is_due = trainer.global_step % self.module.plan.log_interval == 0
        if is_due or trainer.is_last_batch or trainer.should_stop:
            self.module.log_dict(self.flush(), logger=False)
        self.advance(1)

    def on_validation_start(self, *_: Any) -> None:
        """Flush first, so that the validation's line has the latest loss, and its time does not lower the speed."""
        self.flush()

    def on_train_end(self, *_: Any) -> None:
        self.progress_bar.close()

    def on_exception(self, *_: Any) -> None:
        self.progress_bar.close()

    def flush(self) -> dict[str, float]:
        """Check, log and return the mean figures of the steps since the last call. All ranks call it together."""
        if not self.pending:
            return {}
        module = self.module
        steps = self.pending
        self.pending = []
        local_table = torch.stack([torch.stack(list(step.figures.values())) for step in steps])  # [steps, figures]
        table = module.trainer.strategy.reduce(local_table, reduce_op="sum").cpu()
        seconds = time.perf_counter() - self.started
        columns = dict(zip(steps[0].figures, table.T, strict=True))

        losses = []
        for step, loss in zip(steps, columns["loss"], strict=True):
            if not loss.isfinite():
                from_leader(partial(self._refuse, step, float(loss)))
            self._watch_for_collapse(float(loss), step.step / len(module.data.loader))
            losses.append(Point(step.optimizer_step, LOSS, float(loss)))
        from_leader(lambda: append_history(Path(module.settings.out), losses))

        pairs = torch.tensor([step.pair_count for step in steps])
        speed = int(pairs.sum()) / seconds
        means = {f"train/{name}": float((values * pairs).sum() / pairs.sum()) for name, values in columns.items()}
        means["train/pairs_per_second"] = speed
        means["train/lr"] = float(module.trainer.optimizers[0].param_groups[0]["lr"])
        module.write_to_loggers(means | {"epoch": module.data.loader.epochs_done})
        module.training_status = f"loss {means['train/loss']:.4g} at {speed:,.0f} pairs a second"
        return means

    def _refuse(self, step: _PendingStep, loss: float) -> None:
        """Raise for a non-finite loss. The error names a damaged image if there is one, and else the learning rate."""
        self.module.data.source.check_images(step.image_ids)
        advice = "Train into a new folder with a lower optim.lr."
        if self.module.trainer.precision == "16-mixed":
            advice += " Or, since the model may overflow in fp16, continue with trainer.precision=32-true."
        raise TernError(f"The loss is {loss} at step {step.step + 1}. The last good checkpoint is kept. {advice}")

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
