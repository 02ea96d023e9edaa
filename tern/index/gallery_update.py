"""Compares an index's images or captions with its source's, and decides which to retain, to copy and to encode."""

import time
from collections.abc import Callable, Collection, Container, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from tern.index.changes import Change
from tern.index.items import Entries, Item
from tern.index.segment_files import SegmentWriter, open_draft
from tern.index.segments import SegmentList
from tern.runtime.batching import batches_of
from tern.runtime.progress import progress

SECONDS_BETWEEN_COMMITS = 30.0
_ITEMS_PER_READ = 4096
_ITEMS_PER_PROGRESS_STEP = 256


class GalleryUpdate:
    """Collects one `Change`. Whatever is not marked as retained will be deleted.

    New rows gather in a draft folder, which outlives an interruption, so that a rerun does not encode them again.
    """

    def __init__(
        self, current: SegmentList, draft_folder: Path, has_tokens: bool, stack: ExitStack, retyped: Collection[str]
    ) -> None:
        """`stack` closes the draft's files. `retyped` names the fields that get another kind."""
        self._retyped = retyped
        self.indexed: dict[str, Item] = {}  # all that the index holds now, by id
        self.retained: set[str] = set()  # the ids whose rows stay as they are
        self.copied_count = 0
        self._current = current
        self._row_of_id: dict[str, int] = {}
        for rows in batches_of(current.live_rows, _ITEMS_PER_READ):
            for row, item in zip(rows.tolist(), current.items(rows), strict=True):
                self.indexed[item.id] = item
                self._row_of_id[item.id] = row

        self._draft_folder = draft_folder
        self._has_tokens = has_tokens
        self._stack = stack
        self._interrupted_draft = open_draft(draft_folder, has_tokens)
        self._draft_length = len(self._interrupted_draft) if self._interrupted_draft else 0
        self._usable_draft_rows: list[int] = []
        self._writer: SegmentWriter | None = None
        self._last_commit = time.monotonic()

    def plan(
        self,
        offered: Sequence[Item],
        *,
        is_unchanged: Callable[[Item, Item], bool],
        item_for_same_encoding: Callable[[Item, Item], Item | None],
        skipped_images: Container[str],
        reencode: bool = False,
    ) -> list[int]:
        """Retain or copy the items whose encodings are still valid. Returns the positions in `offered` of the rest.

        The two callbacks are like the methods of `IndexSource`. The images in `skipped_images`, and their captions, are
        not taken from the source. With `reencode`, none of the index's existing encodings is reused.
        """
        drafted = self._drafted_items()
        draft_row_of_id = {item.id: row for row, item in enumerate(drafted)}
        to_copy = []
        to_encode = []
        with progress("Comparing", len(offered)) as advance:
            for positions in batches_of(range(len(offered)), _ITEMS_PER_PROGRESS_STEP):
                for position in positions:
                    item = offered[position]
                    if item.id in self.retained or (item.image or item.id) in skipped_images:
                        continue
                    indexed = None if reencode else self.indexed.get(item.id)
                    draft_row = draft_row_of_id.get(item.id)
                    if indexed and is_unchanged(indexed, item) and not self._is_retyped(indexed):
                        self.retained.add(item.id)
                    elif draft_row is not None and is_unchanged(drafted[draft_row], item):
                        self._usable_draft_rows.append(draft_row)
                    elif indexed and (new_item := item_for_same_encoding(indexed, item)):
                        to_copy.append(new_item)
                    else:
                        to_encode.append(position)
                advance(len(positions))
        self._copy_encodings(to_copy)
        self.copied_count = len(to_copy)
        return to_encode

    def keep_encodings(self, items: Sequence[Item]) -> None:
        """Retain those of these indexed items that are as the index has them, and copy the others."""
        self.retained.update(item.id for item in items if item == self.indexed[item.id] and not self._is_retyped(item))
        self._copy_encodings([item for item in items if item.id not in self.retained])

    def _copy_encodings(self, items: Sequence[Item]) -> None:
        """Write these items, which may have new fields, with the encodings that the index holds under their ids."""
        rows = np.array([self._row_of_id[item.id] for item in items], int)
        start = 0
        with progress("Copying", len(items)) as advance:
            for entries in self._current.batches(rows):
                count = len(entries.items)
                self.add(replace(entries, items=items[start : start + count]))
                start += count
                advance(count)

    def add(self, entries: Entries) -> None:
        if self._writer is None:
            self._writer = SegmentWriter(self._draft_folder, self._stack, self._interrupted_draft)
        self._writer.add(entries)
        self._usable_draft_rows += range(self._draft_length, self._draft_length + len(entries.items))
        self._draft_length += len(entries.items)
        if time.monotonic() - self._last_commit > SECONDS_BETWEEN_COMMITS:
            self.save()

    def save(self) -> None:
        if self._writer is not None:
            self._writer.commit()
        self._last_commit = time.monotonic()

    def finish(self, rewrites_all: bool) -> Change:
        self.save()
        return Change(
            self._current,
            deleted=[row for item_id, row in self._row_of_id.items() if item_id not in self.retained],
            added=open_draft(self._draft_folder, self._has_tokens) if self._usable_draft_rows else None,
            usable=np.array(sorted(self._usable_draft_rows), int),
            rewrites_all=rewrites_all,
        )

    def _is_retyped(self, item: Item) -> bool:
        """Comparing the values would not tell, since 1 equals True."""
        return any(name in item.fields for name in self._retyped)

    def _drafted_items(self) -> list[Item]:
        draft = self._interrupted_draft
        return draft.items(np.arange(len(draft))) if draft else []


def caption_for_same_encoding(indexed: Item, offered: Item) -> Item | None:
    """A caption from an exported file has a stamp in the place of its text."""
    return offered if indexed.text == offered.text and indexed.stamp == offered.stamp else None
