"""`last.ckpt`: written after each epoch, every so many steps, and on SIGTERM."""

import signal
import threading
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from tern.distributed import from_leader
from tern.errors import TernError
from tern.files import replacing_file
from tern.models.run import LAST_CHECKPOINT, NOT_SAVED_YET
from tern.training.module import RetrievalModule
from tern.training.monitor import Monitor


class RenamedCheckpoints(TorchCheckpointIO):
    """Lightning's own writer copies the checkpoint in memory and stages it in the system's temporary folder."""

    failure: OSError | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            with replacing_file(Path(path)) as draft, draft.open("wb") as stream:
                try:
                    torch.save(checkpoint, stream)
                except RuntimeError as error:  # torch reports a full disk as a fault in its zip writer
                    raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        except OSError as error:
            self.failure = error  # raised once the other ranks, which wait in a barrier, can hear of it

    def check(self) -> None:
        if self.failure:
            raise self.failure


class Sigterm(pl.Callback):
    """Notes the signal for the end of the step. It goes before the other callbacks, whose start can take minutes."""

    received = False  # on this rank

    def on_train_start(self, *_: Any) -> None:
        # Lightning's handler starts a collective in the middle of whatever the rank is doing, which can hang.
        # It puts back the earlier handler when training ends.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "received", True))


class Checkpoints(pl.Callback):
    def __init__(self, module: RetrievalModule, monitor: Monitor) -> None:
        self.module, self.monitor = module, monitor
        self.writer, self.sigterm = RenamedCheckpoints(), Sigterm()
        self.stopped = False  # by agreement of all ranks

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        module = self.module
        self.stopped = trainer.strategy.reduce_boolean_decision(self.sigterm.received, all=False)
        is_due = module.at_epoch_end or module.global_step % module.config.trainer.checkpoint_every_n_steps == 0
        if is_due or self.stopped:
            self.monitor.flush()
            from_leader(self._check_weights)
            trainer.save_checkpoint(Path(module.config.out) / LAST_CHECKPOINT, weights_only=False)
            from_leader(self.writer.check)
            from_leader(lambda: Path(module.config.out, NOT_SAVED_YET).unlink(missing_ok=True))
        trainer.should_stop |= self.stopped

    def _check_weights(self) -> None:
        """A finite loss can still have had an infinite gradient."""
        if not torch.nn.utils.get_total_norm(self.module.parameters(), torch.inf).isfinite():
            raise TernError(
                f"The weights are not finite after step {self.module.global_step}. The last good checkpoint is kept. "
                "Train into a new folder with a lower optim.lr."
            )
