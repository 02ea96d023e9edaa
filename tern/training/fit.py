"""A training run from start to end."""

import inspect
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import SLURMEnvironment
from pytorch_lightning.callbacks import ModelCheckpoint, ModelSummary, ProgressBar
from pytorch_lightning.loggers import CSVLogger, Logger, WandbLogger
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn

from tern.data.store import Store
from tern.errors import TernError
from tern.io.files import sole_writer
from tern.models.architecture import build_model
from tern.models.run import LAST_CHECKPOINT
from tern.runtime.distributed import from_leader
from tern.runtime.launch import process_group
from tern.runtime.targets import foreign_targets, instantiate, make
from tern.training.api import Run
from tern.training.best_weights import BestWeights
from tern.training.checkpoints import Checkpoints
from tern.training.data import RetrievalData
from tern.training.loggers import make_logger
from tern.training.losses.contract import Loss, WholeMatrixLoss
from tern.training.module import RetrievalModule
from tern.training.monitor import Monitor
from tern.training.optimizers import make_optimizer
from tern.training.resume import Progress, open_run, read_progress, recorded
from tern.training.settings import TrainSettings
from tern.training.starting_run import started_model, starting_run

log = logging.getLogger(__name__)


def fit(settings: TrainSettings) -> Run:
    """Train into `settings.out`, continuing the run there if there is one."""
    stores, out = [Store(Path(path)) for path in settings.data.path], Path(settings.out)
    with process_group(settings.trainer) as fabric, ExitStack() as stack:
        from_leader(lambda: stack.enter_context(sole_writer(out)))
        torch.manual_seed(settings.seed)
        start, features = starting_run(settings.init_from, out), stores[0].spec
        model = started_model(start, settings.model, features) if start else build_model(settings.model, features)
        data = RetrievalData(stores, model.to(fabric.device), settings)
        module = RetrievalModule(data, _make_loss(settings.loss).to(fabric.device))
        make_optimizer(model, module.loss, settings.optim)  # so that a mistake is refused before anything is written
        progress = from_leader(lambda: read_progress(settings, model, stores))
        if advice := _why_finished(progress, data):
            log.info("%s has already taken its %d steps. %s to go on.", out, progress.steps, advice)
            return Run(out, progress.best)

        logger, best = make_logger(settings.logger, out, progress.origin["id"]), BestWeights(module)
        validates_start = not progress.steps and (model.architecture.is_pretrained or start is not None)
        trainer = _make_trainer(module, fabric, logger, best, validates_start)
        from_leader(module.load_relevances)
        from_leader(lambda: open_run(settings, model, progress))
        if not isinstance(logger, CSVLogger):  # the run's config.yaml lies beside those files
            logger.log_hyperparams(recorded(settings))
        if isinstance(logger, WandbLogger) and fabric.is_global_zero:
            stack.push(lambda failure, *_: logger.experiment.finish(exit_code=int(failure is not None)))
        try:
            checkpoint = out / LAST_CHECKPOINT if progress.steps else None
            trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
        except MisconfigurationException as error:
            raise TernError(f"Lightning refuses these settings: {error}") from error
        if best.best_step == 0:
            before = settings.init_from or "the pretrained model"
            log.warning("No epoch beat %s on validation, so the run keeps the weights that it started with.", before)
        return Run(out, best.best)


def _make_loss(setting: Any) -> Loss:
    loss = instantiate(setting, "loss")
    if not inspect.isfunction(getattr(loss, "func", loss)):  # a function, or a partial of one, is the loss itself
        loss = make(nn.Module, loss, "loss")
    return loss if isinstance(loss, Loss) else WholeMatrixLoss(loss)


def _why_finished(progress: Progress, data: RetrievalData) -> str | None:
    """What the user must change for the run to take another step, if anything."""
    limits = data.settings.trainer
    reached = {
        "trainer.max_epochs": progress.next_step >= limits.max_epochs * data.batches.steps_an_epoch,
        "trainer.max_steps": limits.max_steps is not None and progress.steps >= limits.max_steps,
    }
    if any(reached.values()):
        return f"Raise {' and '.join(key for key in reached if reached[key])}"
    return "A callback stopped it; change trainer.callbacks" if progress.was_stopped else None


def _make_trainer(
    module: RetrievalModule, fabric: Fabric, logger: Logger, best: BestWeights, validates_start: bool
) -> pl.Trainer:
    """A trainer in the process group that `fabric` has set up. The user's arguments take the place of these."""
    settings, on_gpu, out = module.settings.trainer, fabric.device.type == "cuda", Path(module.settings.out)
    if on_gpu:
        torch.set_float32_matmul_precision("high")  # TF32
    has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    own = instantiate(dict(settings.model_extra or {}), "trainer")
    callbacks, plugins = (_listed(own.pop(key, None)) for key in ("callbacks", "plugins"))
    for callback in callbacks:
        if not isinstance(callback, pl.Callback):
            raise TernError(f"trainer.callbacks takes objects of pytorch_lightning.Callback; got {callback!r}.")
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:  # else in a new folder after each resume
            callback.dirpath = str(out.resolve() / "checkpoints")
    # Lightning's requeueing saves from inside a signal handler, in the middle of a step.
    if isinstance(getattr(fabric.strategy, "cluster_environment", None), SLURMEnvironment):
        plugins.append(SLURMEnvironment(auto_requeue=False))
    # Own parts may leave weights without a gradient, and may update buffers, as batch normalisation does.
    is_own = bool(foreign_targets(module.model.description)) or isinstance(module.loss, WholeMatrixLoss)
    ddp = DDPStrategy(gradient_as_bucket_view=True, broadcast_buffers=is_own, find_unused_parameters=is_own)
    checkpoints, nodes = Checkpoints(module, monitor := Monitor(module)), getattr(fabric.strategy, "num_nodes", 1)
    switches = {
        "enable_checkpointing": ModelCheckpoint,
        "enable_progress_bar": ProgressBar,
        "enable_model_summary": ModelSummary,
    }
    arguments = {
        "accelerator": fabric.device.type,
        "devices": fabric.world_size // nodes,
        "num_nodes": nodes,
        "strategy": ddp if fabric.world_size > 1 else "auto",
        "precision": ("bf16-mixed" if has_bf16 else "32-true") if settings.precision == "auto" else settings.precision,
        "max_epochs": settings.max_epochs,
        "log_every_n_steps": settings.log_every_n_steps,
        "num_sanity_val_steps": -1 if validates_start else 0,
        "default_root_dir": out,
        "logger": logger,
        "callbacks": [checkpoints, monitor, best, *callbacks],
        "plugins": [checkpoints.writer, *plugins],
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
