"""A training run from start to end."""

import logging
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import SLURMEnvironment
from pytorch_lightning.loggers import Logger, WandbLogger
from pytorch_lightning.strategies import DDPStrategy

from tern.data.collection import Collection
from tern.data.regions import READY_FEATURES
from tern.data.store import Store
from tern.distributed import from_leader
from tern.errors import TernError
from tern.evaluation.metrics import RECALL_DEPTHS
from tern.files import sole_writer
from tern.models.config import HeadSettings, ModelConfig
from tern.models.dual_encoder import DualEncoder
from tern.models.heads import HeadsEncoder
from tern.models.reasoning import ReasoningEncoder
from tern.models.run import LAST_CHECKPOINT
from tern.models.text import TextBackbone
from tern.models.text_cache import FrozenStates
from tern.pretrained import is_dual_encoder
from tern.training.batches import TrainingBatches
from tern.training.checkpoints import Checkpoints
from tern.training.config import TrainConfig
from tern.training.launch import process_group
from tern.training.loggers import make_logger
from tern.training.module import RetrievalModule
from tern.training.monitor import Monitor
from tern.training.resume import open_run
from tern.training.validation import Validation

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    best: dict[str, float]  # the validation metrics of the weights that were kept; empty if nothing was left to do
    stopped: bool = False  # by SIGTERM, before the last step
    kept_start: bool = False  # no epoch beat the pretrained model


def fit(config: TrainConfig) -> Outcome:
    """Train into `config.out`, continuing the run there if there is one."""
    store, out, hardware = Store(Path(config.data.path)), Path(config.out), config.trainer
    with (
        process_group(hardware.accelerator, hardware.devices, hardware.num_nodes) as fabric,
        ExitStack() as stack,
    ):
        from_leader(lambda: stack.enter_context(sole_writer(out)))
        torch.manual_seed(config.seed)
        model = _new_model(config.model, store).to(fabric.device)
        run_id, steps_taken = from_leader(lambda: open_run(config, model, store.collection.digest))
        module, validation = _assemble(config, store, model, fabric)
        if steps_taken >= module.total_steps:
            log.info("%s has already taken its %d steps. Raise trainer.max_epochs to go on.", out, steps_taken)
            return Outcome({})
        if steps_taken:
            log.info("Continuing after step %d of %d.", steps_taken, module.total_steps)

        logger = make_logger(config.logger, out, run_id)
        if isinstance(logger, WandbLogger) and fabric.is_global_zero:
            logger.log_hyperparams(asdict(config))
            stack.push(lambda failure, *_: logger.experiment.finish(exit_code=int(failure is not None)))
        monitor = Monitor(module)
        checkpoints = Checkpoints(module, monitor)
        trainer = _trainer(module, fabric, logger, [monitor, validation], checkpoints)
        trainer.fit(module, ckpt_path=out / LAST_CHECKPOINT if steps_taken else None, weights_only=True)
        return Outcome(validation.best, trainer.global_step < module.total_steps, validation.best_step == 0)


def _new_model(config: ModelConfig | HeadSettings, store: Store) -> DualEncoder:
    if isinstance(config, ModelConfig):
        return ReasoningEncoder(config, store.spec, TextBackbone(config, config.text_model, pretrained=True))
    if store.spec.extractor == READY_FEATURES or not is_dual_encoder(str(store.spec.extractor)):
        raise TernError(
            f"This experiment starts from the CLIP or SigLIP model that prepared the store, but {store.folder} holds "
            f"{store.spec}. Prepare it with --extractor siglip2, or train with experiment=small."
        )
    return HeadsEncoder(str(store.spec.extractor), config)


def _assemble(
    config: TrainConfig, store: Store, model: DualEncoder, fabric: Fabric
) -> tuple[RetrievalModule, Validation]:
    train, val = training_splits(store.collection, config.data.val_share)
    val = val.head(config.validation.images)
    backbone = model.text_backbone
    ids = backbone.tokenizer(train.captions)
    texts = FrozenStates(backbone, ids).filled() if backbone.frozen else ids
    batches = TrainingBatches(
        store,
        train,
        texts,
        model,
        config.data,
        seed=config.seed,
        rank=fabric.global_rank,
        ranks=fabric.world_size,
    )
    log.info(
        "Training on %d images and %d captions, in %d steps an epoch; validating on %d images.",
        *(len(train), len(texts), batches.steps_an_epoch, len(val)),
    )
    if (steps := batches.steps_an_epoch * config.trainer.max_epochs) < 2 * config.optim.warmup_steps:
        log.warning(
            "A run of %d steps will learn little, as its rate warms up over %d. "
            "For so little data, lower data.batch_size or raise trainer.max_epochs.",
            *(steps, config.optim.warmup_steps),
        )
    if len(val) <= max(RECALL_DEPTHS):
        log.warning("Among %d validation images even a random model scores high, so rsum says little.", len(val))
    module = RetrievalModule(model, batches, config)
    return module, Validation(module, val)


def training_splits(collection: Collection, val_share: float) -> tuple[Collection, Collection]:
    """The train and val splits. Where the data lacks them, images are held out, the same ones for every `seed`."""
    if not collection.captions:
        raise TernError("Training needs captions, and this store has none. Prepare it from a caption file.")
    train = collection.split("train") if collection.has_splits else collection
    if any(image.split == "val" for image in collection.images):
        val = collection.split("val")
    else:
        train, val = train.hold_out(val_share, seed=0)
        log.info("The data has no val split, so %d images are held out by a seeded hash of their ids.", len(val))
    if len(train) < 2:
        raise TernError("Training needs at least two images, so that a caption has a wrong one to be told from.")
    return train, val


def _trainer(
    module: RetrievalModule, fabric: Fabric, logger: Logger, callbacks: list[pl.Callback], checkpoints: Checkpoints
) -> pl.Trainer:
    """A trainer in the process group that `fabric` has set up."""
    precision, on_gpu = module.config.trainer.precision, fabric.device.type == "cuda"
    if on_gpu:
        torch.set_float32_matmul_precision("high")  # TF32
    if precision == "auto":
        precision = "bf16-mixed" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "32-true"
    # Lightning's requeueing saves from inside a signal handler, in the middle of a step.
    cluster = [SLURMEnvironment(auto_requeue=False)] if isinstance(_cluster(fabric), SLURMEnvironment) else []
    ddp = DDPStrategy(gradient_as_bucket_view=True, broadcast_buffers=False)  # no step changes a buffer
    return pl.Trainer(
        accelerator=fabric.device.type,
        devices=fabric.world_size // _nodes(fabric),
        num_nodes=_nodes(fabric),
        strategy=ddp if fabric.world_size > 1 else "auto",
        precision=precision,  # type: ignore[arg-type]
        max_epochs=-1,
        max_steps=module.total_steps,
        logger=logger,
        callbacks=[checkpoints.sigterm, *callbacks, checkpoints],
        plugins=[checkpoints.writer, *cluster],
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def _cluster(fabric: Fabric) -> object:
    return getattr(fabric.strategy, "cluster_environment", None)


def _nodes(fabric: Fabric) -> int:
    return getattr(fabric.strategy, "num_nodes", 1)
