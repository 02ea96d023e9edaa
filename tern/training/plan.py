"""The plan of a run: how many steps it takes, and how often it validates and logs on the way."""

import math
from dataclasses import dataclass
from typing import Any, Self

from tern.training.settings import TrainSettings

_FEWEST_STEPS = 100
_FEWEST_STEPS_WITHOUT_BLOCKS = 600  # the projections alone need more steps, and each costs far less
_MOST_EPOCHS = 30
# For `trainer.log_every_n_steps=auto`:
_FEWEST_LOGGED_LOSSES = 50
_LONGEST_LOG_INTERVAL = 50


def automatic_steps(steps_per_epoch: int, fewest: int = _FEWEST_STEPS) -> int:
    """The length of a run with `trainer.steps=auto`: one epoch, or more where that is too few steps to learn from.

    A tiny data set is not repeated without end, since the model would only learn it by heart.

    >>> [automatic_steps(steps_per_epoch) for steps_per_epoch in (2, 52, 187)]
    [60, 100, 187]
    """
    return min(max(steps_per_epoch, fewest), _MOST_EPOCHS * steps_per_epoch)


@dataclass(frozen=True)
class RunPlan:
    """A step is one of the optimiser, which may accumulate several batches. `trainer.max_steps` only pauses a run, so
    it is no part of the plan."""

    steps: int
    steps_per_epoch: int
    batches: int  # the run reads only those of the source's batches whose number is below this
    warmup_steps: int
    validation_interval: int  # in steps; the last step is validated too
    log_interval: int  # in steps

    @classmethod
    def of(cls, settings: TrainSettings, batches_per_epoch: int) -> Self:
        """The plan for a source whose `steps_per_epoch` is `batches_per_epoch`."""
        trainer = settings.trainer
        used_per_epoch = _limited_batches(batches_per_epoch, trainer.model_extra or {})
        steps_per_epoch = math.ceil(used_per_epoch / trainer.accumulate_grad_batches)
        if trainer.max_epochs:
            steps = trainer.max_epochs * steps_per_epoch
        elif isinstance(trainer.steps, int):
            steps = trainer.steps
        elif settings.model.get("unfrozen_layers") == 0:
            steps = automatic_steps(steps_per_epoch, _FEWEST_STEPS_WITHOUT_BLOCKS)
        else:
            steps = automatic_steps(steps_per_epoch)
        whole_epochs, further_steps = divmod(steps, steps_per_epoch)

        warmup = settings.optim.warmup_steps
        times = settings.validation.times
        log_interval = trainer.log_every_n_steps
        if log_interval == "auto":
            log_interval = min(max(steps // _FEWEST_LOGGED_LOSSES, 1), _LONGEST_LOG_INTERVAL)
        return cls(
            steps=steps,
            steps_per_epoch=steps_per_epoch,
            batches=whole_epochs * batches_per_epoch + further_steps * trainer.accumulate_grad_batches,
            warmup_steps=warmup if isinstance(warmup, int) else round(warmup * steps),
            validation_interval=math.ceil(steps / times) if times else steps_per_epoch,
            log_interval=log_interval,
        )

    @property
    def epochs(self) -> int:
        """The number of epochs that the run begins. The last may be partial."""
        return math.ceil(self.steps / self.steps_per_epoch)

    def is_complete(self, steps_done: int, epochs_done: float) -> bool:
        """The epochs count too, since a callback that accumulates gradients leaves fewer steps in each."""
        return steps_done >= self.steps or epochs_done >= self.epochs


def _limited_batches(batches: int, arguments: dict[str, Any]) -> int:
    """How many of an epoch's `batches` Lightning's `Trainer` takes under these arguments: a count, or a fraction."""
    limit = arguments.get("overfit_batches") or arguments.get("limit_train_batches")
    if not isinstance(limit, int | float) or limit <= 0:  # the `Trainer` refuses a bad value itself
        return batches
    if isinstance(limit, float) and limit <= 1:
        return max(int(batches * limit), 1)
    return min(batches, int(limit))
