"""A training run from start to end: builds the data, the model and the trainer, and fits or resumes."""

import logging
import operator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Timer
from pytorch_lightning.loggers import CSVLogger, WandbLogger
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from tern.data.collection import Collection
from tern.errors import TernError, check_at_least
from tern.io.files import sole_writer
from tern.models.run import LAST_CHECKPOINT
from tern.runtime.distributed import from_leader, is_leader
from tern.runtime.launch import process_group
from tern.runtime.targets import TARGET, make
from tern.training.best_weights import BestWeights
from tern.training.cluster import quieten_lightning
from tern.training.data import RetrievalData
from tern.training.early_stopping import EarlyStopping, reason_to_stop
from tern.training.initial_model import initial_model
from tern.training.loggers import make_logger
from tern.training.losses.custom import make_loss
from tern.training.module import RetrievalModule
from tern.training.optimizers import make_optimizer
from tern.training.result import TrainedRun
from tern.training.resume import RunState, mark_finished, open_run, read_run_state
from tern.training.settings import TrainSettings
from tern.training.sources.base import BatchSource
from tern.training.sources.prefetch import check_workers
from tern.training.trainer import make_trainer

log = logging.getLogger(__name__)

_SET_BY_SETUP = ("steps_per_epoch", "train", "val")


def fit(settings: TrainSettings) -> TrainedRun:
    """Train into `settings.out`, resuming the run there if there is one."""
    source = make(BatchSource, {TARGET: settings.data.target, **(settings.data.model_extra or {})}, "data", settings)
    _check_attributes(source, ("features",))
    out = Path(settings.out)
    quieten_lightning()
    group = process_group(settings.trainer, settings.trainer.precision, partial(_advice_for_less_memory, settings))
    with group as device, ExitStack() as stack:
        from_leader(lambda: stack.enter_context(sole_writer(out)))
        model = initial_model(settings, source.features, device)
        stack.callback(source.close)
        source.setup(model)
        _check_attributes(source, _SET_BY_SETUP)
        if not (isinstance(source.train, Collection) and isinstance(source.val, Collection)):
            raise TernError(f"{type(source).__name__} must set train and val to Collections. See docs/plugins.md.")
        check_at_least(f"{type(source).__name__}.steps_per_epoch", operator.index(source.steps_per_epoch), 1)
        loss = make_loss(settings.loss, source.field_names).to(device)
        module = RetrievalModule(model, loss, RetrievalData(source, model, settings), settings)
        make_optimizer(model, loss, settings.optim)  # so that a mistake is refused before anything is written

        state = from_leader(lambda: read_run_state(settings, model, source))
        epochs_done = state.next_step / source.steps_per_epoch
        is_complete = module.plan.is_complete(state.steps, epochs_done)
        advice = _advice_if_finished(state, settings, is_complete=is_complete)
        if advice is None:
            return _train(module, state, device, stack)
        log.info("%s has already taken its %d steps. %s to go on.", out, state.steps, advice)
        has_stopped_early = reason_to_stop(settings.validation, state.validations_since_best) is not None
        if state.origin.get("finished") is False and (is_complete or has_stopped_early):
            from_leader(lambda: mark_finished(settings, model, state))  # it was killed after its last checkpoint
        return TrainedRun(out, state.best, state.start)


def _train(module: RetrievalModule, state: RunState, device: torch.device, stack: ExitStack) -> TrainedRun:
    """Train for the steps that remain after `state`. Any W&B run is finished when `stack` closes."""
    settings, model, source = module.settings, module.model, module.data.source
    out = Path(settings.out)
    is_new = not state.steps
    logger = make_logger(settings.logger, out, state.origin["id"])
    best = BestWeights(module)
    validates_start = is_new and (model.is_pretrained or settings.init_from is not None)
    trainer = make_trainer(module, device, logger, best, validates_start=validates_start)
    from_leader(module.load_relevances)
    from_leader(lambda: open_run(settings, model, state, source.seen_photos))
    if is_new and settings.matryoshka.dimensions:
        model.eval().order_dimensions(source.train, source.encode_images)
        model.train()
    if not isinstance(logger, CSVLogger):  # CSV logs already have the run's config.yaml beside them
        logger.log_hyperparams(settings.as_config())
    if isinstance(logger, WandbLogger) and is_leader():
        stack.push(lambda failure, *_: logger.experiment.finish(exit_code=int(failure is not None)))

    checkpoint = None if is_new else out / LAST_CHECKPOINT
    try:
        trainer.fit(module, datamodule=module.data, ckpt_path=checkpoint, weights_only=True)
    except MisconfigurationException as error:
        raise TernError(f"Lightning refuses these settings: {error}") from error
    except RuntimeError as error:
        check_workers(error)
        raise
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning answers Ctrl-C by ending the program
            raise stop.__context__ from None
        raise

    if from_leader(lambda: _has_finished(trainer, module)):
        from_leader(lambda: mark_finished(settings, model, state))
    else:
        log.info("Paused after step %d of %d, by a limit on steps or time.", trainer.global_step, module.plan.steps)
    if best.best_step == 0:
        before = settings.init_from or "the pretrained model"
        log.warning("No step beat %s on validation, so the run keeps the weights that it started with.", before)
    elif best.alpha == 0:
        log.warning("Training gained nothing on validation: the run keeps the pretrained weights, calibrated.")
    return TrainedRun(out, best.best, best.start)


def _check_attributes(source: BatchSource, names: tuple[str, ...]) -> None:
    missing = [name for name in names if not hasattr(source, name)]
    if missing:
        raise TernError(f"{type(source).__name__} must set {' and '.join(missing)}. See docs/plugins.md.")


def _advice_for_less_memory(settings: TrainSettings, ranks: int) -> str:
    held_at_once = settings.trainer.chunk_size or settings.data.batch_size // ranks
    return (
        f"Give trainer.chunk_size={max(held_at_once // 2, 1)} or less, which changes no result and continues the run, "
        "or lower data.batch_size. If it happened during validation, lower validation.images."
    )


def _advice_if_finished(state: RunState, settings: TrainSettings, *, is_complete: bool) -> str | None:
    """What the user must change for the run to take another step, if anything."""
    limits = settings.trainer
    reached = []
    if is_complete:
        reached.append(limits.length_key)
    if limits.max_steps is not None and state.steps >= limits.max_steps:
        reached.append("trainer.max_steps")
    reason = reason_to_stop(settings.validation, state.validations_since_best)
    if reason:
        return f"It stopped early, as {reason}. Raise {' and '.join(['validation.patience', *reached])}"
    if reached:
        return f"Raise {' and '.join(reached)}"
    if state.was_stopped:
        return "A callback stopped it; change trainer.callbacks"
    return None


def _has_finished(trainer: pl.Trainer, module: RetrievalModule) -> bool:
    """Whether the run has finished after `trainer.fit`: it took all its planned steps, or was stopped early.

    A limit on steps or time only pauses a run.
    """
    callbacks: list[pl.Callback] = trainer.callbacks  # type: ignore[attr-defined]
    has_stopped_early = any(callback.has_stopped for callback in callbacks if isinstance(callback, EarlyStopping))
    if has_stopped_early or module.plan.is_complete(trainer.global_step, module.data.loader.epochs_done):
        return True
    seconds_left = [callback.time_remaining() for callback in callbacks if isinstance(callback, Timer)]
    is_out_of_time = any(seconds is not None and seconds <= 0 for seconds in seconds_left)
    return not is_out_of_time and trainer.global_step != module.settings.trainer.max_steps
