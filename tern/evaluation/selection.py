"""Which images are evaluated: a split, less the photos that the model has learnt from."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tern.data.collection import Collection
from tern.data.seen_photos import SeenPhotos
from tern.errors import TernError, counted


@dataclass(frozen=True)
class Selection:
    collection: Collection
    split: str  # `all` where the data has no splits and all of it is taken
    counts: dict[str, int]  # for metrics.json: of the run's own photos, where they are known


def select_images(
    whole: Collection, split: str, seen: SeenPhotos | None, digests_of: Callable[[Collection], np.ndarray]
) -> Selection:
    """`seen` are the model's photos, if they are known. `digests_of` gives [images, any number] to find them by.

    Data without splits is divided as the run divided it: what it neither trained nor validated on is `test`.
    """
    candidates = whole.split(split) if whole.has_splits else whole
    used_for = seen.splits(digests_of(candidates)) if seen else np.full(len(candidates), "")
    is_trained, is_validated = used_for == "train", used_for == "val"
    if not (whole.has_splits or is_trained.any() or is_validated.any()):
        counts = {"training_photos_left_out": 0} if seen else {}
        return Selection(whole.split(split), "all", counts)
    if split == "all" or (split == "train" and whole.has_splits):
        return Selection(candidates, split, {"training_photos_scored": int(is_trained.sum())} if seen else {})
    if split == "train":
        return Selection(whole.where(is_trained), split, {"training_photos_scored": int(is_trained.sum())})

    is_kept = ~is_trained
    counts = {"training_photos_left_out": int(is_trained.sum())} if seen else {}
    if not whole.has_splits and split == "test":
        is_kept &= ~is_validated
        counts["validation_photos_left_out"] = int(is_validated.sum())
    elif not whole.has_splits:
        is_kept &= is_validated | np.array([not image.captions for image in whole.images])
    kept = candidates.where(is_kept)
    if not kept.images or (candidates.captions and not kept.captions):
        validated = f" and validated on {is_validated.sum():,}" if is_validated.any() else ""
        raise TernError(
            f"No {split} image is left: the run trained on {counted(int(is_trained.sum()), 'photo')} of these"
            f"{validated}. Evaluate it on other photos, or give split=all to score what it has seen."
        )
    return Selection(kept, split, counts)
