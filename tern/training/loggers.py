"""Makes the logger for training metrics: CSV files, TensorBoard, Weights & Biases, or any logger of Lightning's."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger

from tern.data.collection import Collection
from tern.data.relation import Relation
from tern.errors import TernError
from tern.evaluation.ranking import FirstHits, top_items
from tern.runtime.distributed import from_leader
from tern.runtime.targets import make
from tern.training.settings import LoggerSettings

log = logging.getLogger(__name__)

_SAMPLE_QUERIES = 16


def make_logger(config: Any, run: Path, run_id: str) -> Logger:
    """Make the logger that the setting `logger` describes, for the folder `run`. W&B resumes its run by `run_id`."""
    if not isinstance(config, LoggerSettings):
        return make(Logger, config, "logger")
    if config.kind == "csv":
        return CSVLogger(run, name="logs")
    if config.kind == "tensorboard":
        try:
            return TensorBoardLogger(run, name="logs", version="tensorboard", default_hp_metric=False)
        except ModuleNotFoundError:
            raise TernError("logger=tensorboard needs tern's `tensorboard` extra: pip install tensorboard") from None
    is_offline = from_leader(_cannot_log_in) if config.offline is None else config.offline
    mode = "offline" if is_offline else None  # Lightning's own `offline` would stay in the process's environment
    name = config.name or run.resolve().name
    return WandbLogger(project=config.project, entity=config.entity, name=name, id=run_id, save_dir=run, mode=mode)


def log_retrievals(logger: object, scores: np.ndarray, collection: Collection, relation: Relation, step: int) -> None:
    """Log to W&B the top image for a fixed sample of validation captions. `scores` is [captions, images]."""
    if not isinstance(logger, WandbLogger):
        return
    queries = np.unique(np.linspace(0, len(scores) - 1, _SAMPLE_QUERIES).astype(int))
    owners = collection.caption_images[queries]
    right = relation.weights(queries) > 0
    hits = FirstHits(scores[queries].max(axis=1, where=right, initial=-np.inf))
    hits.add(scores[queries], right)
    best = [collection.images[column] for column in top_items(scores[queries], right, 1)[:, 0]]
    rows = [
        [collection.captions[query], collection.image_ids[owner], int(rank) + 1, found.id, "".join(found.captions[:1])]
        for query, owner, rank, found in zip(queries, owners, hits.ranks(), best, strict=True)
    ]
    logger.log_table("val/retrievals", ["query", "its image", "rank", "found", "a caption of that"], rows, step=step)


def _cannot_log_in() -> bool:
    """Ask wandb whether it has a key that its server accepts. Left to itself, it would prompt, or retry for minutes."""
    import wandb  # slow to import

    if wandb.run is not None or wandb.setup().settings.mode != "online":  # the user has settled it with wandb
        return False
    try:
        if wandb.login(prompt=False, verify=True):
            return False
        log.info("No W&B key was found, so W&B logs offline. Upload later with `wandb sync`.")
    except wandb.errors.AuthenticationError as error:  # also if there is no network
        log.warning("W&B logs offline, for `wandb sync` later. Check the network and `wandb login`. %s", error)
    return True
