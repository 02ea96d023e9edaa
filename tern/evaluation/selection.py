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
    whole: Collection,
    split: str,
    seen: SeenPhotos | None,
    digests_of: Callable[[Collection], np.ndarray],
    *,
    is_fixed: bool = False,
) -> Selection:
    """`seen` are the model's photos, if they are known. `digests_of` gives [images, any number] to find them by.

    Where the images are fixed by a published protocol, those photos are only counted, as in `train` and `all`.
    """
    candidates = whole.split(split) if whole.has_splits else whole
    used_for = seen.splits(digests_of(candidates)) if seen else np.full(len(candidates), "")
    is_trained = used_for == "train"
    if not whole.has_splits:
        if (used_for != "").any() and split != "all" and not is_fixed:
            return _as_the_run_divided(whole, split, used_for)
        candidates, split = whole.split(split), "all"
    if seen is None:
        return Selection(candidates, split, {})
    if split in ("train", "all") or is_fixed:
        return Selection(candidates, split, {"training_photos_scored": int(is_trained.sum())})
    kept = _checked(candidates, ~is_trained, split, used_for)
    return Selection(kept, split, {"training_photos_left_out": int(is_trained.sum())})


def _as_the_run_divided(whole: Collection, split: str, used_for: np.ndarray) -> Selection:
    """For data without splits. Its `test` is all that the run neither trained nor validated on."""
    trained, validated = (int(np.sum(used_for == name)) for name in ("train", "val"))
    if split == "train":
        return Selection(
            _checked(whole, used_for == "train", split, used_for), split, {"training_photos_scored": trained}
        )
    counts = {"training_photos_left_out": trained}
    if split == "test":
        is_kept, counts["validation_photos_left_out"] = used_for == "", validated
    else:
        has_no_caption = np.array([not image.captions for image in whole.images])
        is_kept = (used_for == "val") | ((used_for == "") & has_no_caption)
    return Selection(_checked(whole, is_kept, split, used_for), split, counts)


def _checked(candidates: Collection, is_kept: np.ndarray, split: str, used_for: np.ndarray) -> Collection:
    kept = candidates.where(is_kept)
    if not kept.images or (candidates.captions and not kept.captions):
        trained, validated = (int(np.sum(used_for == name)) for name in ("train", "val"))
        raise TernError(
            f"No {split} image is left: the run trained on {counted(trained, 'photo')} of these, and validated on "
            f"{validated:,}. Evaluate it on other photos, or give split=all to score what it has seen."
        )
    return kept
