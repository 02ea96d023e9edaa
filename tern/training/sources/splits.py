"""Chooses the train and val images of one or more image sets, and keeps held-out photos out of training."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tern.data.collection import Collection
from tern.data.digests import COPIES, find_copies
from tern.data.hold_out import find_clusters, hold_out
from tern.data.image_set import ImageSet
from tern.data.joined import join_collections, join_image_sets
from tern.data.seen_photos import SeenPhotos
from tern.data.store import Store
from tern.errors import TernError, abridge, counted
from tern.runtime.distributed import from_leader
from tern.training.settings import DataSettings, TrainSettings
from tern.training.starting_run import continued_run, starting_run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainValSplit:
    images: ImageSet  # all the parts, joined into one
    train: Collection
    val: Collection
    seen: SeenPhotos  # the train and val photos, and those of any earlier training


def split_image_sets(
    parts: Sequence[ImageSet],
    settings: DataSettings,
    max_val_images: int | None,
    earlier: SeenPhotos | None,
    *,
    by_features: bool,
) -> TrainValSplit:
    """Use each part's val split, or hold images out of one that has none.

    Args:
        max_val_images: the limit for all parts together, which is divided equally among them.
        earlier: the photos that the model has seen already.
        by_features: whether an image is also identified by its stored features, for a model that sees only those.
    """
    part_digests = from_leader(lambda: [_digests_of(part, by_features) for part in parts])
    identities = []
    collections = []
    for part, digests in zip(parts, part_digests, strict=True):
        part.expect_digests(digests[:, 0])
        # An image is identified by its photo's digest, or by its features' digest where the former is unknown (0).
        identities.append(np.where(digests[:, 0], digests[:, 0], digests[:, -1]))
        collections.append(with_splits(part.name, part.collection, identities[-1], settings))
    val_per_part = None if max_val_images is None else math.ceil(max_val_images / len(parts))
    vals = [first_for_validation(collection.split("val"), val_per_part) for collection in collections]
    images = join_image_sets(parts)
    everything, val = join_collections(parts, collections), join_collections(parts, vals)

    copies = find_copies(everything, np.concatenate(identities)) if settings.drop_leaks else {}
    if copies:
        log.warning("Left out %s (%s): %s.", COPIES, f"{len(copies):,}", abridge(list(copies.values())))
    train = everything.where(image.split == "train" and image.id not in copies for image in everything.images)
    if sum(bool(image.captions) for image in train.images) < 2:
        raise TernError("Fewer than two training images have a caption and are no copy of a val or test photo.")

    digests = np.concatenate(part_digests)
    all_val = everything.where(image.split == "val" for image in everything.images)
    seen = SeenPhotos.of(digests[images.rows(train.images)], digests[images.rows(all_val.images)])
    seen = replace(seen, is_complete=images.hashes_files)
    if earlier:
        seen |= earlier

    is_trained = seen.splits(digests[images.rows(val.images)]) == "train"
    if settings.drop_leaks and is_trained.any():
        log.warning("Validation leaves out %s that the model has trained on.", counted(int(is_trained.sum()), "photo"))
        val = val.where(~is_trained)
    if not val.captions:
        raise TernError("No val image with a caption is left that the model has not trained on. Give it other ones.")
    return TrainValSplit(images, train, val, seen)


def seen_earlier(settings: TrainSettings, stores: Sequence[Store] = ()) -> SeenPhotos | None:
    """The photos of the run that this one resumes or starts from."""
    run = continued_run(settings.out) or starting_run(settings.init_from, settings.out)
    if run is None:
        return None
    seen = run.seen_photos(*stores) or SeenPhotos.unknown()
    if not seen.is_complete:
        log.warning(
            "%s does not record all its training photos, so they may be among the val and test images.", run.folder
        )
    return seen


def _digests_of(images: ImageSet, by_features: bool) -> np.ndarray:
    """uint64 [images, 1 or 2]: the digest of each image's photo, and with `by_features` that of its features."""
    rows = np.arange(len(images))
    if by_features and isinstance(images, Store):
        return images.all_digests(rows, reads_photos=False)
    return images.photo_digests(rows)[:, None]


def with_splits(name: str, collection: Collection, identities: np.ndarray, settings: DataSettings) -> Collection:
    """All the collection's images, with a val split. Any held-out images are the same for every `seed`.

    `identities`, [images], are digests that are equal for copies of a photo. `name` is the data's, for messages.
    """
    if not collection.captions:
        raise TernError(f"Training needs captions, and {name} has none. Prepare it from a caption file.")
    train = collection.split("train") if collection.has_splits else collection
    has_val = any(image.split == "val" for image in collection.images)
    count = sum(bool(image.captions) for image in train.images)
    if count < (2 if has_val else 3):
        purpose = "training" if has_val else "training and validation together"
        raise TernError(
            "Training needs at least three images: two, so that a caption has a wrong one to be told from, and one to "
            f"validate on. {name} has {count} for {purpose}."
        )
    if has_val:
        return collection

    test_fraction = 0.0 if collection.has_splits else settings.test_share
    if settings.keep_together:
        largest = max(settings.val_share, test_fraction)
        is_train = np.isin(collection.image_ids, train.image_ids)
        clusters, separated = find_clusters(train, identities[is_train], largest)
    else:
        clusters, separated = np.arange(len(train)), 0
    divided = hold_out(train, settings.val_share, test_fraction, clusters)
    _log_held_out(name, collection.has_splits, divided, clusters, separated)
    by_id = {image.id: image for image in divided.images}
    return replace(collection, images=tuple(by_id.get(image.id, image) for image in collection.images))


def _log_held_out(name: str, had_splits: bool, divided: Collection, clusters: np.ndarray, separated: int) -> None:
    """`separated` counts the images whose cluster was too large to stay in one split."""
    sizes = Counter(image.split for image in divided.images)
    if had_splits:
        held_out = f"has no val split, so {sizes['val']:,} images are held out"
    else:
        held_out = f"has no splits, so {sizes['val']:,} val and {sizes['test']:,} test images are held out"
    log.info("%s %s by a seeded hash, and %s are left to train on.", name, held_out, f"{sizes['train']:,}")
    if sizes[None]:
        log.info("%s without a text are in the galleries of both val and test.", counted(sizes[None], "more image"))
    if separated:
        log.warning(
            "Shared texts or groups link %s into sets too large to hold out whole, so held-out images have texts "
            "that training has too.",
            counted(separated, "image"),
        )
    elif len(np.unique(clusters)) < len(clusters):
        log.info("Images with the same text, group or bytes are in the same split.")


def first_for_validation(val: Collection, most: int | None) -> Collection:
    """Keep at most `most` images, captioned ones first, so that uncaptioned photos do not crowd out the queries."""
    return replace(val, images=tuple(sorted(val.images, key=lambda image: not image.captions))).head(most)
