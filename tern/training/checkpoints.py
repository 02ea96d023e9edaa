"""The callback that writes `last.ckpt`: after each validation, every n steps, and when a scheduler signals."""

import signal
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from tern.errors import Interrupted, TernError
from tern.io.files import replacing_file
from tern.models.run import LAST_CHECKPOINT, NOT_SAVED_YET
from tern.runtime.distributed import from_leader
from tern.runtime.signals import on_stop_signals
from tern.training.early_stopping import EarlyStopping
from tern.training.module import RetrievalModule
from tern.training.monitor import LossMonitor


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint to a temporary file beside its destination, and renames it. Lightning's writer would copy it
    in memory, and stage it in the system's temporary folder."""

    failure: OSError | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            with replacing_file(Path(path)) as draft, draft.open("wb") as stream:
                try:
                    torch.save(checkpoint, stream)
                except RuntimeError as error:
                    if isinstance(error.__context__, OSError):  # torch reports a full disk as a fault in its zip writer
                        raise error.__context__ from None
                    raise
        except OSError as error:
            self.failure = error  # raising it here would leave the other ranks waiting in a barrier

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure


class Checkpoints(pl.Callback):
    """Saves just before a batch, once any validation and scheduler step that follow the previous batch are done.

    Lightning resumes exactly only from the end of a batch or of a whole epoch. So the checkpoint holds the state that
    the fit loop had at the latest such point.

    This callback precedes the user's, whose start can take minutes, so that a signal during that time is caught.
    """

    def __init__(self, module: RetrievalModule, monitor: LossMonitor, early_stopping: EarlyStopping) -> None:
        self.module = module
        self.monitor = monitor
        self.early_stopping = early_stopping
        self.writer = AtomicCheckpointIO()
        self.received_signal: int | None = None  # the latest stop signal that this rank has received
        self.saved_step = 0
        self.validated_step = 0
        self.loop_state: dict[str, Any] | None = None

    def on_sanity_check_start(self, *_: Any) -> None:
        on_stop_signals(self._note_signal)

    def on_train_start(self, *_: Any) -> None:
        on_stop_signals(self._note_signal)

    def on_train_batch_start(self, trainer: pl.Trainer, _: Any, __: Any, batch_idx: int) -> None:
        trainer.fit_loop.restarting = False  # or Lightning would skip a resumed epoch's step of a plateau scheduler
        is_accumulating = batch_idx % trainer.accumulate_grad_batches != 0
        if trainer.global_step == self.saved_step or is_accumulating:
            return
        must_stop = trainer.strategy.reduce_boolean_decision(self.received_signal is not None, all=False)
        if must_stop or self._is_due(trainer.global_step, begins_epoch=batch_idx == 0):
            self._save(trainer)
        if must_stop:
            raise Interrupted(self.received_signal or signal.SIGTERM)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self.loop_state = trainer.fit_loop.state_dict()
        # Lightning's `max_steps` is not used: it would skip the last validation.
        if trainer.global_step in (self.module.plan.steps, self.module.settings.trainer.max_steps):
            trainer.should_stop = True

    def on_validation_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self.validated_step = trainer.global_step

    def on_train_epoch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.is_last_batch:  # Lightning also ends an epoch that is stopped half-way
            self.loop_state = trainer.fit_loop.state_dict()

    def on_train_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self._save(trainer)

    def on_load_checkpoint(self, _: pl.Trainer, __: Any, checkpoint: dict[str, Any]) -> None:
        self.saved_step = checkpoint["global_step"]

    def on_save_checkpoint(self, trainer: pl.Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        if self.loop_state is not None:
            checkpoint["loops"]["fit_loop"] = self.loop_state
        # A run that a callback has stopped stays finished until these settings change.
        was_stopped = trainer.should_stop and not self.early_stopping.has_stopped
        checkpoint["stopped_under"] = self.module.settings.as_config()["trainer"] if was_stopped else None

    def _is_due(self, step: int, *, begins_epoch: bool) -> bool:
        """Under `validation.times` an epoch may be only a step or two, so its end is no reason to save."""
        settings = self.module.settings
        if begins_epoch and not settings.validation.times:
            return True
        return step == self.validated_step or step % settings.trainer.checkpoint_every_n_steps == 0

    def _note_signal(self, number: int) -> None:
        self.received_signal = number

    def _save(self, trainer: pl.Trainer) -> None:
        out = Path(self.module.settings.out)
        self.saved_step = trainer.global_step
        self.monitor.flush()  # raises if a loss was not finite, before the last good checkpoint is overwritten
        from_leader(self._check_weights)
        trainer.save_checkpoint(out / LAST_CHECKPOINT, weights_only=False)
        from_leader(self.writer.raise_failure)
        from_leader(lambda: (out / NOT_SAVED_YET).unlink(missing_ok=True))

    def _check_weights(self) -> None:
        """A finite loss can still have had an infinite gradient."""
        if not torch.nn.utils.get_total_norm(self.module.parameters(), torch.inf).isfinite():
            raise TernError(
                f"The weights are not finite after step {self.module.global_step}. The last good checkpoint is kept. "
                "Train into a new folder with a lower optim.lr."
            )
