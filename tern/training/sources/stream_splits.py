"""Chooses the train and val images of a stream, by the rules of a table, with a few bytes of memory for each photo."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np

from tern.data.captions import IN_NO_SPLIT
from tern.data.digests import COPIES
from tern.data.seen_photos import SeenPhotos
from tern.errors import TernError, abridge, counted
from tern.training.settings import DataSettings
from tern.training.sources.splits import with_splits
from tern.training.sources.stream_listing import NAMES_SHOWN, ListedPhoto, Listing

log = logging.getLogger(__name__)

SMALL_SET = 50_000  # the captions of up to so many images may be in memory all at once


class StreamSplits:
    """Tells from an image's summary what it is used for. Where the data has no val split, images are held out.

    Args:
        earlier: the photos that the model has seen already.
    """

    def __init__(self, listing: Listing, settings: DataSettings, earlier: SeenPhotos | None) -> None:
        self.listing = listing
        present = {split for summaries in self._summaries() for split in np.unique(summaries["split"]).tolist()}
        self.has_splits = present != {b""}
        self.training_split = b"train" if self.has_splits else b""
        if self.training_split not in present:
            raise TernError(f"{listing.name} has no train split. Name its shards train-*, or leave out their splits.")
        self.val_split = b"val" if b"val" in present else self.training_split  # where the val images come from

        # Both are sorted digests. A copy of a held-out photo is held out with it.
        self.val = self._digests_in(b"val")
        test = self._digests_in(b"test")
        if not len(self.val):
            test_fraction = 0.0 if self.has_splits else settings.test_share
            if listing.totals.images <= SMALL_SET:
                self.val, drawn_test = self._hold_out_as_a_table(settings)
            else:
                self.val, drawn_test = self._hold_out_by_hash(settings, test_fraction)
            test = np.union1d(test, drawn_test)
        self.held_out = np.union1d(self.val, test)

        train = np.concatenate([summaries["digest"][self.is_train(summaries)] for summaries in self._summaries()])
        self.seen = SeenPhotos.of(train, self.val)
        if earlier:
            self.seen |= earlier
        self._warn_of_unused()

    def is_train(self, summaries: np.ndarray) -> np.ndarray:
        """[images]: whether each is trained on."""
        return (summaries["split"] == self.training_split) & ~_are_in(summaries["digest"], self.held_out)

    def validation_photos(self, most: int | None) -> list[ListedPhoto]:
        """The first `most` val images that the model has not trained on, with the captioned ones first."""
        unseen = self.val[~_are_in(self.val, self.seen.train)]
        if len(unseen) < len(self.val):
            log.warning(
                "Validation leaves out %s that the model has trained on.", counted(len(self.val) - len(unseen), "photo")
            )

        def is_wanted(summaries: np.ndarray, *, captioned: bool) -> np.ndarray:
            is_val = (summaries["split"] == self.val_split) & _are_in(summaries["digest"], unseen)
            return is_val & ((summaries["captions"] > 0) == captioned)

        in_turn = (self.listing.photos(partial(is_wanted, captioned=captioned)) for captioned in (True, False))
        photos = list(islice(chain.from_iterable(in_turn), most))
        if not any(photo.image.captions for photo in photos):
            raise TernError(
                "No val image with a caption is left that the model has not trained on. Give it other ones."
            )
        return [ListedPhoto(replace(image, split="val"), digest) for image, digest in photos]

    def _summaries(self) -> Iterator[np.ndarray]:
        return (shard.summaries() for shard in self.listing.shards)

    def _digests_in(self, split: bytes) -> np.ndarray:
        return np.unique(np.concatenate([part["digest"][part["split"] == split] for part in self._summaries()]))

    def _hold_out_as_a_table(self, settings: DataSettings) -> tuple[np.ndarray, np.ndarray]:
        """The digests for val and for test."""
        images = self.listing.image_set(self.listing.photos(lambda summaries: np.ones(len(summaries), bool)))
        digests = images.known_digests()
        divided = with_splits(images.name, images.collection, digests, settings)
        splits = np.array([image.split or "" for image in divided.images])
        return np.unique(digests[splits == "val"]), np.unique(digests[splits == "test"])

    def _hold_out_by_hash(self, settings: DataSettings, test_fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """The digests for val and for test. Each image is drawn by the hash of its group, or else of its photo.

        Finding the images that share a text would need all the texts in memory, so those are not kept together.
        """
        too_large = self._large_groups(max(settings.val_share, test_fraction))
        val, test = [], []
        for summaries in self._summaries():
            summaries = summaries[summaries["split"] == self.training_split]
            digests, groups = summaries["digest"], summaries["group"]
            follows_group = settings.keep_together & (groups != 0) & ~_are_in(groups, too_large)
            draws = np.where(follows_group, groups, digests) / 2.0**64
            val.append(digests[draws < settings.val_share])
            test.append(digests[(draws >= settings.val_share) & (draws < settings.val_share + test_fraction)])
        val_digests, test_digests = np.unique(np.concatenate(val)), np.unique(np.concatenate(test))
        if not len(val_digests):
            raise TernError(
                f"No image of {self.listing.name} was drawn for val. Raise data.val_share, or if it has only a few "
                "groups, give data.keep_together=false."
            )
        log.info(
            "%s has no val split, so %s val and %s test photos are held out by a hash of their groups or bytes. In so "
            "large a set, they may have texts that training has too.",
            self.listing.name,
            f"{len(val_digests):,}",
            f"{len(test_digests):,}",
        )
        return val_digests, test_digests

    def _large_groups(self, fraction: float) -> np.ndarray:
        """The sorted hashes of the groups that have more than this fraction of the images."""
        groups = np.concatenate([part["group"][part["group"] != 0] for part in self._summaries()])
        distinct, sizes = np.unique(groups, return_counts=True)
        return distinct[sizes > fraction * self.listing.totals.images]

    def _warn_of_unused(self) -> None:
        """Name the images that a split of the data's own leaves out of training."""
        if not self.has_splits:
            return
        given = np.union1d(self._digests_in(b"val"), self._digests_in(b"test"))
        reasons = {
            IN_NO_SPLIT: lambda summaries: summaries["split"] == b"",
            COPIES: lambda summaries: (summaries["split"] == b"train") & _are_in(summaries["digest"], given),
        }
        for reason, is_unused in reasons.items():
            if count := sum(int(is_unused(summaries).sum()) for summaries in self._summaries()):
                names = [photo.image.id for photo in islice(self.listing.photos(is_unused), NAMES_SHOWN)]
                log.warning("Left out %s (%s): %s.", reason, f"{count:,}", abridge(names, NAMES_SHOWN, count))


def _are_in(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """`np.isin`, without sorting or copying the second array, which may be far longer than the first."""
    return np.searchsorted(ascending, values, side="left") < np.searchsorted(ascending, values, side="right")
