"""Reads runs of format versions 1 and 2, which recorded neither their photos nor whether they had finished."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

import numpy as np

from tern.data.hold_out import hold_out
from tern.data.seen_photos import SeenPhotos
from tern.data.store import STORE, Store
from tern.errors import TernError

# How such a run was trained, in the settings that came later. It continues with these, in place of the recipe's.
FIXED_SETTINGS = {"positives": "paired", "test_share": 0.0, "keep_together": False}


def find_seen_photos(at_hand: Sequence[Store], origin: dict[str, Any], config: dict[str, Any]) -> SeenPhotos | None:
    """The run's photos, from those of its stores that are `at_hand`, or still lie where its settings say."""
    wanted = set(str(origin.get("data")).split())
    stores = {store.collection.digest: store for store in at_hand}
    paths = config.get("data", {}).get("path", [])
    for path in map(Path, paths if isinstance(paths, list) else [paths]):
        if wanted - stores.keys() and STORE.holds(path):
            with suppress(TernError):  # a damaged one is as good as gone
                store = Store(path)
                stores.setdefault(store.collection.digest, store)
    if not (found := [_seen_in(stores[digest], config) for digest in wanted & stores.keys()]):
        return None
    return replace(reduce(or_, found), is_complete=len(found) == len(wanted) and not config.get("init_from"))


def _seen_in(store: Store, config: dict[str, Any]) -> SeenPhotos:
    collection = store.collection
    train = collection.split("train") if collection.has_splits else collection
    if any(image.split == "val" for image in collection.images):
        val = collection.split("val")
    else:
        divided = hold_out(train, config.get("data", {}).get("val_share", 0.1), 0, np.arange(len(train)))
        train, val = divided.split("train"), divided.split("val")
    return SeenPhotos.of(*(store.all_digests(store.rows(part.images)) for part in (train, val)))


def had_finished(checkpoint: dict[str, Any], config: dict[str, Any]) -> bool:
    """By the run's last checkpoint: whether it took all its epochs, or a callback ended it."""
    limits = config["trainer"]
    if "next_step" not in checkpoint:  # version 1 counted no epochs, so there is no telling
        return True
    if checkpoint["global_step"] == limits.get("max_steps"):
        return False
    return bool(checkpoint["epoch"] >= limits["max_epochs"] or checkpoint.get("stopped_under"))
