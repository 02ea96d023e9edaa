"""A collection's images, as the gallery that a search ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np

from tern.index.conditions import FieldCondition
from tern.index.databases.base import DatabaseCollection
from tern.index.databases.record import CollectionRecord
from tern.index.gallery import SAMPLE_SIZE, Gallery
from tern.index.items import Entries, Item
from tern.index.snapshot_base import NotIndexed
from tern.models.encoding import Encoding


class CollectionGallery(Gallery):
    """Asks the database at each lookup, since an upload may change a row at any time. Its order is that of the ids."""

    name = "images"

    def __init__(self, database: DatabaseCollection, record: CollectionRecord) -> None:
        self._database = database
        self._record = record

    def __len__(self) -> int:
        return self._record.count

    def __iter__(self) -> Iterator[Item]:
        return iter(sorted(self._database.items(), key=lambda item: item.id))

    def known_ids(self, ids: Sequence[str]) -> list[str]:
        entries = self._read(ids, with_tokens=False)
        return sorted(item.id for item in entries.items) if entries else []

    def find(self, item_id: str) -> Item | None:
        entries = self._read([item_id], with_tokens=False)
        return entries.items[0] if entries else None

    def items(self, ids: Sequence[str]) -> list[Item]:
        entries, rows = self._rows_of(ids)
        return [entries.items[row] for row in rows]

    def encoding(self, ids: Sequence[str], *, with_boxes: bool = False) -> Encoding:
        entries, rows = self._rows_of(ids)
        encoding = entries.encoding if with_boxes else replace(entries.encoding, boxes=None)
        return encoding[np.array(rows)]

    @cached_property
    def sample(self) -> Encoding:
        """The same images as a local index takes, unless the record names none that are still there."""
        gallery = self.for_one_search()
        ids = gallery.known_ids(self._record.sample_ids)
        if not ids:
            ids = [item.id for item in islice(self._database.items(), SAMPLE_SIZE)]
        return gallery.encoding(ids)

    @property
    def has_boxes(self) -> bool:
        return self._record.has_boxes

    def ignoring_case(self, condition: FieldCondition) -> FieldCondition:
        return replace(condition, ignore_case=condition.is_text_equality)

    def id_of_alias(self, alias: str) -> str | None:
        return self._database.id_of_alias(alias)

    def for_one_search(self) -> Gallery:
        return _OneSearchGallery(self)

    def _read(self, ids: Sequence[str], *, with_tokens: bool) -> Entries | None:
        """At least those of `ids` that the collection has. None if it has none."""
        ids = list(filter(_is_storable, dict.fromkeys(ids)))
        has_tokens = self._record.region_width is not None
        return self._database.entries(ids, with_tokens=with_tokens and has_tokens) if ids else None

    def _rows_of(self, ids: Sequence[str]) -> tuple[Entries, list[int]]:
        """Some entries, and the row of each id in them."""
        entries = self._read(ids, with_tokens=True)
        row_of_id = {item.id: row for row, item in enumerate(entries.items)} if entries else {}
        if entries is None or not row_of_id.keys() >= set(ids):
            raise NotIndexed("An image was removed from the collection during the search. Search again.")
        return entries, [row_of_id[item_id] for item_id in ids]


class _OneSearchGallery(CollectionGallery):
    """Reads each candidate whole and once. So ranking takes one round trip, and sees one version of each row."""

    def __init__(self, shared: CollectionGallery) -> None:
        super().__init__(shared._database, shared._record)
        self._shared = shared
        self._entries: Entries | None = None
        self._is_known: dict[str, bool] = {}  # of each id that has been asked for

    def known_ids(self, ids: Sequence[str]) -> list[str]:
        self._read(ids, with_tokens=True)
        return sorted({item_id for item_id in ids if self._is_known[item_id]})

    def find(self, item_id: str) -> Item | None:
        return self._shared.find(item_id)

    @property
    def sample(self) -> Encoding:
        return self._shared.sample

    def _read(self, ids: Sequence[str], *, with_tokens: bool) -> Entries | None:
        new_ids = [item_id for item_id in ids if item_id not in self._is_known]
        new = super()._read(new_ids, with_tokens=True)
        self._is_known |= dict.fromkeys(new_ids, False)
        if new is not None:
            self._is_known |= {item.id: True for item in new.items}
            if (old := self._entries) is not None:
                new = Entries([*old.items, *new.items], Encoding.cat([old.encoding, new.encoding]))
            self._entries = new
        return self._entries


def _is_storable(item_id: str) -> bool:
    """A request may hold half a character, which no database's client can send."""
    return item_id == item_id.encode(errors="replace").decode()
