"""An index's images, or its captions, by row number: immutable segments, each with a list of its deleted rows.

As in Lucene, a change adds a segment or marks rows as deleted, and never rewrites a row in place.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
import torch

from tern.data.reranker_data import ImageArrays, RerankerData
from tern.index.conditions import Condition, FieldCondition, IdCondition
from tern.index.fields import MAX_LISTED_VALUES, FieldSummary, SortKey, summary_of
from tern.index.format import file_sizes, has_sizes, segment_folder
from tern.index.id_lookup import HASH_ORDER_FILE, IdLookup
from tern.index.items import Entries, Item
from tern.index.keywords.inverted_index import KEYWORDS_FILE, KeywordsFile
from tern.index.manifest import Manifest, SegmentRecord
from tern.index.postings import Postings
from tern.index.segment_files import SegmentFiles, id_hashes
from tern.index.shortlist import SHORTLIST_FILE, Shortlist
from tern.io.files import brief_temporary_folder
from tern.models.encoding import Encoding
from tern.runtime.batching import batches_of

_ROWS_PER_BATCH = 1024
_CACHED_MASKS = 32
_MAX_PRIVATE_BYTES = 1 << 30  # a larger segment would take too long to copy

RowMask = np.ndarray | None  # bool [a segment's rows]; None stands for all of them


class Segment:
    """One segment's rows, with the inverted indexes of their fields and the FAISS index of their vectors."""

    def __init__(self, folder: Path, record: SegmentRecord, has_tokens: bool, is_private: bool = False) -> None:
        self.is_private = is_private  # whether `folder` is a temporary copy
        if not has_sizes(folder, record.sizes):
            raise ValueError("a file is cut short or gone")
        self.files = SegmentFiles(folder, has_tokens=has_tokens)
        self.id_lookup = IdLookup(self.files.hashes, folder if HASH_ORDER_FILE in record.sizes else None)
        self.postings = Postings(folder)
        self.keywords = KeywordsFile(folder) if KEYWORDS_FILE in record.sizes else None
        self.shortlist = Shortlist(folder / SHORTLIST_FILE, self.files.vectors)
        if not len(self.files) == len(self.shortlist) == record.rows:
            raise ValueError("its files disagree on how many rows there are")
        # A cached method would keep the segment alive, and its mapped files would hold disk space after their removal.
        self.mask_of = lru_cache(_CACHED_MASKS)(partial(_mask_of, self.postings, self.id_lookup, record.rows))


def _open_privately(folder: Path, record: SegmentRecord, has_tokens: bool) -> Segment:
    """Map temporary copies of the files, which are removed at once so that nobody can overwrite them.

    A segment is opened in place if it is large or there is no room, and on Windows, which protects a mapped file.
    """
    sizes = record.sizes or file_sizes(folder)
    size = sum(sizes.values())
    if os.name == "nt" or size > _MAX_PRIVATE_BYTES or 2 * size > shutil.disk_usage(tempfile.gettempdir()).free:
        return Segment(folder, record, has_tokens)
    with brief_temporary_folder() as copy:
        for name in sizes:
            shutil.copyfile(folder / name, copy / Path(name).name)
        return Segment(copy, record, has_tokens, is_private=True)


def _mask_of(postings: Postings, id_lookup: IdLookup, row_count: int, condition: Condition) -> np.ndarray:
    """bool [rows]: whether each row of a segment meets the condition."""
    mask = np.zeros(row_count, bool)
    if isinstance(condition, IdCondition):
        mask[id_lookup.rows_with_hashes(id_hashes(list(condition.ids)))] = True
        return mask
    for low, high in condition.key_ranges():
        mask[postings.rows_between(condition.field, low, high)] = True
    return ~mask if condition.operator == "!=" else mask


