"""`tern fetch`: downloads the pretrained models that later commands will load, for nodes without a network."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tern.backbones.halves import is_dual_encoder, load_backbone, text_half
from tern.backbones.model_files import holds_model
from tern.backbones.pretrained import DEFAULT_MODEL, canonical_name
from tern.backbones.weights import identify, locate_model
from tern.data.provenance import Weights
from tern.data.regions import READY_FEATURES
from tern.data.reranker_data import origins_in
from tern.data.store import STORE, FeatureSpec, Store
from tern.errors import TernError
from tern.index.format import INDEX
from tern.language.spacy_model import find_spacy_model
from tern.models.architecture import build_model
from tern.models.run import RUN, SavedRun, find_model
from tern.models.settings import HEADS
from tern.rerank.extraction import models_to_fetch, requested_extractors
from tern.runtime.hub import Commit, ask_for_commit, is_hub_name

log = logging.getLogger(__name__)


def fetch(model: dict[str, Any] | None, extractor: str | None, folders: Sequence[Path], *, graphs: bool) -> None:
    """Load each model once, which leaves exactly the files that it needs in the hub's cache.

    `model` is an experiment's config of that name, whose text encoder is wanted. `folders` are stores, runs and indexes
    made elsewhere, or pretrained models. One that is a name on the hub is brought up to its latest commit, which
    loading never does. `graphs` adds the models behind Attribute-Graphs.
    """
    commits = [ask_for_commit(folder.as_posix()) for folder in folders if is_hub_name(folder)]
    local_folders = [folder for folder in folders if not is_hub_name(folder)]
    if model:
        model = dict(model)
        pretrained = model.pop("pretrained", None)
        extractor = extractor or pretrained
    if not extractor and not folders:
        extractor = DEFAULT_MODEL

    for name, recorded in _image_models(commits, local_folders, extractor, graphs).items():
        located = locate_model(name, recorded)
        load_backbone(located, torch.device("cpu"))
        if is_dual_encoder(located):
            text_half(located)
        log.info("On disk: %s, %s.", name, _version(identify(located)))
    for commit in commits:
        if commit.is_latest:
            commit.make_current()
            log.info("%s now means %s.", commit.repository, commit.name)
    if model and model["_target_"] != HEADS:  # whose backbones are the extractor's halves
        stand_in = FeatureSpec(extractor=READY_FEATURES, width=model.get("heads", 1), has_boxes=True, has_whole=True)
        for name, weights in build_model(model, stand_in).pretrained.items():
            log.info("On disk: %s, %s.", name, _version(weights))
    log.info("On disk: %s, for SPICE.", find_spacy_model().name)


def _image_models(
    commits: list[Commit], folders: list[Path], extractor: str | None, graphs: bool
) -> dict[str, Weights | None]:
    """The names of the models that read photos, each with the weights that a store, run or index recorded for it."""
    needed: dict[str, Weights | None] = {}
    for commit in commits:
        found = find_model(Path(commit.name))
        needed |= {found: None} if isinstance(found, str) else _extractors_of(found.folder)
    for folder in folders:
        needed |= {canonical_name(str(folder)): None} if holds_model(folder) else _extractors_of(folder)
    if extractor and extractor != READY_FEATURES:
        needed.setdefault(canonical_name(extractor), None)
    for name in models_to_fetch(dict.fromkeys(requested_extractors(graphs=graphs)), Path()):
        needed.setdefault(name, None)
    return needed


def _extractors_of(folder: Path) -> dict[str, Weights | None]:
    """The models that read photos for a store, a run or an index. A run holds its text encoder itself."""
    if STORE.holds(folder):
        kind, features = STORE, Store(folder).spec
    elif RUN.holds(folder):
        kind, features = RUN, SavedRun.open(folder).features
    elif INDEX.holds(folder):
        kind, features = INDEX, SavedRun.open(folder / "model").features
    else:
        raise TernError(
            f"{folder} is no store, run or index. Give one of those, or a setting such as experiment=small."
        )
    needed: dict[str, Weights | None] = {}
    if features.extractor not in (None, READY_FEATURES):
        needed[str(features.extractor)] = features.weights
    return needed | models_to_fetch(origins_in(kind, folder), folder)


def _version(weights: Weights) -> str:
    return f"revision {weights.revision:.12}" if weights.revision else f"weights {weights.sha256:.12}"
