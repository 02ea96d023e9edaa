"""`tern fetch`: loads each model that later commands will, so that it is on disk for nodes without a network."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tern.backbones.dual import text_half
from tern.backbones.image import load_backbone
from tern.backbones.model_files import holds_model
from tern.backbones.pretrained import DEFAULT_MODEL, canonical_name, is_dual_encoder
from tern.backbones.weights import identify, locate_model
from tern.data.graphs import graph_origin
from tern.data.provenance import Weights, recorded_weights
from tern.data.regions import READY_FEATURES
from tern.data.store import STORE, FeatureSpec, Store
from tern.errors import TernError
from tern.index.format import INDEX
from tern.language.spacy_model import find_spacy_model
from tern.models.architecture import build_model
from tern.models.run import RUN, SavedRun, find_model
from tern.models.settings import HEADS
from tern.rerank.builder import DESCRIBER, DETECTOR
from tern.runtime.hub import ask_for_commit, is_hub_name

log = logging.getLogger(__name__)


def fetch(model: dict[str, Any] | None, extractor: str | None, folders: Sequence[Path], *, graphs: bool) -> None:
    """`model` holds an experiment's settings of that group. `folders` are stores, runs and indexes made elsewhere,
    or pretrained models. One that is a name on the hub is brought up to its latest commit, which loading never does.
    """
    needed: dict[str, Weights | None] = {}
    on_hub = [ask_for_commit(folder.as_posix()) for folder in folders if is_hub_name(folder)]
    for commit in on_hub:
        found = find_model(Path(commit.name))
        needed |= {found: None} if isinstance(found, str) else _extractors_of(found.folder)
    for folder in (folder for folder in folders if not is_hub_name(folder)):
        needed |= {canonical_name(str(folder)): None} if holds_model(folder) else _extractors_of(folder)
    for name in (extractor or (None if folders else DEFAULT_MODEL), *(DETECTOR, DESCRIBER) * graphs):
        if name not in (None, READY_FEATURES):
            needed.setdefault(canonical_name(str(name)), None)
    for name, recorded in needed.items():
        located = locate_model(name, recorded)
        load_backbone(located, torch.device("cpu"))
        if is_dual_encoder(located):
            text_half(located)
        log.info("On disk: %s, %s.", name, _version(identify(located)))
    for commit in (commit for commit in on_hub if commit.is_latest):
        commit.make_current()
        log.info("%s now means %s.", commit.repository, commit.name)
    if model and model["_target_"] != HEADS:  # whose backbones are the extractor's halves
        heads = model.get("heads", 1)
        stand_in = FeatureSpec(extractor=READY_FEATURES, width=heads, has_boxes=True, has_whole=True)
        for name, weights in build_model(model, stand_in).pretrained.items():
            log.info("On disk: %s, %s.", name, _version(weights))
    log.info("On disk: %s, for SPICE.", find_spacy_model().name)


def _extractors_of(folder: Path) -> dict[str, Weights | None]:
    """The models that read photos for a store, a run or an index. A run holds its own text encoder."""
    kind = next((kind for kind in (STORE, RUN, INDEX) if kind.holds(folder)), None)
    if kind is None:
        raise TernError(
            f"{folder} is no store, run or index. Give one of those, or a setting such as experiment=small."
        )
    spec = (
        Store(folder).spec if kind is STORE else SavedRun.open(folder / "model" if kind is INDEX else folder).features
    )
    needed = {} if spec.extractor in (None, READY_FEATURES) else {str(spec.extractor): spec.weights}
    if origin := graph_origin(kind, folder):
        recorded = recorded_weights(origin, folder)
        needed |= {origin[role]: recorded.get(origin[role]) for role in ("detector", "describer")}
    return needed


def _version(weights: Weights) -> str:
    return f"revision {weights.revision:.12}" if weights.revision else f"weights {weights.sha256:.12}"
