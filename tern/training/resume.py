"""Begins a run's folder, or checks that the one there is this very run."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from tern.data.seen_photos import SeenPhotos
from tern.data.store import Store
from tern.errors import TernError
from tern.evaluation.origin import flattened
from tern.io.files import replacing_file, replacing_folder
from tern.models.dual_encoder import DualEncoder
from tern.models.run import CONFIG, DIGESTS, LAST_CHECKPOINT, NOT_SAVED_YET, RUN, SavedRun
from tern.models.saving import describe_model, read_checkpoint, read_weights, write_manifest
from tern.runtime.targets import TARGET, describe
from tern.training.settings import HINGE, INFONCE, TrainSettings

# Where and how long a run goes on may change, but not what it learns from each step.
_MAY_CHANGE = ("out", "trust_code", "data.path", "data.workers", "model.kind", "trainer.", "logger")
_MAY_NOT = ("trainer.limit_train_batches", "trainer.overfit_batches", "trainer.fast_dev_run", "trainer.accumulate_grad")


@dataclass(frozen=True)
class Progress:
    """How far the run in a folder has come."""

    origin: dict[str, Any]  # for its manifest: an id that lasts through resumes, and digests of its data
    steps: int = 0  # of the optimiser
    next_step: int = 0  # the number of the next batch, counted over all epochs
    was_stopped: bool = False  # by a callback, under the same trainer settings as now
    best: dict[str, float] = field(default_factory=dict)
    start: dict[str, float] = field(default_factory=dict)


def recorded(settings: TrainSettings) -> dict[str, Any]:
    """The settings as `config.yaml` holds them."""
    plain, paths = describe(settings.model_dump(by_alias=True)), settings.data.path
    plain["data"]["path"] = paths if len(paths) > 1 else paths[0]
    if dimensions := settings.matryoshka.dimensions:
        plain["loss"]["dimensions"] = dimensions
    return dict(plain)


def read_progress(settings: TrainSettings, model: DualEncoder, stores: Sequence[Store]) -> Progress:
    """Refuse a folder that holds anything but this run. Writes nothing."""
    out, data = Path(settings.out), " ".join(store.collection.digest for store in stores)
    RUN.check_replaceable(out)
    roles = {"group_field": settings.data.group_field, "weight_field": settings.data.weight_field}
    digests = {"data": data, "features": " ".join(store.features_digest() for store in stores)}
    if not (out / LAST_CHECKPOINT).exists():
        if RUN.holds(out) and not (out / NOT_SAVED_YET).exists():
            raise TernError(f"{out} holds a model but no {LAST_CHECKPOINT} to continue from. Choose a new folder.")
        RUN.check_disposable(out)
        return Progress({"id": uuid.uuid4().hex[:12], "roles": roles} | digests)
    run, now = SavedRun.open(out), _flatten(recorded(settings))
    with RUN.opening(out, yaml.YAMLError):
        saved = _flatten(_upgraded(yaml.safe_load((out / CONFIG).read_bytes()), run))
    fixed = (key for key in saved | now if key.startswith(_MAY_NOT) or not key.startswith(_MAY_CHANGE))
    changes = [f"{key}={saved.get(key)} (now {now.get(key)})" for key in fixed if saved.get(key) != now.get(key)]
    # A run of version 1 has no digest of its features until it is first continued.
    if run.features != model.features or any(run.origin.get(key, own) != own for key, own in digests.items()):
        for store in stores:
            store.check_finite(np.arange(len(store.collection)))
        changes.append("other images, captions or features")
    if changes:
        raise TernError(
            f"{out} was started with {', '.join(changes)}. Repeat its settings to continue it, or choose a new folder."
        )
    checkpoint = read_checkpoint(out, out / LAST_CHECKPOINT)
    _check_best_weights(run)
    steps, validation = checkpoint["global_step"], checkpoint["callbacks"]["Validation"]
    was_stopped = checkpoint.get("stopped_under") == recorded(settings)["trainer"]
    best, start = validation["best"], validation.get("start", {})
    return Progress(run.origin | digests, steps, checkpoint.get("next_step", steps), was_stopped, best, start)


def open_run(settings: TrainSettings, model: DualEncoder, progress: Progress, seen: SeenPhotos) -> None:
    out, origin = Path(settings.out), progress.origin | {"finished": False}
    if progress.steps:
        seen.write(out / DIGESTS)
        write_manifest(out, model, origin)
    else:
        with replacing_folder(out) as folder:
            describe_model(folder, model, origin)
            seen.write(folder / DIGESTS)
            (folder / NOT_SAVED_YET).touch()
    with replacing_file(out / CONFIG) as file:
        file.write_text(yaml.safe_dump(recorded(settings), sort_keys=False, allow_unicode=True), encoding="utf-8")


def mark_finished(settings: TrainSettings, model: DualEncoder, progress: Progress) -> None:
    write_manifest(Path(settings.out), model, progress.origin | {"finished": True})


def _check_best_weights(run: SavedRun) -> None:
    """Going on may never write them again, and would then end in a run that cannot be used."""
    try:
        if run.weights.exists():
            read_weights(run)
    except TernError as error:
        raise TernError(
            f"{run.weights} is damaged. The latest weights are still in {run.folder / LAST_CHECKPOINT}, which any "
            "command takes as a model. For the best ones, train into a new folder."
        ) from error


def _upgraded(saved: dict[str, Any], run: SavedRun) -> dict[str, Any]:
    """A `config.yaml` of version 1 names no classes, holds the settings of both losses, and lacks newer ones."""
    saved["data"] = run.origin.get("fixed_settings", {}) | saved["data"]
    if "drop_last_word" in saved["model"]:
        saved["model"].setdefault("floor_regions", False)
    if TARGET in saved["model"]:
        return saved
    temperature = saved["loss"].pop("temperature")
    loss = {TARGET: INFONCE, "temperature": temperature} if temperature else {TARGET: HINGE} | saved["loss"]
    return saved | {"model": saved["model"] | {TARGET: run.model[TARGET]}, "loss": loss}


def _flatten(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flattened(settings).items() if not key.endswith("._partial_")}
