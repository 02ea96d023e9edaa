"""Reads runs of format versions 1 and 2, which recorded neither their photos nor whether they had finished."""

from typing import Any

import numpy as np

from tern.data.hold_out import hold_out
from tern.data.seen_photos import SeenPhotos
from tern.data.store import Store

# How such a run was trained, in the settings that came later. It continues with these, in place of the recipe's.
FIXED_SETTINGS = {"positives": "paired", "test_share": 0.0, "keep_together": False}


def seen_photos_in(store: Store, origin: dict[str, Any], config: dict[str, Any]) -> SeenPhotos | None:
    """The run's photos in this store, if it is one that the run was trained on."""
    collection = store.collection
    if collection.digest not in str(origin.get("data")).split():
        return None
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
