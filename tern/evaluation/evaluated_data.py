"""Opens the data that `tern evaluate` is pointed at, and knows which of its photos a model was trained on."""

import logging
from functools import reduce
from operator import or_
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tern.data.collection import Collection
from tern.data.contrast_items import ContrastItem, open_dataset_items, open_items
from tern.data.datasets import open_dataset
from tern.data.field_roles import with_default_roles, with_roles
from tern.data.image_set import ImageSet
from tern.data.layout.field_names import WRONG_CAPTION_NAMES, singular_name
from tern.data.seen_photos import SeenPhotos
from tern.data.sources import open_images, open_source
from tern.data.store import Store
from tern.evaluation.selection import Selection, select_images
from tern.evaluation.settings import EvaluateSettings
from tern.index.location import IndexLocation
from tern.models.run import SavedRun, find_model

if TYPE_CHECKING:
    from tern.evaluation.models.index import SearchedIndex

log = logging.getLogger(__name__)


class EvaluatedData:
    """The images and captions to evaluate on, as `whole`, before a split is chosen.

    A model reads `images`. An index holds its own data, and a file of embeddings or scores needs no photos.
    """

    def __init__(self, settings: EvaluateSettings) -> None:
        data = settings.data
        self.path = Path(data.path or "")
        self.images: ImageSet | None = None
        self.index: SearchedIndex | None = None
        self.contrast_items: list[ContrastItem] = []
        self.seen_by: dict[IndexLocation, SeenPhotos | None] = {}  # the training photos of each run or index
        if location := settings.index_location:
            from tern.evaluation.models import index  # imports FAISS, which only an index needs

            captioned = open_source(self.path, data.overrides, data.catalogue_table)[0] if data.path else None
            self.index = index.SearchedIndex(location, settings.depth, settings.trust_code)
            self.whole = with_roles(self.index.collection(captioned), data.group_field, None)
            self.seen_by[location] = self.index.seen
            return
        if not settings.checkpoint:
            self.whole, _ = open_source(self.path, data.overrides, data.catalogue_table)
            return
        if settings.protocol == "contrast" and data.dataset is None:
            self.images, self.contrast_items = open_items(self.path, data.overrides, settings.by)
        elif settings.protocol == "contrast":
            self.images, self.contrast_items = open_dataset_items(data.dataset, data.overrides, settings.by)
        elif data.dataset is None:
            self.images = open_images(self.path, data.overrides, data.catalogue_table)
        else:
            self.images = open_dataset(data.dataset, data.overrides)
        self.whole = self.images.collection
        if settings.protocol != "contrast":
            _warn_of_wrong_captions(self.whole)
        stores = [self.images] if isinstance(self.images, Store) else []
        for path in settings.checkpoint:
            run = find_model(path)
            if isinstance(run, SavedRun):
                self.seen_by[path] = run.seen_photos(*stores)
                not_given = {role: name for role, name in run.roles.items() if getattr(data, role) is None}
                if not self.contrast_items:  # each item says for itself what is right
                    self.whole = with_default_roles(self.whole, not_given)

    def select(self, split: str, *, is_fixed: bool = False) -> Selection:
        """The images of a split, as `select_images` chooses them. An ensemble's seen photos are all its members'."""
        known = [seen for seen in self.seen_by.values() if seen]
        seen = reduce(or_, known) if known else None
        return select_images(self._without_damaged(split), split, seen, self._digests, is_fixed=is_fixed)

    def _without_damaged(self, split: str) -> Collection:
        """All the data, less the split's photos that cannot be read. `tern prepare` has left those out of a store."""
        if self.images is None or isinstance(self.images, Store):
            return self.whole
        from tern.backbones.readable import find_readable  # imports torch

        rows = self.images.rows((self.whole.split(split) if self.whole.has_splits else self.whole).images)
        is_kept = np.ones(len(self.whole), bool)
        is_kept[rows] = find_readable(self.images, rows)
        return self.whole.where(is_kept)

    def _digests(self, collection: Collection) -> np.ndarray:
        if self.index:
            return self.index.digests(collection)
        assert self.images is not None
        return self.images.all_digests(self.images.rows(collection.images))


def _warn_of_wrong_captions(collection: Collection) -> None:
    """Whoever gives such data has most likely forgotten `protocol=contrast`."""
    for name in collection.kinds:
        if singular_name(name) in WRONG_CAPTION_NAMES:
            log.warning("These figures leave out the wrong captions in %r. To score them, add protocol=contrast.", name)
            return
