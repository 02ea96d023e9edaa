"""A run is the folder that training writes, with all that its model needs on another machine. See docs/formats.md.

This file finds a run and reads its manifest and settings, without loading torch; saving.py loads the model.
"""

import hashlib
import zipfile
from collections import abc
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tern.backbones.model_files import holds_model
from tern.backbones.pretrained import ALIASES, canonical_name
from tern.data.provenance import Weights, recorded_weights
from tern.data.seen_photos import SeenPhotos
from tern.data.store import FeatureSpec, Store
from tern.errors import TernError
from tern.io.manifest import FolderFormat
from tern.models import version_1, version_2
from tern.runtime.hub import Commit, cached_snapshot, find_commit, is_hub_name

WEIGHTS = "model.safetensors"
LAST_CHECKPOINT = "last.ckpt"
CONFIG = "config.yaml"
DIGESTS = "digests.npz"
TEXT_FILES = "text"
# Marks a run that has no checkpoint yet, to tell one that was stopped early from one whose checkpoint was deleted.
NOT_SAVED_YET = ".not-saved-yet"
_CONTENTS = (WEIGHTS, LAST_CHECKPOINT, CONFIG, DIGESTS, NOT_SAVED_YET, TEXT_FILES, "logs", "wandb", "checkpoints")
RUN = FolderFormat(kind="run", version=3, made_by="`tern train` or `tern import`", contents=_CONTENTS)
# A repository on the hub may have a plain model at its top. Its run is then in this folder, which that model's
# config.json names under this key.
RUN_SUBFOLDER = "tern"
RUN_SUBFOLDER_KEY = "tern_run"


class SavedRun(NamedTuple):
    """A run's manifest, upgraded to the current format version."""

    folder: Path
    weights: Path  # the file that was asked for: the best weights, or a checkpoint
    model: dict[str, Any]  # the settings that `build_model` takes
    features: FeatureSpec
    origin: dict[str, Any]  # what made it: its id, the digests of its data, and whether it has finished
    pretrained: dict[str, Weights]  # the pretrained models that it was built from, by name
    hub_name: str | None = None  # `user/name@commit`, if the folder is a copy in the hub's cache
    dimensions: int | None = None  # in an index's copy of a run, the width that vectors are truncated to

    @staticmethod
    def open(path: Path) -> "SavedRun":
        """`path` is the run's folder, its `model.safetensors`, or a `.ckpt` file in or below it."""
        if path.name == WEIGHTS or path.suffix == ".ckpt":
            folder = next(filter(RUN.holds, path.parents), path.parent)
            weights = path
        elif path.is_file():
            raise TernError(
                f"{path} is a file, not a run. If it is one of the authors' checkpoints, use `tern import`."
            )
        else:
            folder = path
            weights = path / WEIGHTS
        with RUN.opening(folder) as stored:
            manifest = version_2.upgrade_manifest(version_1.upgrade_manifest(stored))
            return SavedRun(
                folder=folder,
                weights=weights,
                model=dict(manifest["model"]),
                features=FeatureSpec.of(manifest, folder),
                origin=dict(manifest["origin"]),
                pretrained=recorded_weights(manifest, folder),
                dimensions=manifest.get("dimensions"),
            )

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
            config = dict(yaml.safe_load((self.folder / CONFIG).read_bytes()))
            return version_2.upgrade_config(version_1.upgrade_config(config, self.model["_target_"]))

    def seen_photos(self, *stores: Store) -> SeenPhotos | None:
        """The photos that it trained and validated on, or None if they are not known.

        An older run has no file of digests, so its photos are looked up in the stores that it was trained on. Those are
        sought among `stores`, and at the paths in its config.
        """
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
    else:
        commit = _commit_unless_pretrained(name) if is_hub_name(path) else None
        prefix = run_prefix(commit.files) if commit else None
        if commit is None or prefix is None:
            return canonical_name(name)
        snapshot = commit.download(files_needed_to_load(commit.files, prefix))
        run = SavedRun.open(snapshot / prefix)._replace(hub_name=commit.name)
    run.check_has_weights()
    return run


def stop_notice(name: str, step: int | None) -> str:
    """The notice that commands and reports give for a run whose training has not finished."""
    stopped = f"{name} was stopped before its end"
    if step is None:
        return f"{stopped}."
    if step == 0:
        return f"{stopped}: these are its starting weights, from step 0."
    return f"{stopped}: these weights are from step {step}."


def run_prefix(files: abc.Collection[str]) -> str | None:
    """What the paths of a run's files begin with, in a repository with these files. None if it holds no run."""
    prefix = f"{RUN_SUBFOLDER}/" if "config.json" in files else ""
    return prefix if f"{prefix}run.json" in files else None


def files_needed_to_load(files: abc.Collection[str], prefix: str) -> list[str]:
    """Those of a repository's files that loading its run needs. `prefix` is from `run_prefix`."""
    needed = [prefix + name for name in ("run.json", WEIGHTS, DIGESTS)]
    return [file for file in files if file in needed or file.startswith(f"{prefix}{TEXT_FILES}/")]


def _commit_unless_pretrained(name: str) -> Commit | None:
    """The commit that a hub name means. None, without asking the hub, if the cache shows that it holds no run."""
    snapshot = cached_snapshot(name)
    if snapshot and f'"{RUN_SUBFOLDER_KEY}"'.encode() not in (snapshot / "config.json").read_bytes():
        return None
    return find_commit(name)
