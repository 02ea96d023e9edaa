"""A local index's images, or its captions, looked up by id."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from tern.index.aliases import hash_of_alias, public_id
from tern.index.conditions import FieldCondition
from tern.index.gallery import SAMPLE_SIZE, Gallery
from tern.index.items import Entries, Item
from tern.index.segments import SegmentList
from tern.models.encoding import Encoding
from tern.runtime.batching import batches_of

_ITEMS_PER_READ = 4096
_CACHED_IDS = 16_384


class SegmentGallery(Gallery):
    """An immutable view of the images or of the captions. Iterating gives each `Item`. Threads may share it.

    It caches the rows of the ids that it recently returned or found, since a running search asks for them again.
    """

    def __init__(self, name: str, segments: SegmentList) -> None:
        self.name = name
        self.segments = segments
        # The cache has two generations, so that eviction never drops the ids that a search has just received.
        self._newer_rows: dict[str, int] = {}
        self._older_rows: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self.segments)

    def __iter__(self) -> Iterator[Item]:
        for rows in batches_of(self.segments.live_rows, _ITEMS_PER_READ):
            yield from self.segments.items(rows)

    def batches(self) -> Iterator[Entries]:
        """All items with their encodings, in constant memory."""
        return self.segments.batches(self.segments.live_rows)

    def known_ids(self, ids: Sequence[str]) -> list[str]:
        """In the order in which they are stored."""
        row_of_id = self._find(ids)
        return sorted(row_of_id, key=row_of_id.__getitem__)

    def find(self, item_id: str) -> Item | None:
        return self.items([item_id])[0] if self._find([item_id]) else None

    def items(self, ids: Sequence[str]) -> list[Item]:
        return self.segments.items(self.rows_of_ids(ids))

    def encoding(self, ids: Sequence[str], *, with_boxes: bool = False) -> Encoding:
        return self.segments.encoding(self.rows_of_ids(ids), with_boxes=with_boxes)

    @cached_property
    def sample(self) -> Encoding:
        return self.segments.encoding(self.segments.sample_rows(SAMPLE_SIZE))

    @property
    def has_boxes(self) -> bool:
        return any(segment.files.has_boxes for segment in self.segments.segments)

    def ignoring_case(self, condition: FieldCondition) -> FieldCondition:
        return self.segments.with_all_spellings(condition)

    def id_of_alias(self, alias: str) -> str | None:
        ids = self.segments.find_hashes(np.array([hash_of_alias(alias)], np.uint64))
        return next((image_id for image_id in ids if public_id(image_id) == alias), None)

    def ids_of_rows(self, rows: np.ndarray) -> list[str]:
        """Convert row numbers of `segments` to ids, and cache the reverse mapping."""
        ids = self.segments.ids(rows)
        self._cache(zip(ids, rows.tolist(), strict=True))
        return ids

    def rows_of_ids(self, ids: Sequence[str]) -> np.ndarray:
        """The inverse of `ids_of_rows`. Each id must be in the gallery."""
        row_of_id = self._find(ids)
        return np.array([row_of_id[item_id] for item_id in ids], np.int64)

    def _find(self, ids: Sequence[str]) -> dict[str, int]:
        row_of_id: dict[str, int] = {}
        for cache in (self._newer_rows, self._older_rows):
            row_of_id |= {item_id: cache[item_id] for item_id in ids if item_id in cache}
            if len(row_of_id) == len(ids):
                return row_of_id
        found = self.segments.find([item_id for item_id in ids if item_id not in row_of_id])
        self._cache(found.items())
        return row_of_id | found

    def _cache(self, ids_and_rows: Iterable[tuple[str, int]]) -> None:
        if len(self._newer_rows) >= _CACHED_IDS:
            self._older_rows = self._newer_rows
            self._newer_rows = {}
        self._newer_rows.update(ids_and_rows)
