"""Makes Lightning's `Trainer` from the `trainer` settings, with tern's callbacks and the user's."""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, ModelSummary, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from tern.errors import TernError
from tern.runtime.devices import resolve_precision
from tern.runtime.distributed import world_size
from tern.runtime.targets import foreign_targets, instantiate
from tern.training.best_weights import BestWeights
from tern.training.checkpoints import Checkpoints
from tern.training.cluster import ExistingProcessGroup, hardware_arguments
from tern.training.early_stopping import EarlyStopping
from tern.training.fp16 import Fp16Precision
from tern.training.losses.custom import WholeMatrixLoss
from tern.training.module import RetrievalModule
from tern.training.monitor import LossMonitor
from tern.training.wise_ft import WiseFT


def make_trainer(
    module: RetrievalModule, device: torch.device, logger: Logger, best: BestWeights, *, validates_start: bool
) -> pl.Trainer:
    """A trainer that uses the existing process group. The user's arguments override tern's.

    With `validates_start`, it runs a full validation before the first step.
    """
    settings = module.settings.trainer
    out = Path(module.settings.out)
    custom_arguments = instantiate(dict(settings.model_extra or {}), "trainer")
    custom_callbacks = _as_list(custom_arguments.pop("callbacks", None))
    custom_plugins = _as_list(custom_arguments.pop("plugins", None))
    for callback in custom_callbacks:
        if not isinstance(callback, pl.Callback):
            raise TernError(f"trainer.callbacks takes objects of pytorch_lightning.Callback; got {callback!r}.")
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:  # the default changes with each resume
            callback.dirpath = str(out.resolve() / "checkpoints")

    def has_callback(kind: type) -> bool:
        return any(isinstance(callback, kind) for callback in custom_callbacks)

    precision = resolve_precision(settings.precision, device)
    fp16_plugins = [Fp16Precision(device, module.settings.data.batch_size)] if precision == "16-mixed" else []
    monitor = LossMonitor(module)
    early_stopping = EarlyStopping(module)
    checkpoints = Checkpoints(module, monitor, early_stopping)
    arguments = {
        **hardware_arguments(device),
        "strategy": _ddp_strategy(module) if world_size() > 1 else "auto",
        "precision": None if fp16_plugins else precision,  # Lightning refuses to be told twice
        "max_epochs": module.plan.epochs,
        **_validation_arguments(module),
        "log_every_n_steps": module.plan.log_interval,
        "num_sanity_val_steps": -1 if validates_start else 0,
        "default_root_dir": out,
        "logger": logger,
        "callbacks": [WiseFT(best), checkpoints, monitor, best, early_stopping, *custom_callbacks],
        "plugins": [ExistingProcessGroup(), checkpoints.writer, *fp16_plugins, *custom_plugins],
        "use_distributed_sampler": False,
        # Lightning's versions of these run only where the user asks for them.
        "enable_checkpointing": has_callback(ModelCheckpoint),
        "enable_progress_bar": has_callback(ProgressBar),
        "enable_model_summary": has_callback(ModelSummary),
    }
    try:
        return pl.Trainer(**arguments | custom_arguments)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise TernError(f"Lightning refuses these trainer settings: {error}") from error


def _validation_arguments(module: RetrievalModule) -> dict[str, Any]:
    """For `validation.times`, count batches across epochs. Lightning's default is to validate after each epoch."""
    if not module.settings.validation.times:
        return {}
    batches = module.plan.validation_interval * module.settings.trainer.accumulate_grad_batches
    return {"val_check_interval": batches, "check_val_every_n_epoch": None}


def _ddp_strategy(module: RetrievalModule) -> DDPStrategy:
    """Custom parts may leave weights without a gradient, and may update buffers, as batch normalisation does."""
    has_custom_parts = bool(foreign_targets(module.model.description)) or isinstance(module.loss, WholeMatrixLoss)
    return DDPStrategy(
        gradient_as_bucket_view=True,
        broadcast_buffers=has_custom_parts,
        find_unused_parameters=has_custom_parts or not module.model.text.backbone.uses_all_weights,
    )


def _as_list(value: Any) -> list[Any]:
    """Make a list from None, one object, a list, or a config's mapping of names to objects."""
    if value is None:
        return []
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    return [value]
