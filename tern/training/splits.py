"""Which images a run trains on, and which it validates on."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tern.data.collection import Collection
from tern.data.digests import COPIES, find_copies
from tern.data.hold_out import find_clusters, hold_out
from tern.data.joined import JoinedStores
from tern.data.relation import Relation
from tern.data.seen_photos import SeenPhotos
from tern.data.store import Store
from tern.errors import TernError, abridge, counted
from tern.runtime.distributed import from_leader
from tern.training.settings import DataSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    store: Store  # all of them, as one
    train: Collection
    val: Collection
    val_relation: Relation
    seen: SeenPhotos  # those of both, and of any earlier training


def divide(
    stores: Sequence[Store],
    settings: DataSettings,
    most_val: int | None,
    earlier: SeenPhotos | None,
    *,
    by_features: bool,
    is_fixed: bool,
) -> Splits:
    """`most_val` limits the validation images. `earlier` are the photos that the model has seen already.

    With `by_features`, an image is also recorded by its stored features, which are then all that the model sees of it.
    `is_fixed` is for a run of an older format, which goes on with the images and the validation that it began with.
    """

    def all_digests_of(store: Store) -> np.ndarray:
        return store.all_digests(np.arange(len(store.collection)), reads_photos=not by_features)

    digests = from_leader(lambda: list(map(all_digests_of, stores)))
    identities = [np.where(part[:, 0], part[:, 0], part[:, 1]) for part in digests]
    parts = [_with_splits(store, identity, settings) for store, identity in zip(stores, identities, strict=True)]
    vals = [_first_for_validation(part.split("val"), most_val and -(-most_val // len(stores))) for part in parts]
    store, whole, val = stores[0], parts[0], vals[0]
    if len(stores) > 1:
        joined = JoinedStores(stores)
        store, whole, val = joined, joined.join(parts), joined.join(vals)
    all_digests = np.concatenate(digests)[:, : 2 if by_features else 1]

    def digests_of(collection: Collection) -> np.ndarray:
        return all_digests[store.rows(collection.images)]

    copies = {} if is_fixed else find_copies(whole, np.concatenate(identities))
    if copies:
        log.warning("Left out %s (%s): %s.", COPIES, f"{len(copies):,}", abridge(list(copies.values())))
    train = whole.where(image.split == "train" and image.id not in copies for image in whole.images)
    if sum(bool(image.captions) for image in train.images) < 2:
        raise TernError("Fewer than two training images have a caption and are no copy of a val or test photo.")
    seen = SeenPhotos.of(digests_of(train), digests_of(whole.where(image.split == "val" for image in whole.images)))
    seen = seen | earlier if earlier else seen
    if not is_fixed and (is_trained := seen.splits(digests_of(val)) == "train").any():
        log.warning("Validation leaves out %s that the model has trained on.", counted(int(is_trained.sum()), "photo"))
        val = val.where(~is_trained)
    if not val.captions:
        raise TernError("No val image with a caption is left that the model has not trained on. Give it other ones.")
    return Splits(store, train, val, Relation.of(val, paired=is_fixed), seen)


def _with_splits(store: Store, digests: np.ndarray, settings: DataSettings) -> Collection:
    """All the store's images. Those that it holds out are the same for every `seed`."""
    collection = store.collection
    if not collection.captions:
        raise TernError(f"Training needs captions, and {store.folder} has none. Prepare it from a caption file.")
    train = collection.split("train") if collection.has_splits else collection
    has_val = any(image.split == "val" for image in collection.images)
    count = sum(bool(image.captions) for image in train.images)
    if count < (2 if has_val else 3):
        raise TernError(
            "Training needs at least three images: two, so that a caption has a wrong one to be told from, and one to "
            f"validate on. {store.folder} has {count} for training{'' if has_val else ' and validation together'}."
        )
    if has_val:
        return collection
    test_share = 0.0 if collection.has_splits else settings.test_share
    clusters, parted = np.arange(len(train)), 0
    if settings.keep_together:
        clusters, parted = find_clusters(train, digests[store.rows(train.images)], max(settings.val_share, test_share))
    divided = hold_out(train, settings.val_share, test_share, clusters)
    sizes = Counter(image.split for image in divided.images)
    if collection.has_splits:
        held_out = f"has no val split, so {sizes['val']:,} images are held out"
    else:
        held_out = f"has no splits, so {sizes['val']:,} val and {sizes['test']:,} test images are held out"
    log.info("%s %s by a seeded hash, and %s are left to train on.", store.folder, held_out, f"{sizes['train']:,}")
    if sizes[None]:
        log.info("%s without a text are in the galleries of both val and test.", counted(sizes[None], "more image"))
    if parted:
        log.warning(
            "Shared texts or groups link %s into sets too large to hold out whole, so held-out images have texts "
            "that training has too.",
            counted(parted, "image"),
        )
    elif len(np.unique(clusters)) < len(clusters):
        log.info("Images with the same text, group or bytes are in the same split.")
    by_id = {image.id: image for image in divided.images}
    return replace(collection, images=tuple(by_id.get(image.id, image) for image in collection.images))


def _first_for_validation(val: Collection, most: int | None) -> Collection:
    """Those with captions come first: a catalogue's other photos would leave no room for queries."""
    return replace(val, images=tuple(sorted(val.images, key=lambda image: not image.captions))).head(most)
