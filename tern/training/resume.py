"""Begins a run's folder, or checks that the one there is this very run."""

import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import yaml

from tern.errors import TernError
from tern.files import replacing_file, replacing_folder
from tern.models.dual_encoder import DualEncoder
from tern.models.run import CONFIG, LAST_CHECKPOINT, NOT_SAVED_YET, RUN, describe_model
from tern.training.config import TrainConfig

_MAY_CHANGE = ("out", "data.path", "trainer.", "logger.")  # where and how long it runs, not what it learns


def open_run(config: TrainConfig, model: DualEncoder, data_digest: str) -> tuple[str, int]:
    """Returns the run's id, which stays the same when it is resumed, and how many steps it has taken."""
    out = Path(config.out)
    RUN.check_replaceable(out)
    if (out / LAST_CHECKPOINT).exists():
        with RUN.opening(out) as manifest:
            _check_same_run(manifest, config, model, data_digest)
            steps = torch.load(out / LAST_CHECKPOINT, "cpu", weights_only=True, mmap=True)["global_step"]
            run_id = manifest["origin"]["id"]
    elif RUN.holds(out) and not (out / NOT_SAVED_YET).exists():
        raise TernError(f"{out} holds a model but no {LAST_CHECKPOINT} to continue from. Choose a new folder.")
    else:
        run_id, steps = uuid.uuid4().hex[:12], 0
        RUN.check_disposable(out)
        with replacing_folder(out) as folder:
            describe_model(folder, model, {"id": run_id, "data": data_digest})
            (folder / NOT_SAVED_YET).touch()
    with replacing_file(out / CONFIG) as file:
        file.write_text(yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True), encoding="utf-8")
    return run_id, steps


def _check_same_run(manifest: dict[str, Any], config: TrainConfig, model: DualEncoder, data_digest: str) -> None:
    saved = _flatten(yaml.safe_load(Path(config.out, CONFIG).read_text(encoding="utf-8")))
    changes = [
        f"{key}={saved[key]} (now {value})"
        for key, value in _flatten(asdict(config)).items()
        if saved.get(key, value) != value and not key.startswith(_MAY_CHANGE)
    ]
    if manifest["origin"]["data"] != data_digest or manifest["features"] != asdict(model.features):
        changes.append("other images, captions or features")
    if changes:
        raise TernError(
            f"{config.out} was started with {', '.join(changes)}. "
            "Repeat its settings to continue it, or choose a new folder."
        )


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
