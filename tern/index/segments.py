"""An index's images, or its captions, as segments that never change, each with a list of its deleted rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tern.data.graphs import Graphs
from tern.index.fields import POSTINGS, FieldSummary, Postings, value_of
from tern.index.filters import Condition
from tern.index.format import segment_folder
from tern.index.gallery import Entries, Gallery, Item, id_hashes
from tern.index.shortlist import SHORTLIST, Shortlist
from tern.models.encoding import Encoding
from tern.runtime.batching import batches_of

_ROWS_AT_ONCE = 1024
_MOST_LISTED_VALUES = 50
_REMEMBERED_CONDITIONS = 32


class Segment:
    def __init__(self, folder: Path, record: dict[str, Any], has_tokens: bool) -> None:
        self.gallery, self.postings = Gallery(folder, has_tokens=has_tokens), Postings(folder)
        self.shortlist = Shortlist(folder / SHORTLIST, self.gallery.vectors)
        if not len(self.gallery) == len(self.shortlist) == record["rows"]:
            raise ValueError("its files disagree on how many rows there are")
        if POSTINGS in record["sizes"] and not (folder / POSTINGS).exists():
            raise FileNotFoundError(folder / POSTINGS)
        self.matching = lru_cache(_REMEMBERED_CONDITIONS)(_matcher(self.postings, self.gallery.hashes))


def _matcher(postings: Postings, hashes: np.ndarray) -> Callable[[Condition], np.ndarray]:
    """Not a method: its cache would keep the segment, and so a removed generation's disk space, alive."""

    def matching(condition: Condition) -> np.ndarray:
        mask = np.isin(hashes, id_hashes(list(condition.ids))) if condition.ids else np.zeros(len(hashes), bool)
        for low, high in condition.ranges:
            mask[postings.between(condition.name, low, high)] = True
        return ~mask if condition.is_negated else mask

    return matching


