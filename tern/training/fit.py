"""A training run from start to end."""

import inspect
import logging
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, ModelSummary, ProgressBar, Timer
from pytorch_lightning.loggers import CSVLogger, Logger, WandbLogger
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn

from tern.backbones.tuning import Tuned
from tern.data.seen_photos import SeenPhotos
from tern.data.store import Store
from tern.errors import TernError
from tern.io.files import sole_writer
from tern.models.dual_encoder import DualEncoder
from tern.models.run import LAST_CHECKPOINT, RUN, SavedRun
from tern.runtime.devices import resolve_precision
from tern.runtime.distributed import from_leader, is_leader, world_size
from tern.runtime.launch import process_group
from tern.runtime.targets import foreign_targets, instantiate, make
from tern.training.api import Run
from tern.training.best_weights import BestWeights
from tern.training.checkpoints import Checkpoints
from tern.training.cluster import Joined, hardware_arguments, quieten_lightning
from tern.training.data import RetrievalData
from tern.training.interpolation import Interpolation
from tern.training.loggers import make_logger
from tern.training.losses.contract import Loss
from tern.training.losses.custom import WholeMatrixLoss
from tern.training.module import RetrievalModule
from tern.training.monitor import Monitor
from tern.training.optimizers import make_optimizer
from tern.training.resume import Progress, mark_finished, open_run, read_progress, recorded
from tern.training.settings import TrainSettings
from tern.training.splits import divide
from tern.training.starting_run import fixed_settings, own_model, started_model, starting_run, take_weights

log = logging.getLogger(__name__)


def fit(settings: TrainSettings) -> Run:
    """Train into `settings.out`, continuing the run there if there is one."""
    stores = [Store(Path(path), settings.data.group_field, settings.data.weight_field) for path in settings.data.path]
    out = Path(settings.out)
    quieten_lightning()
    group = process_group(settings.trainer, settings.trainer.precision, partial(_for_less_memory, settings))
    with group as device, ExitStack() as stack:
        from_leader(lambda: stack.enter_context(sole_writer(out)))
        torch.manual_seed(settings.seed)
        start, features = starting_run(settings.init_from, out), stores[0].spec
        model = started_model(start, settings.model, features) if start else own_model(out, settings.model, features)
        _start_tuning(model, settings, device)
        if start:
            take_weights(model, start)
        _check_dimensions(model.to(device), settings)
        earlier = from_leader(lambda: _seen_earlier(start, out, stores))
        splits = divide(
            stores,
            settings.data,
            settings.validation.images,
            earlier,
            by_features=model.reads_stored_regions,
            is_fixed=bool(fixed_settings(out)),
        )
        data = RetrievalData(splits, model, settings)
        module = RetrievalModule(data, _make_loss(settings.loss, splits.train.kinds).to(device))
        make_optimizer(model, module.loss, settings.optim)  # so that a mistake is refused before anything is written
        progress = from_leader(lambda: read_progress(settings, model, stores))
        if advice := _why_finished(progress, data):
            log.info("%s has already taken its %d steps. %s to go on.", out, progress.steps, advice)
            if progress.origin.get("finished") is False and _has_taken_all_epochs(progress.next_step, data):
                from_leader(lambda: mark_finished(settings, model, progress))  # it was killed at the very end
            return Run(out, progress.best, progress.start)

        logger, best = make_logger(settings.logger, out, progress.origin["id"]), BestWeights(module)
        validates_start = not progress.steps and (model.architecture.is_pretrained or start is not None)
        trainer = _make_trainer(module, device, logger, best, validates_start)
        from_leader(module.load_relevances)
        from_leader(lambda: open_run(settings, model, progress, splits.seen))
        if settings.matryoshka.dimensions and not progress.steps:
            model.architecture.order_dimensions(model.eval(), data.store, data.train)
            model.train()
        if not isinstance(logger, CSVLogger):  # the run's config.yaml lies beside those files
            logger.log_hyperparams(recorded(settings))
        if isinstance(logger, WandbLogger) and is_leader():
            stack.push(lambda failure, *_: logger.experiment.finish(exit_code=int(failure is not None)))
        try:
            checkpoint = out / LAST_CHECKPOINT if progress.steps else None
            trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
        except MisconfigurationException as error:
            raise TernError(f"Lightning refuses these settings: {error}") from error
        if from_leader(lambda: _has_finished(trainer, data)):
            from_leader(lambda: mark_finished(settings, model, progress))
        if best.best_step == 0:
            before = settings.init_from or "the pretrained model"
            log.warning("No epoch beat %s on validation, so the run keeps the weights that it started with.", before)
        elif best.share == 0:
            log.warning("Training gained nothing on validation: the run keeps the pretrained weights, calibrated.")
        return Run(out, best.best, best.start)


def _start_tuning(model: DualEncoder, settings: TrainSettings, device: torch.device) -> None:
    trainer = settings.trainer
    tuned = [backbone for backbone in (model.image.backbone, model.text.backbone) if isinstance(backbone, Tuned)]
    if trainer.gradient_checkpointing and not tuned:
        raise TernError("trainer.gradient_checkpointing is for model.unfrozen_layers. Use trainer.chunk_size instead.")
    if settings.validation.shares and not model.architecture.is_pretrained:
        raise TernError("validation.shares needs a pretrained model, as in experiment=finetune. Leave it out.")
    in_bf16 = resolve_precision(trainer.precision, device) == "bf16-mixed"
    for backbone in tuned:
        backbone.start_training(in_bf16=in_bf16, checkpoints=trainer.gradient_checkpointing)


