"""Creates a run's folder, or checks that the run there has the same settings and data, and so may be resumed."""

import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tern.data.seen_photos import SeenPhotos
from tern.errors import TernError
from tern.evaluation.origin import flattened
from tern.io.files import replacing_file, replacing_folder
from tern.models.dual_encoder import DualEncoder
from tern.models.history import start_history
from tern.models.run import CONFIG, DIGESTS, LAST_CHECKPOINT, NOT_SAVED_YET, RUN, SavedRun
from tern.models.saving import describe_model, read_checkpoint, read_weights, write_manifest
from tern.training.best_weights import BestWeights
from tern.training.early_stopping import EarlyStopping
from tern.training.migration import DATA_STATE, upgrade_progress
from tern.training.settings import TrainSettings
from tern.training.sources.base import BatchSource

# Prefixes of the settings that may change on resuming, and the exceptions among them. Where and how long a run trains
# may change, but not what it learns from each step.
_MAY_CHANGE = (
    "out",
    "trust_code",
    "data.path",
    "data.images",
    "data.catalogue",
    "data.workers",
    "model.kind",
    "trainer.",
    "logger",
    "validation.times",
    "validation.patience",
)
_MAY_NOT = ("trainer.limit_train_batches", "trainer.overfit_batches", "trainer.fast_dev_run", "trainer.accumulate_grad")


@dataclass(frozen=True)
class RunState:
    """The training progress of the run in a folder."""

    origin: dict[str, Any]  # for its manifest: an id that lasts through resumes, and the fingerprint of its data
    steps: int = 0  # of the optimiser
    next_step: int = 0  # the number of the next batch, counted over all epochs
    was_stopped: bool = False  # by a callback, under the same trainer settings as now
    validations_since_best: int = 0  # as early stopping counts them
    best: dict[str, float] = field(default_factory=dict)  # the validation metrics of its best weights
    start: dict[str, float] = field(default_factory=dict)  # the validation metrics of its starting weights


def read_run_state(settings: TrainSettings, model: DualEncoder, source: BatchSource) -> RunState:
    """Read the state of the run in `settings.out`. Refuses a folder that holds anything else. Writes nothing."""
    out = Path(settings.out)
    RUN.check_replaceable(out)
    fingerprint = source.fingerprint()
    if not (out / LAST_CHECKPOINT).exists():
        if RUN.holds(out) and not (out / NOT_SAVED_YET).exists():
            raise TernError(f"{out} holds a model but no {LAST_CHECKPOINT} to continue from. Choose a new folder.")
        RUN.check_disposable(out)
        roles = {"group_field": settings.data.group_field, "weight_field": settings.data.weight_field}
        return RunState({"id": uuid.uuid4().hex[:12], "roles": roles} | fingerprint)

    run = SavedRun.open(out)
    config = settings.as_config()
    changes = _changed_settings(run, config)
    # A digest that the run has not recorded cannot be compared. It is recorded from now on.
    changed_digests = {name for name, digest in fingerprint.items() if run.origin.get(name, digest) != digest}
    has_other_data = bool(changed_digests - {"hard_captions"}) or run.features != model.features
    if has_other_data:
        source.check_images(source.train.image_ids + source.val.image_ids)
        changes.append("other images, captions or features")
    if changes:
        remedy = "Restore its data and repeat its settings" if has_other_data else "Repeat its settings"
        raise TernError(
            f"{out} was started with {', '.join(changes)}. {remedy} to continue it, or choose a new folder."
        )
    if "hard_captions" in changed_digests:
        raise TernError(
            f"{out} was started with other hard captions, made by another version of spaCy, its model or tern. "
            "Install those versions to continue it, or choose a new folder."
        )
    checkpoint = read_checkpoint(out, out / LAST_CHECKPOINT)
    upgrade_progress(checkpoint, source.steps_per_epoch)
    _check_best_weights(run)
    validation = checkpoint["callbacks"][BestWeights.state_key]
    early_stopping = checkpoint["callbacks"].get(EarlyStopping.state_key, {})
    return RunState(
        origin=run.origin | fingerprint,
        steps=checkpoint["global_step"],
        next_step=checkpoint[DATA_STATE]["next_step"],
        was_stopped=_without_nulls(checkpoint["stopped_under"] or {}) == _without_nulls(config["trainer"]),
        validations_since_best=early_stopping.get("validations_since_best", 0),
        best=validation["best"],
        start=validation["start"],
    )


def open_run(settings: TrainSettings, model: DualEncoder, state: RunState, seen: SeenPhotos) -> None:
    """Write the run's files, except its weights, and mark it as unfinished."""
    out = Path(settings.out)
    origin = state.origin | {"finished": False}
    if state.steps:
        seen.write(out / DIGESTS)
        write_manifest(out, model, origin)
    else:
        with replacing_folder(out) as folder:
            describe_model(folder, model, origin)
            seen.write(folder / DIGESTS)
            (folder / NOT_SAVED_YET).touch()
    start_history(out, state.steps)
    with replacing_file(out / CONFIG) as file:
        file.write_text(yaml.safe_dump(settings.as_config(), sort_keys=False, allow_unicode=True), encoding="utf-8")


def mark_finished(settings: TrainSettings, model: DualEncoder, state: RunState) -> None:
    write_manifest(Path(settings.out), model, state.origin | {"finished": True})


def _changed_settings(run: SavedRun, config: dict[str, Any]) -> list[str]:
    """Each setting that may not change and has, as `key=old (now new)`."""
    saved, now = flattened(run.config()), flattened(config)
    if not saved:
        raise TernError(f"{run.folder} has no {CONFIG}, so it cannot be continued. Choose a new folder.")
    changes = []
    for key in saved | now:
        may_change = key.startswith(_MAY_CHANGE) and not key.startswith(_MAY_NOT)
        if not may_change and not key.endswith("._partial_") and saved.get(key) != now.get(key):
            changes.append(f"{key}={saved.get(key)} (now {now.get(key)})")
    return changes


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    """A setting that is null equals one that is not recorded."""
    return {key: value for key, value in settings.items() if value is not None}


def _check_best_weights(run: SavedRun) -> None:
    """Refuse damaged best weights. Further training might never overwrite them, which would leave an unusable run."""
    try:
        if run.weights.exists():
            read_weights(run)
    except TernError as error:
        raise TernError(
            f"{run.weights} is damaged. The latest weights are still in {run.folder / LAST_CHECKPOINT}, which any "
            "command takes as a model. For the best ones, train into a new folder."
        ) from error