class Side:
    """Rows are numbered through all segments, deleted ones too. A mask marks rows of one segment; None is all."""

    def __init__(
        self, records: Sequence[dict[str, Any]], segments: Sequence[Segment], deleted: Sequence[np.ndarray]
    ) -> None:
        self.records, self.segments, self.deleted = list(records), list(segments), list(deleted)
        self.starts = np.cumsum([0, *(record["rows"] for record in records)])

    @staticmethod
    def open(
        index: Path, name: str, manifest: dict[str, Any], has_tokens: bool, earlier: "Side | None" = None
    ) -> "Side":
        """Segments that the `earlier` side has open are shared with it."""
        records, segments, deleted = manifest.get(name, {}).get("segments", []), [], []
        known = (
            {own["id"]: s for own, s in zip(earlier.records, earlier.segments, strict=True)}
            if earlier is not None
            else {}
        )
        for record in records:
            folder = segment_folder(index, name, record)
            segments.append(known.get(record["id"]) or Segment(folder, record, has_tokens))
            deleted.append(np.load(folder / record["deleted"]) if record["deleted"] else np.arange(0))
        return Side(records, segments, deleted)

    def __len__(self) -> int:
        return int(self.starts[-1]) - sum(map(len, self.deleted))

    @cached_property
    def alive(self) -> list[np.ndarray | None]:
        each = zip(self.records, self.deleted, strict=True)
        return [~np.isin(np.arange(own["rows"]), gone, kind="table") if len(gone) else None for own, gone in each]

    @cached_property
    def live_rows(self) -> np.ndarray:
        return self.rows_of(self.alive)

    def rows_of(self, masks: Sequence[np.ndarray | None]) -> np.ndarray:
        each = zip(self.starts, self.records, masks, strict=False)
        rows = (start + (np.arange(own["rows"]) if mask is None else np.flatnonzero(mask)) for start, own, mask in each)
        return np.concatenate([np.arange(0), *rows])

    def matching(self, conditions: Sequence[Condition]) -> list[np.ndarray | None]:
        """For each segment, its live rows that meet all `conditions`."""
        masks = list(self.alive)
        for place, segment in enumerate(self.segments):
            for found in map(segment.matching, conditions):
                masks[place] = found if (mask := masks[place]) is None else mask & found
        return masks

    def find(self, ids: Sequence[str]) -> dict[str, int]:
        """The rows of those `ids` that are there."""
        hashes, found = id_hashes(ids), dict[str, int]()
        for start, segment, gone in zip(self.starts, self.segments, self.deleted, strict=False):
            rows = np.setdiff1d(np.flatnonzero(np.isin(segment.gallery.hashes, hashes)), gone, assume_unique=True)
            found |= {item.id: int(start + row) for row, item in zip(rows, segment.gallery.items(rows), strict=True)}
        return {own: found[own] for own in ids if own in found}

    def nearest(self, query: np.ndarray, count: int, masks: Sequence[np.ndarray | None]) -> np.ndarray:
        """At most `count` rows within `masks`, whose single vectors lie nearest to `query`, [width]."""
        each = zip(self.starts, self.segments, masks, strict=False)
        rows = np.concatenate(
            [np.arange(0), *(start + own.shortlist.nearest(query, count, mask) for start, own, mask in each)]
        )
        return rows if len(rows) <= count else rows[np.argsort(-self.vectors(rows) @ query, kind="stable")[:count]]

    def second_best_cosines(self, rows: np.ndarray) -> np.ndarray:
        """[rows]: about how near each one's nearest other single vector is. That may be a deleted one."""
        queries = self.vectors(rows)
        found = [segment.shortlist.search(queries, 2)[0] for segment in self.segments]
        return np.sort(np.concatenate([np.full((len(rows), 1), -np.inf), *found], axis=1))[:, -2]

    def vectors(self, rows: np.ndarray) -> np.ndarray:
        """[rows, width]"""
        parts, order = self._by_segment(rows)
        return torch.from_numpy(np.concatenate([gallery.vectors[own] for gallery, own in parts])[order]).float().numpy()

    def items(self, rows: np.ndarray) -> list[Item]:
        parts, order = self._by_segment(rows)
        items = [item for gallery, own in parts for item in gallery.items(own)]
        return [items[place] for place in order]

    def encoding(self, rows: np.ndarray, *, with_boxes: bool = False) -> Encoding:
        parts, order = self._by_segment(rows)
        encodings = [gallery.encoding(own, with_boxes=with_boxes) for gallery, own in parts]
        return encodings[0] if len(parts) == 1 else Encoding.cat(encodings)[order]

    def graphs(self, rows: np.ndarray) -> Graphs | None:
        parts, order = self._by_segment(rows)
        graphs = [gallery.graphs[own] for gallery, own in parts if gallery.graphs]
        return Graphs.cat(graphs)[order] if graphs and len(graphs) == len(parts) else None

    def entries(self, rows: np.ndarray) -> Iterator[Entries]:
        for own in batches_of(rows, _ROWS_AT_ONCE):
            yield Entries(self.items(own), self.encoding(own, with_boxes=True), self.graphs(own))
            for segment in self.segments:
                segment.gallery.release()

    def typical_rows(self, count: int) -> np.ndarray:
        """A random sample that depends on the live ids alone, and not on how they came to be here."""
        hashes = np.concatenate([segment.gallery.hashes for segment in self.segments])[self.live_rows]
        return self.live_rows[np.argpartition(hashes, min(count, len(hashes)) - 1)[:count]]

    def summary(self, name: str, kind: str) -> FieldSummary | None:
        """None for a field that no live row has."""
        keys = set[Any]()
        for segment, record, alive in zip(self.segments, self.records, self.alive, strict=True):
            alive = np.ones(record["rows"], bool) if alive is None else alive
            keys.update(segment.postings.distinct(name, kind in ("text", "date"), alive, _MOST_LISTED_VALUES + 1))
        if not (values := [value_of(key, kind) for key in sorted(keys)]):
            return None
        bounds = (values[0], values[-1]) if kind in ("number", "date") else ()
        return FieldSummary(name, kind, values if len(values) <= _MOST_LISTED_VALUES else None, *bounds)

    def _by_segment(self, rows: np.ndarray) -> tuple[list[tuple[Gallery, np.ndarray]], np.ndarray]:
        """Each gallery with its own rows; and where each of `rows` lies once those are joined."""
        owners = np.searchsorted(self.starts, rows, "right") - 1
        parts = [(self.segments[n].gallery, rows[owners == n] - self.starts[n]) for n in sorted({*owners.tolist()})]
        return parts, np.argsort(np.argsort(owners, kind="stable"))