def _for_less_memory(settings: TrainSettings, ranks: int) -> str:
    chunk = max((settings.trainer.chunk_size or settings.data.batch_size // ranks) // 2, 1)
    return (
        f"Give trainer.chunk_size={chunk} or less, which changes no result and continues the run, or lower "
        "data.batch_size. If it happened during validation, lower validation.images."
    )


def _check_dimensions(model: DualEncoder, settings: TrainSettings) -> None:
    largest = max(settings.matryoshka.dimensions, default=0)
    if largest and largest > model.eval().width:
        raise TernError(f"loss.dimensions has {largest}, but the model's vectors have only {model.width}.")


def _seen_earlier(start: SavedRun | None, out: Path, stores: list[Store]) -> SeenPhotos | None:
    """The photos of the run that this one continues or starts from."""
    run = SavedRun.open(out) if (out / LAST_CHECKPOINT).exists() and RUN.holds(out) else start
    if run is None:
        return None
    seen = run.seen_photos(*stores) or SeenPhotos.unknown()
    if not seen.is_complete:
        log.warning(
            "%s does not record all its training photos, so they may be among the val and test images.", run.folder
        )
    return seen


def _has_taken_all_epochs(next_step: int, data: RetrievalData) -> bool:
    return next_step >= data.settings.trainer.max_epochs * data.batches.steps_an_epoch


def _has_finished(trainer: pl.Trainer, data: RetrievalData) -> bool:
    """Once the trainer has returned. A callback may end a run, but a limit on its steps or its time only stops it."""
    timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
    is_out_of_time = any((left := timer.time_remaining()) is not None and left <= 0 for timer in timers)
    is_cut_short = is_out_of_time or trainer.global_step == data.settings.trainer.max_steps
    return _has_taken_all_epochs(data.next_step, data) or not is_cut_short


def _make_loss(setting: Any, field_names: Collection[str]) -> Loss:
    loss = instantiate(setting, "loss")
    if not inspect.isfunction(getattr(loss, "func", loss)):  # a function, or a partial of one, is the loss itself
        loss = make(nn.Module, loss, "loss")
    return loss if isinstance(loss, Loss) else WholeMatrixLoss(loss, field_names)


def _why_finished(progress: Progress, data: RetrievalData) -> str | None:
    """What the user must change for the run to take another step, if anything."""
    limits = data.settings.trainer
    reached = {
        "trainer.max_epochs": _has_taken_all_epochs(progress.next_step, data),
        "trainer.max_steps": limits.max_steps is not None and progress.steps >= limits.max_steps,
    }
    if any(reached.values()):
        return f"Raise {' and '.join(key for key in reached if reached[key])}"
    return "A callback stopped it; change trainer.callbacks" if progress.was_stopped else None


def _make_trainer(
    module: RetrievalModule, device: torch.device, logger: Logger, best: BestWeights, validates_start: bool
) -> pl.Trainer:
    """A trainer in this program's process group. The user's arguments take the place of these."""
    settings, out = module.settings.trainer, Path(module.settings.out)
    own = instantiate(dict(settings.model_extra or {}), "trainer")
    callbacks, plugins = (_listed(own.pop(key, None)) for key in ("callbacks", "plugins"))
    for callback in callbacks:
        if not isinstance(callback, pl.Callback):
            raise TernError(f"trainer.callbacks takes objects of pytorch_lightning.Callback; got {callback!r}.")
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:  # else in a new folder after each resume
            callback.dirpath = str(out.resolve() / "checkpoints")
    # Own parts may leave weights without a gradient, and may update buffers, as batch normalisation does.
    is_own = bool(foreign_targets(module.model.description)) or isinstance(module.loss, WholeMatrixLoss)
    leaves_weights_unused = is_own or not module.model.text.backbone.uses_all_weights
    ddp = DDPStrategy(
        gradient_as_bucket_view=True, broadcast_buffers=is_own, find_unused_parameters=leaves_weights_unused
    )
    checkpoints = Checkpoints(module, monitor := Monitor(module))
    switches = {
        "enable_checkpointing": ModelCheckpoint,
        "enable_progress_bar": ProgressBar,
        "enable_model_summary": ModelSummary,
    }
    arguments = {
        **hardware_arguments(device),
        "strategy": ddp if world_size() > 1 else "auto",
        "precision": resolve_precision(settings.precision, device),
        "max_epochs": settings.max_epochs,
        "log_every_n_steps": settings.log_every_n_steps,
        "num_sanity_val_steps": -1 if validates_start else 0,
        "default_root_dir": out,
        "logger": logger,
        "callbacks": [Interpolation(best), checkpoints, monitor, best, *callbacks],
        "plugins": [Joined(), checkpoints.writer, *plugins],
        "use_distributed_sampler": False,
    } | {key: any(isinstance(callback, kind) for callback in callbacks) for key, kind in switches.items()}
    try:
        return pl.Trainer(**arguments | own)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise TernError(f"Lightning refuses these trainer settings: {error}") from error


def _listed(value: Any) -> list[Any]:
    """One object, a list, or a config's mapping of names to objects."""
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value] * (value is not None)
