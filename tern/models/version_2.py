"""Migrates runs of format version 2 to version 3.

It upgrades their manifest, settings and weights, and works out what they did not record: which photos they trained on,
and whether they had finished.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tern.data.hold_out import hold_out
from tern.data.seen_photos import SeenPhotos
from tern.data.store import STORE, Store
from tern.errors import TernError

T = TypeVar("T")

_HEADS = "tern.models.heads.Heads"
_PADDED_HEADS = "tern.models.version_1_heads.PaddedHeads"
# The values of the later `data` settings that match how such a run was trained. It resumes with these, whatever the
# recipe says.
_FIXED_DATA_SETTINGS = {
    "positives": "paired",
    "val_positives": "paired",
    "test_share": 0.0,
    "keep_together": False,
    "drop_leaks": False,
}
# It also resumes with its own values of these `model` settings, whose defaults have changed.
_FIXED_MODEL_KEYS = ("vector_heads", "hubness", "unfrozen_projections")
_HUBNESS_BUFFERS = tuple(
    f"{modality}.hubness.{buffer}" for modality in ("image", "text") for buffer in ("queries", "step", "usual")
)


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Upgrade run.json to version 3. A manifest of a later version is returned unchanged."""
    if manifest["version"] > 2:
        return manifest
    model = _upgrade_model(manifest["model"])
    fixed = {"data": _FIXED_DATA_SETTINGS, "model": {key: model[key] for key in _FIXED_MODEL_KEYS if key in model}}
    return manifest | {"version": 3, "model": model, "origin": manifest["origin"] | {"fixed_settings": fixed}}


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """config.yaml as version 3 has it."""
    if "_target_" in config["data"]:
        return config
    data = {"_target_": "tern.training.sources.built_in.built_in_source"} | _FIXED_DATA_SETTINGS | config["data"]
    return config | {"data": data, "model": _upgrade_model(config["model"])}


def upgrade_weights(weights: dict[str, T], model: dict[str, Any]) -> dict[str, T]:
    """Drop the zeros that were saved for a hubness correction that was off. `model` holds the run's settings."""
    if model.get("hubness") != 0:
        return weights
    return {name: tensor for name, tensor in weights.items() if not name.endswith(_HUBNESS_BUFFERS)}


def find_seen_photos(at_hand: Sequence[Store], origin: dict[str, Any], config: dict[str, Any]) -> SeenPhotos | None:
    """The photos that the run trained and validated on, or None if none of its stores can be found.

    Its stores are sought among those `at_hand`, and then at the paths in its config.
    """
    wanted = set(str(origin.get("data")).split())  # the digests of its stores' collections
    stores = {store.collection.digest: store for store in at_hand}
    paths = config.get("data", {}).get("path", [])
    for path in map(Path, paths if isinstance(paths, list) else [paths]):
        if wanted - stores.keys() and STORE.holds(path):
            with suppress(TernError):  # treat a damaged store as missing
                store = Store(path)
                stores.setdefault(store.collection.digest, store)
    found = [_seen_in(stores[digest], config) for digest in wanted & stores.keys()]
    if not found:
        return None
    return replace(reduce(or_, found), is_complete=len(found) == len(wanted) and not config.get("init_from"))


def had_finished(checkpoint: dict[str, Any], config: dict[str, Any]) -> bool:
    """Whether the run's last checkpoint shows that it completed all its epochs, or that a callback ended it."""
    limits = config["trainer"]
    if "next_step" not in checkpoint:  # version 1 counted no epochs, so there is no telling
        return True
    if checkpoint["global_step"] == limits.get("max_steps"):
        return False
    return bool(checkpoint["epoch"] >= limits["max_epochs"] or checkpoint.get("stopped_under"))


def _upgrade_model(settings: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the `model` group. Heads without `cosine_scale` had version 1's vectors, so become `PaddedHeads`."""
    model = dict(settings)
    if model["_target_"] == _HEADS and not model.pop("cosine_scale", False):
        model["_target_"] = _PADDED_HEADS
    if model["_target_"] in (_HEADS, _PADDED_HEADS):
        model["vector_heads"] = True
        model["unfrozen_projections"] = False
    return model


def _seen_in(store: Store, config: dict[str, Any]) -> SeenPhotos:
    """The store's training and validation photos, split as version 2 split them."""
    collection = store.collection
    train = collection.split("train") if collection.has_splits else collection
    if any(image.split == "val" for image in collection.images):
        val = collection.split("val")
    else:
        divided = hold_out(train, config.get("data", {}).get("val_share", 0.1), 0, np.arange(len(train)))
        train, val = divided.split("train"), divided.split("val")
    return SeenPhotos.of(*(store.all_digests(store.rows(split.images), reads_photos=False) for split in (train, val)))