class SegmentList:
    """Reads several segments as one. Rows are numbered consecutively across them, including deleted rows."""

    def __init__(
        self,
        records: Sequence[SegmentRecord] = (),
        segments: Sequence[Segment] = (),
        deleted: Sequence[np.ndarray] = (),
    ) -> None:
        self.records = list(records)
        self.segments = list(segments)
        self.deleted = list(deleted)  # each segment's deleted rows, numbered from the segment's start
        sizes = np.array([record.rows for record in records], np.int64)
        self.starts = np.cumsum(sizes) - sizes  # each segment's first row
        self._live_count = int(sizes.sum()) - sum(len(rows) for rows in deleted)

    @staticmethod
    def open(
        index: Path,
        gallery: str,
        manifest: Manifest,
        has_tokens: bool,
        earlier: "SegmentList | None" = None,
        *,
        private: bool = False,
    ) -> "SegmentList":
        """Open the "images" or the "captions". Segments that an `earlier` list has open are reused.

        With `private`, segments are read from copies where that is possible.
        """
        open_segment = _open_privately if private else Segment
        already_open = {}
        if earlier is not None:
            already_open = {
                record.id: segment for record, segment in zip(earlier.records, earlier.segments, strict=True)
            }
        records = manifest.galleries[gallery].segments
        segments = []
        deleted = []
        for record in records:
            folder = segment_folder(index, gallery, record.generation)
            segments.append(already_open.get(record.id) or open_segment(folder, record, has_tokens))
            deleted.append(np.load(folder / record.deleted) if record.deleted else np.arange(0))
        return SegmentList(records, segments, deleted)

    def __len__(self) -> int:
        """The number of rows that are not deleted."""
        return self._live_count

    @cached_property
    def live_rows(self) -> np.ndarray:
        """The rows that are not deleted, in order."""
        return self.rows_meeting(())

    def masks(self, conditions: Sequence[Condition]) -> list[RowMask]:
        """For each segment, its live rows that meet all `conditions`."""
        masks = []
        for segment, mask in zip(self.segments, self._live_masks, strict=True):
            for condition in conditions:
                passing = segment.mask_of(condition)
                mask = passing if mask is None else mask & passing
            masks.append(mask)
        return masks

    def with_all_spellings(self, condition: FieldCondition) -> FieldCondition:
        """Turn `brand=nike` into `brand=nike|Nike|NIKE`, so that every source of candidates ignores letter case."""
        if condition.kind != "text" or condition.operator not in ("=", "!="):
            return condition
        values = list(condition.values)
        for segment in self.segments:
            for value in condition.values:
                values += segment.postings.spellings(condition.field, str(value))
        return replace(condition, values=tuple(dict.fromkeys(values)))

    def rows_meeting(self, conditions: Sequence[Condition]) -> np.ndarray:
        """The live rows that meet all `conditions`, in order."""
        rows = [np.arange(0)]
        for start, record, mask in zip(self.starts, self.records, self.masks(conditions), strict=True):
            rows.append(start + (np.arange(record.rows) if mask is None else np.flatnonzero(mask)))
        return np.concatenate(rows)

    def find(self, ids: Sequence[str]) -> dict[str, int]:
        """The live row of each id in `ids` that exists."""
        row_of_id = self.find_hashes(id_hashes(ids))
        return {item_id: row_of_id[item_id] for item_id in ids if item_id in row_of_id}  # hashes may collide

    def find_hashes(self, hashes: np.ndarray) -> dict[str, int]:
        """The live row of each id that has one of these `id_hashes`."""
        row_of_id: dict[str, int] = {}
        for start, segment, is_live in zip(self.starts, self.segments, self._live_masks, strict=True):
            rows = segment.id_lookup.rows_with_hashes(hashes)
            if is_live is not None:
                rows = rows[is_live[rows]]
            row_of_id.update(zip(segment.files.ids(rows), (start + rows).tolist(), strict=True))
        return row_of_id

    def vectors(self, rows: np.ndarray) -> np.ndarray:
        """float32 [rows, width]"""
        groups, order = self._group_by_segment(rows)
        vectors = np.concatenate([files.vectors[local_rows] for files, local_rows in groups])[order]
        return torch.from_numpy(vectors).float().numpy()  # torch widens fp16 much faster than NumPy

    def ids(self, rows: np.ndarray) -> list[str]:
        groups, order = self._group_by_segment(rows)
        ids = [item_id for files, local_rows in groups for item_id in files.ids(local_rows)]
        return ids if len(groups) == 1 else [ids[position] for position in order.tolist()]

    def items(self, rows: np.ndarray) -> list[Item]:
        groups, order = self._group_by_segment(rows)
        items = [item for files, local_rows in groups for item in files.items(local_rows)]
        return [items[position] for position in order.tolist()]

    def encoding(self, rows: np.ndarray, *, with_boxes: bool = False) -> Encoding:
        groups, order = self._group_by_segment(rows)
        encodings = [files.encoding(local_rows, with_boxes=with_boxes) for files, local_rows in groups]
        return encodings[0] if len(groups) == 1 else Encoding.cat(encodings)[order]

    def reranker_data(self, rows: np.ndarray) -> RerankerData:
        groups, order = self._group_by_segment(rows)
        return RerankerData.cat([files.reranker_data[local_rows] for files, local_rows in groups])[order]

    def reranker_arrays(self, name: str, rows: np.ndarray) -> ImageArrays:
        """One reranker's arrays for these rows, without reading any other's."""
        groups, order = self._group_by_segment(rows)
        arrays = [files.reranker_data.arrays[name][local_rows] for files, local_rows in groups]
        return arrays[0] if len(groups) == 1 else ImageArrays.cat(arrays)[order]

    def live_reranker_arrays(self, name: str) -> ImageArrays:
        """The same for all live rows. They are memory-mapped if there is one segment with no deletions."""
        if len(self.segments) == 1 and not len(self.deleted[0]):
            return self.segments[0].files.reranker_data.arrays[name]
        return self.reranker_arrays(name, self.live_rows)

    def batches(self, rows: np.ndarray) -> Iterator[Entries]:
        """All that is stored of these rows, in constant memory."""
        for batch in batches_of(rows, _ROWS_PER_BATCH):
            yield Entries(self.items(batch), self.encoding(batch, with_boxes=True), self.reranker_data(batch))
            for segment in self.segments:
                segment.files.release_pages()

    def sample_rows(self, count: int) -> np.ndarray:
        """A random sample that depends on the live ids alone, and not on the index's history of changes."""
        hashes = np.concatenate([segment.files.hashes for segment in self.segments])[self.live_rows]
        return self.live_rows[np.argpartition(hashes, min(count, len(hashes)) - 1)[:count]]

    def summarize(self, field: str, kind: str) -> FieldSummary | None:
        """None for a field that no live row has."""
        is_text = kind in ("text", "date")
        keys: set[SortKey] = set()
        for segment, mask in zip(self.segments, self._live_masks, strict=True):
            live_mask = np.ones(len(segment.files), bool) if mask is None else mask
            keys.update(segment.postings.distinct_keys(field, is_text, live_mask, MAX_LISTED_VALUES + 1))
        return summary_of(field, kind, keys) if keys else None

    @cached_property
    def _live_masks(self) -> list[RowMask]:
        masks: list[RowMask] = []
        for record, deleted in zip(self.records, self.deleted, strict=True):
            mask = None
            if len(deleted):
                mask = np.ones(record.rows, bool)
                mask[deleted] = False
            masks.append(mask)
        return masks

    def _group_by_segment(self, rows: np.ndarray) -> tuple[list[tuple[SegmentFiles, np.ndarray]], np.ndarray]:
        """Split `rows` into (files, local rows) by segment. Also returns the permutation that restores their order."""
        if len(self.segments) == 1:
            return [(self.segments[0].files, rows)], np.arange(len(rows))
        numbers = np.searchsorted(self.starts, rows, "right") - 1
        groups = [
            (self.segments[number].files, rows[numbers == number] - self.starts[number])
            for number in sorted(set(numbers.tolist()))
        ]
        return groups, np.argsort(np.argsort(numbers, kind="stable"))
