"""Compares an index's images or captions with its source's, and decides which to retain, to copy and to encode."""

import itertools
import time
from array import array
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tern.index.changes import Change
from tern.index.id_lookup import IdLookup
from tern.index.items import Entries, Item
from tern.index.segment_files import SegmentWriter, id_hashes, open_draft
from tern.index.segments import SegmentList
from tern.runtime.batching import batches_of
from tern.runtime.progress import progress

SECONDS_BETWEEN_COMMITS = 30.0
_ITEMS_PER_BATCH = 1024


class _StoredItem(NamedTuple):
    item: Item
    row: int  # where its encoding lies


class GalleryUpdate:
    """Collects one `Change`. Whatever is not marked as retained will be deleted.

    New rows gather in a draft folder, which outlives an interruption, so that a rerun does not encode them again.
    Items are compared a batch at a time, since ten million of them would fill the memory.
    """

    def __init__(
        self, current: SegmentList, draft_folder: Path, has_tokens: bool, stack: ExitStack, retyped: Collection[str]
    ) -> None:
        """`stack` closes the draft's files. `retyped` names the fields that get another kind."""
        self._retyped = retyped
        self.indexed_count = len(current)
        self.copied_count = 0
        self.skipped_count = 0  # the offered items that `plan` left out
        self._current = current
        self._is_retained = np.zeros(sum(record.rows for record in current.records), bool)  # by row

        self._draft_folder = draft_folder
        self._has_tokens = has_tokens
        self._stack = stack
        self._interrupted_draft = open_draft(draft_folder, has_tokens)
        self._draft_length = len(self._interrupted_draft) if self._interrupted_draft else 0
        self._draft_lookup = IdLookup(self._interrupted_draft.hashes) if self._interrupted_draft else None
        self._usable_draft_rows = array("q")
        self._writer: SegmentWriter | None = None
        self._last_commit = time.monotonic()

    def indexed_items(self) -> Iterator[Item]:
        """All that the index holds now."""
        for rows in batches_of(self._current.live_rows, _ITEMS_PER_BATCH):
            yield from self._current.items(rows)

    def find(self, ids: Iterable[str]) -> dict[str, Item]:
        """The indexed items that have these ids."""
        return {item_id: stored.item for item_id, stored in self._find_indexed(list(ids)).items()}

    def unretained(self, ids: Iterable[str]) -> set[str]:
        """Those of these ids that are indexed, and whose rows are not marked to stay as they are."""
        return {item_id for item_id, row in self._current.find(list(ids)).items() if not self._is_retained[row]}

    def ids_missing_from(self, offered: Sequence[Item]) -> list[str]:
        """The ids that the index holds and `offered` does not."""
        if not self.indexed_count:
            return []
        is_offered = np.zeros(len(self._is_retained), bool)
        for start in range(0, len(offered), _ITEMS_PER_BATCH):
            row_of_id = self._current.find([item.id for item in offered[start : start + _ITEMS_PER_BATCH]])
            is_offered[list(row_of_id.values())] = True
        live_rows = self._current.live_rows
        batches = batches_of(live_rows[~is_offered[live_rows]], _ITEMS_PER_BATCH)
        return [item_id for rows in batches for item_id in self._current.ids(rows)]

    def plan(
        self,
        offered: Sequence[Item],
        *,
        is_unchanged: Callable[[Item, Item], bool],
        item_for_same_encoding: Callable[[Item, Item], Item | None],
        skipped_images: Container[str],
        reencode: bool = False,
        as_stored: Callable[[Item], Item] = lambda item: item,
    ) -> Sequence[int]:
        """Retain or copy the items whose encodings are still valid. Returns the positions in `offered` of the rest.

        The first two callbacks are like the methods of `IndexSource`. The images in `skipped_images`, and their
        captions, are not taken from the source. With `reencode`, none of the index's existing encodings is reused.
        `as_stored` turns an offered item into the one that the index is to hold.
        """
        to_encode = array("q")
        with progress("Comparing", len(offered)) as advance:
            for start in range(0, len(offered), _ITEMS_PER_BATCH):
                batch = [as_stored(item) for item in offered[start : start + _ITEMS_PER_BATCH]]
                ids = [item.id for item in batch]
                indexed_by_id = self._find_indexed(ids)
                drafted_by_id = self._find_drafted(ids)
                to_copy = []
                for position, item in enumerate(batch, start):
                    if (item.image or item.id) in skipped_images:
                        self.skipped_count += 1
                        continue
                    indexed = indexed_by_id.get(item.id)
                    if indexed and self._is_retained[indexed.row]:
                        continue
                    reusable = None if reencode else indexed
                    drafted = drafted_by_id.get(item.id)
                    if reusable and is_unchanged(reusable.item, item) and not self._is_retyped(reusable.item):
                        self._is_retained[reusable.row] = True
                    elif drafted and is_unchanged(drafted.item, item):
                        self._usable_draft_rows.append(drafted.row)
                    elif reusable and (new_item := item_for_same_encoding(reusable.item, item)):
                        to_copy.append(_StoredItem(new_item, reusable.row))
                    else:
                        to_encode.append(position)
                self._copy_encodings(to_copy)
                self.copied_count += len(to_copy)
                advance(len(batch))
        return to_encode

    def keep_encodings(self, items: Sequence[Item]) -> None:
        """Retain those of these indexed items that are as the index has them, and copy the others."""
        indexed_by_id = self._find_indexed([item.id for item in items])
        to_copy = []
        for item in items:
            indexed = indexed_by_id[item.id]
            if item == indexed.item and not self._is_retyped(item):
                self._is_retained[indexed.row] = True
            elif not self._is_retained[indexed.row]:
                to_copy.append(_StoredItem(item, indexed.row))
        self._copy_encodings(to_copy)

    def _copy_encodings(self, copies: Sequence[_StoredItem]) -> None:
        """Write these items, which may have new fields, with the encodings that the index holds in their rows."""
        remaining = (copy.item for copy in copies)
        for entries in self._current.batches(np.array([copy.row for copy in copies], int)):
            self.add(replace(entries, items=list(itertools.islice(remaining, len(entries.items)))))

    def add(self, entries: Entries) -> None:
        if self._writer is None:
            self._writer = SegmentWriter(self._draft_folder, self._stack, self._interrupted_draft)
        self._writer.add(entries)
        self._usable_draft_rows.extend(range(self._draft_length, self._draft_length + len(entries.items)))
        self._draft_length += len(entries.items)
        if time.monotonic() - self._last_commit > SECONDS_BETWEEN_COMMITS:
            self.save()

    def save(self) -> None:
        if self._writer is not None:
            self._writer.commit()
        self._last_commit = time.monotonic()

    def finish(self, rewrites_all: bool) -> Change:
        self.save()
        live_rows = self._current.live_rows
        return Change(
            self._current,
            deleted=live_rows[~self._is_retained[live_rows]],
            added=open_draft(self._draft_folder, self._has_tokens) if self._usable_draft_rows else None,
            usable=np.sort(self._usable_draft_rows),
            rewrites_all=rewrites_all,
        )

    def _is_retyped(self, item: Item) -> bool:
        """Comparing the values would not tell, since 1 equals True."""
        return any(name in item.fields for name in self._retyped)

    def _find_indexed(self, ids: Sequence[str]) -> dict[str, _StoredItem]:
        row_of_id = self._current.find(ids) if self.indexed_count else {}
        if not row_of_id:
            return {}
        rows = np.array(list(row_of_id.values()))
        return _by_id(self._current.items(rows), rows)

    def _find_drafted(self, ids: Sequence[str]) -> dict[str, _StoredItem]:
        """Where the draft has an id more than once, its last row counts."""
        if self._interrupted_draft is None or self._draft_lookup is None:
            return {}
        rows = self._draft_lookup.rows_with_hashes(id_hashes(ids))
        return _by_id(self._interrupted_draft.items(rows), rows)


def _by_id(items: Sequence[Item], rows: np.ndarray) -> dict[str, _StoredItem]:
    return {item.id: _StoredItem(item, row) for item, row in zip(items, rows.tolist(), strict=True)}


def caption_for_same_encoding(indexed: Item, offered: Item) -> Item | None:
    """A caption from an exported file has a stamp in the place of its text."""
    return offered if indexed.text == offered.text and indexed.stamp == offered.stamp else None
