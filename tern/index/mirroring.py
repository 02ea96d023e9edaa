"""Works out what an update must encode, copy and delete for an index to hold what its source does."""

import time
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from tern.index.changes import Change
from tern.index.gallery import Entries, GalleryWriter, Item, open_draft
from tern.index.segments import Side
from tern.runtime.batching import batches_of
from tern.runtime.progress import progress

SECONDS_BETWEEN_COMMITS = 30.0


class Mirror:
    """The images or the captions of one update. New rows gather in `folder`, which outlives an interruption."""

    def __init__(self, side: Side, folder: Path, has_tokens: bool, stack: ExitStack) -> None:
        self.side, self.folder, self.has_tokens, self.stack = side, folder, has_tokens, stack
        self.held = {
            item.id: (row, item)
            for rows in batches_of(side.live_rows, 4096)
            for row, item in zip(rows.tolist(), side.items(rows), strict=True)
        }
        self.staying = set[str]()  # of the held ids
        self.copied = 0
        self.earlier = open_draft(folder, has_tokens)
        self.usable = list[int]()  # of the draft's rows
        self.rows, self.last_commit = len(self.earlier or ()), time.monotonic()
        self.writer: GalleryWriter | None = None

    def plan(
        self,
        offered: Sequence[Item],
        is_current: Callable[[Item, Item], bool],
        renewed: Callable[[Item, Item], Item | None],
        passed_over: Container[str],
        anew: bool = False,
    ) -> list[int]:
        """Keep or copy what can be, and return the places in `offered` of what must be encoded.

        With `anew`, none of the index's own rows will do.
        """
        drafted = self.earlier.items(np.arange(len(self.earlier))) if self.earlier else []
        in_draft, copies, places = {item.id: (row, item) for row, item in enumerate(drafted)}, {}, []
        with progress("Comparing", len(offered)) as advance:
            for part in batches_of(range(len(offered)), 256):
                for place in part:
                    item = offered[place]
                    if item.id in self.staying or (item.image or item.id) in passed_over:
                        continue
                    held, begun = None if anew else self.held.get(item.id), in_draft.get(item.id)
                    if held and is_current(held[1], item):
                        self.staying.add(item.id)
                    elif begun and is_current(begun[1], item):
                        self.usable.append(begun[0])
                    elif held and (own := renewed(held[1], item)):
                        copies[held[0]] = own
                    else:
                        places.append(place)
                advance(len(part))
        self.copy(copies)
        self.copied = len(copies)
        return places

    def copy(self, items: dict[int, Item]) -> None:
        """Write these rows again with other items, such as changed fields."""
        remaining = iter(items.values())
        with progress("Copying", len(items)) as advance:
            for entries in self.side.entries(np.array(list(items), int)):
                self.add(replace(entries, items=[next(remaining) for _ in entries.items]))
                advance(len(entries.items))

    def keep(self, ids: Iterable[str]) -> None:
        self.staying.update(self.held.keys() & ids)

    def add(self, entries: Entries) -> None:
        self.writer = self.writer or GalleryWriter(self.folder, self.stack, self.earlier)
        self.writer.add(entries)
        self.usable += range(self.rows, self.rows + len(entries.items))
        self.rows += len(entries.items)
        if time.monotonic() - self.last_commit > SECONDS_BETWEEN_COMMITS:
            self.writer.commit()
            self.last_commit = time.monotonic()

    def change(self, rewrites_all: bool) -> Change:
        if self.writer:
            self.writer.commit()
        deleted = [row for own, (row, _) in self.held.items() if own not in self.staying]
        added = open_draft(self.folder, self.has_tokens) if self.usable else None
        return Change(self.side, deleted, added, np.array(sorted(self.usable), int), rewrites_all)
