"""The run: a folder with all that a trained model needs on another machine. See docs/formats.md."""

import hashlib
import zipfile
from collections import abc
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tern.backbones.model_files import holds_model, other_commit
from tern.backbones.pretrained import ALIASES, canonical_name
from tern.data.provenance import Weights, recorded_weights
from tern.data.seen_photos import SeenPhotos
from tern.data.store import FeatureSpec, Store
from tern.errors import TernError
from tern.io.manifest import FolderFormat
from tern.models import version_2
from tern.runtime.hub import is_hub_name

WEIGHTS = "model.safetensors"
LAST_CHECKPOINT = "last.ckpt"
CONFIG = "config.yaml"
DIGESTS = "digests.npz"
TEXT_FILES = "text"
NOT_SAVED_YET = ".not-saved-yet"  # tells a run that died young from one whose checkpoint was tidied away
_CONTENTS = (WEIGHTS, LAST_CHECKPOINT, CONFIG, DIGESTS, NOT_SAVED_YET, TEXT_FILES, "logs", "wandb", "checkpoints")
RUN = FolderFormat(kind="run", version=3, made_by="`tern train` or `tern import`", contents=_CONTENTS)


class SavedRun(NamedTuple):
    """A run's manifest, in today's terms whichever version wrote it."""

    folder: Path
    weights: Path  # the file that was asked for: the best weights, or a checkpoint
    model: dict[str, Any]  # the settings that `build_model` takes
    features: FeatureSpec
    origin: dict[str, Any]
    pretrained: dict[str, Weights]  # each model that it came from, by name
    hub_name: str | None = None  # `user/name@commit`, if the folder is a copy in the hub's cache
    dimensions: int | None = None  # to which an index's copy cuts its vectors

    @staticmethod
    def open(path: Path) -> "SavedRun":
        """`path` is the run's folder, its `model.safetensors`, or a `.ckpt` file in or below it."""
        from tern.models.version_1 import model_of_version_1  # with pydantic, which an idle `tern index` can spare

        if path.name == WEIGHTS or path.suffix == ".ckpt":
            folder, weights = next(filter(RUN.holds, path.parents), path.parent), path
        elif path.is_file():
            raise TernError(
                f"{path} is a file, not a run. If it is one of the authors' checkpoints, use `tern import`."
            )
        else:
            folder, weights = path, path / WEIGHTS
        with RUN.opening(folder) as manifest:
            model = model_of_version_1(manifest) if manifest["version"] == 1 else dict(manifest["model"])
            features, pretrained = FeatureSpec.of(manifest, folder), recorded_weights(manifest, folder)
            origin = dict(manifest["origin"])
            if manifest["version"] < 3:
                origin["fixed_settings"] = version_2.FIXED_SETTINGS
            return SavedRun(folder, weights, model, features, origin, pretrained, None, manifest.get("dimensions"))

    @property
    def roles(self) -> dict[str, str | None]:
        """The `group_field` and `weight_field` that its training chose."""
        return dict(self.origin.get("roles", {}))

    def check_has_weights(self) -> None:
        if not self.weights.is_file():
            raise TernError(f"{self.folder} has no {self.weights.name} yet. Train it to the end of an epoch.")

    def config(self) -> dict[str, Any]:
        """The settings of its training. Empty for one that was imported, copied or downloaded."""
        if not (self.folder / CONFIG).exists():
            return {}
        with RUN.opening(self.folder, yaml.YAMLError):
            return dict(yaml.safe_load((self.folder / CONFIG).read_bytes()))

    def seen_photos(self, *stores: Store) -> SeenPhotos | None:
        """None if it does not say. An older run's are found again in its stores, which these may be."""
        if (self.folder / DIGESTS).exists():
            with RUN.opening(self.folder, zipfile.BadZipFile):
                return SeenPhotos.read(self.folder / DIGESTS)
        return version_2.find_seen_photos(stores, self.origin, self.config())

    def weights_hash(self) -> str:
        with self.weights.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()


def find_model(path: Path) -> SavedRun | str:
    """The run at `path`, or else the name of the pretrained model that `path` stands for.

    A run on the hub is downloaded, unless it is in the cache.
    """
    name = path.as_posix()
    if RUN.holds(path) or not (name in ALIASES or holds_model(path) or is_hub_name(path)):
        run = SavedRun.open(path)
    elif is_hub_name(path) and (commit := other_commit(name)) and is_run_repository(commit.files):
        run = SavedRun.open(commit.download(filter(is_needed_to_load, commit.files)))._replace(hub_name=commit.name)
    else:
        return canonical_name(name)
    run.check_has_weights()
    return run


def stop_notice(name: str, step: int | None) -> str:
    """What every output says of a run that has not finished."""
    weights = {None: "", 0: ": these are its starting weights, from step 0"}.get(
        step, f": these weights are from step {step}"
    )
    return f"{name} was stopped before its end{weights}."


def is_run_repository(files: abc.Collection[str]) -> bool:
    return "run.json" in files and "config.json" not in files


def is_needed_to_load(file: str) -> bool:
    """`file` is a path within a run."""
    return file in ("run.json", WEIGHTS, DIGESTS) or file.startswith(f"{TEXT_FILES}/")
