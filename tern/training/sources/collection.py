"""The batch source for data that can be read in any order: stores, and captions with their photos."""

import hashlib
from collections.abc import Sequence

import numpy as np

from tern.backbones.readable import find_readable
from tern.data.image_set import ImageSet
from tern.data.store import Store
from tern.errors import TernError, abridge
from tern.models.dual_encoder import DualEncoder
from tern.runtime.distributed import from_leader
from tern.training.settings import TrainSettings
from tern.training.sources.collection_batches import CollectionBatches
from tern.training.sources.features import features_for
from tern.training.sources.planned import PlannedSource
from tern.training.sources.splits import seen_earlier, split_image_sets
from tern.training.starting_run import continued_run


class CollectionSource(PlannedSource):
    """Splits the image sets into train and val, and reads the batches of `CollectionBatches` ahead of the model."""

    def __init__(self, settings: TrainSettings, parts: Sequence[ImageSet]) -> None:
        super().__init__(settings)
        self.parts = parts
        self.stores = [part for part in parts if isinstance(part, Store)]
        self.features = features_for(settings, self.stores)

    def setup(self, model: DualEncoder) -> None:
        super().setup(model)
        settings = self.settings
        self.reads_features = model.reads_stored_regions and len(self.stores) == len(self.parts)
        if not self.reads_features:
            model.check_reads_photos()
            self.parts = [_with_usable_photos(part) for part in self.parts]
        splits = split_image_sets(
            self.parts,
            settings.data,
            settings.validation.images,
            from_leader(lambda: seen_earlier(settings, self.stores)),
            by_features=self.reads_features,
        )
        self.images = splits.images
        self.train = splits.train
        self.val = splits.val
        self.seen_photos = splits.seen
        self.field_names = list(splits.train.kinds)
        if not self.reads_features:
            from_leader(self._check_photos)
        self.dataset = CollectionBatches(model, self.images, self.train, settings.data, settings.seed)
        self.steps_per_epoch = self.dataset.steps_per_epoch
        self.log_real_batch_size()

    def summary(self) -> str:
        shown = len(self.dataset.order.shown)
        if shown < len(self.train.captions):
            return f"{shown} of the {len(self.train.captions)} captions of {len(self.train)} images"
        return super().summary()

    def fingerprint(self) -> dict[str, str]:
        return self._input_digests() | super().fingerprint()

    def _input_digests(self) -> dict[str, str]:
        fingerprint = {"data": " ".join(part.collection.digest for part in self.parts)}
        if self.reads_features:
            return fingerprint | {"features": " ".join(store.features_digest() for store in self.stores)}
        digests = self.images.photo_digests(self._used_rows())
        return fingerprint | {"photos": hashlib.sha256(digests.tobytes()).hexdigest()}

    def check_images(self, image_ids: Sequence[str]) -> None:
        if self.reads_features and isinstance(self.images, Store):
            self.images.check_finite(np.flatnonzero(np.isin(self.images.collection.image_ids, image_ids)))

    def _used_rows(self) -> np.ndarray:
        return self.images.rows(self.train.images + self.val.images)

    def _check_photos(self) -> None:
        """Refuse a photo that has been replaced since its store was prepared, or since the run began."""
        rows = self._used_rows()
        self.images.check_photos(rows)
        run = continued_run(self.settings.out)
        now = self._input_digests()
        if run is None or run.origin.get("data") != now["data"] or run.origin.get("photos") in (None, now["photos"]):
            return
        seen = run.seen_photos()
        new_rows = rows[seen.splits(self.images.photo_digests(rows)[:, None]) == ""] if seen else rows[:0]
        if len(new_rows):  # otherwise photos have changed places, which resuming refuses in general terms
            names = abridge([self.images.collection.image_ids[row] for row in new_rows])
            raise TernError(
                f"The photo of {names} has been replaced since {run.folder} was started. Put it back to continue the "
                "run, or choose a new folder."
            )


def _with_usable_photos(images: ImageSet) -> ImageSet:
    """Skip the damaged photos, as `tern prepare` has done for a store."""
    if isinstance(images, Store):
        return images
    return images.where(from_leader(lambda: find_readable(images, np.arange(len(images)))))
