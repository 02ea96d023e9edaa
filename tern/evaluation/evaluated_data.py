"""Opens the data that `tern evaluate` is pointed at, and knows which of its photos a model was trained on."""

from functools import reduce
from operator import or_
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tern.data.captions import CatalogueTable
from tern.data.collection import Collection
from tern.data.field_roles import with_default_roles, with_roles
from tern.data.layout import Overrides
from tern.data.seen_photos import SeenPhotos
from tern.data.sources import open_source
from tern.data.store import Store
from tern.evaluation.selection import Selection, select_images
from tern.evaluation.settings import EvaluateSettings
from tern.models.run import SavedRun, find_model

if TYPE_CHECKING:
    from tern.evaluation.models.index import SearchedIndex


class EvaluatedData:
    """The images and captions to evaluate on, as `whole`, before a split is chosen.

    A run needs a store. An index is evaluated on its own contents. A file of embeddings or scores takes any source.
    """

    def __init__(self, settings: EvaluateSettings) -> None:
        data = settings.data
        self.path = Path(data.path or settings.index or "")
        self.store: Store | None = None
        self.index: SearchedIndex | None = None
        self.seen_by: dict[Path, SeenPhotos | None] = {}  # the training photos of each run or index
        if settings.index:
            from tern.evaluation.models import index  # imports FAISS, which only an index needs

            self.index = index.SearchedIndex(settings.index, settings.depth, settings.trust_code)
            self.whole = with_roles(self.index.collection(), data.group_field, None)
            self.seen_by[settings.index] = self.index.seen
            return
        overrides = Overrides(
            images=data.images,
            image_field=data.image_field,
            caption_field=data.caption_field,
            split_field=data.split_field,
            group_field=data.group_field,
            weight_field=data.weight_field,
        )
        catalogue = CatalogueTable(data.catalogue, data.id_field) if data.catalogue else None
        self.whole, store = open_source(self.path, overrides, catalogue)
        if not settings.checkpoint:
            return
        self.store = store or Store(self.path)  # `Store` raises the error for a source that is not a store
        for path in settings.checkpoint:
            run = find_model(path)
            if isinstance(run, SavedRun):
                self.seen_by[path] = run.seen_photos(self.store)
                not_given = {role: name for role, name in run.roles.items() if getattr(data, role) is None}
                self.whole = with_default_roles(self.whole, not_given)

    def select(self, split: str, *, is_fixed: bool = False) -> Selection:
        """The images of a split, as `select_images` chooses them. An ensemble's seen photos are all its members'."""
        known = [seen for seen in self.seen_by.values() if seen]
        return select_images(self.whole, split, reduce(or_, known) if known else None, self._digests, is_fixed=is_fixed)

    def _digests(self, collection: Collection) -> np.ndarray:
        if self.index:
            return self.index.digests(collection)
        assert self.store is not None
        return self.store.all_digests(self.store.rows(collection.images))
