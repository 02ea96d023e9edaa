"""Applies one change to an index atomically: it writes new files, and then points the manifest at them.

New rows become a segment of their own. Small segments are merged as they pile up, as in a log-structured merge tree,
so that a row is copied only a few times, and the amortised cost of a change is proportional to its size.
"""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from tern.index.format import ABSENT_EDITS_FILE, EDIT_FOLDER, PHOTOS_FOLDER, file_sizes, segment_folder
from tern.index.items import Entries
from tern.index.manifest import (
    GalleryRecord,
    Manifest,
    SegmentRecord,
    read_manifest,
    write_manifest,
    write_spare_manifest,
)
from tern.index.postings import Postings
from tern.index.segment_files import SegmentFiles, SegmentWriter
from tern.index.segment_indexing import SampleQueries, index_segment, stock_queries
from tern.index.segments import SegmentList
from tern.io.files import flush_to_disk
from tern.io.photo_metadata import PHOTO_KINDS
from tern.models.dual_encoder import DualEncoder
from tern.runtime.batching import batches_of
from tern.runtime.progress import progress

_MERGE_RATIO = 4  # a segment is merged with all newer ones once it is at most this many times their total size
_MAX_DELETED_FRACTION = 0.25  # a segment is rewritten once more than this fraction of its rows is deleted
_ROWS_PER_BATCH = 1024
_TUNING_QUERIES = 1000


@dataclass
class Change:
    """Rows to delete from, and to add to, the images or the captions."""

    current: SegmentList
    deleted: Sequence[int] | np.ndarray = ()  # rows of `current`
    added: SegmentFiles | None = None  # in a temporary folder, which may be moved into place
    usable: np.ndarray | None = None  # the rows of `added` to take; None means all
    rewrites_all: bool = False  # merge everything into one segment, such as to change the FAISS structure

    @property
    def added_rows(self) -> np.ndarray:
        if self.usable is not None:
            return self.usable
        return np.arange(len(self.added) if self.added else 0)


def apply_changes(index: Path, manifest: Manifest, images: Change, captions: Change, model: DualEncoder) -> Manifest:
    """Write both changes, and return the new manifest. The caller must hold the write lock (`sole_writer`).

    `manifest` is the current one, with any other edits already made to it.
    """
    generation = manifest.next_generation
    # The manifest lists the photo copies to remove, so that a crash before the sweep cannot orphan them.
    discarded = _unused_copies(images) if (index / PHOTOS_FOLDER).exists() else []
    try:
        image_record, image_folder = _write_gallery(index, "images", manifest, images, captions, model)
        caption_record, caption_folder = _write_gallery(index, "captions", manifest, captions, images, model)
        manifest = replace(manifest, fields=_fields_in_use(manifest, images, image_record, image_folder))
        for gallery, folder in (("images", image_folder), ("captions", caption_folder)):
            if folder is not None:
                target = segment_folder(index, gallery, generation)
                target.parent.mkdir(exist_ok=True)
                folder.rename(target)
        write_manifest(
            index,
            replace(manifest, generation=generation, discarded=discarded, images=image_record, captions=caption_record),
        )
        write_spare_manifest(index)  # before the sweep removes the files that the old spare names
    finally:
        sweep(index)
    return read_manifest(index)


def sweep(index: Path) -> None:
    """Remove what the manifest does not name: what a change has replaced, or what a failed one has left."""
    manifest = read_manifest(index)
    in_use = {
        segment_folder(index, gallery, segment.generation): segment
        for gallery, record in manifest.galleries.items()
        for segment in record.segments
    }
    for generation in index.glob("generation-*"):
        for folder in generation.iterdir():
            if folder not in in_use:
                shutil.rmtree(folder, ignore_errors=True)  # Windows cannot remove what is open
                continue
            for file in folder.glob("deleted-*"):
                if file.name != in_use[folder].deleted:
                    file.unlink()
        if not any(folder.parent == generation for folder in in_use):
            shutil.rmtree(generation, ignore_errors=True)
    for file in index.glob(ABSENT_EDITS_FILE.format(generation="*")):
        if file.name != manifest.absent_edits:
            file.unlink()
    shutil.rmtree(next_photo_folder(index, manifest), ignore_errors=True)
    for file_name in manifest.discarded:
        photo = index / file_name
        if photo.resolve().parent.parent == index.resolve() / PHOTOS_FOLDER:  # the manifest is untrusted input
            photo.unlink(missing_ok=True)
            with suppress(OSError):
                photo.parent.rmdir()


def next_photo_folder(index: Path, manifest: Manifest) -> Path:
    """The folder in which the next change stores copies of photos that were given as bytes or pixels."""
    return index / PHOTOS_FOLDER / str(manifest.next_generation)


@contextmanager
def temporary_edit_folder(index: Path) -> Iterator[Path]:
    """A scratch folder for the new rows of a change that is not worth resuming after a crash."""
    folder = index / EDIT_FOLDER
    shutil.rmtree(folder, ignore_errors=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _unused_copies(images: Change) -> list[str]:
    """The index's copies of the deleted images' photos, except those that a new row takes over."""
    files: set[str | None] = set()
    for rows in batches_of(np.array(images.deleted, int), _ROWS_PER_BATCH):
        files |= {image.file for image in images.current.items(rows) if image.is_copied}
    if files and images.added is not None:
        for rows in batches_of(images.added_rows, _ROWS_PER_BATCH):
            files -= {image.file for image in images.added.items(rows) if image.is_copied}
    return sorted(map(str, files))


def _fields_in_use(
    manifest: Manifest, images: Change, record: GalleryRecord, new_folder: Path | None
) -> dict[str, str]:
    """The kinds of the fields that still have a value, once the images are as `record` describes them."""
    current = images.current
    remaining_ids = {segment.id for segment in record.segments}
    postings = [(Postings(new_folder), np.arange(0))] if new_folder else []
    for earlier, segment, deleted in zip(current.records, current.segments, _deleted_by_segment(images), strict=True):
        if earlier.id in remaining_ids:
            postings.append((segment.postings, deleted))
    # A folder's fields are the same for all folders, so a filter on `taken` is valid even if no photo has a date.
    permanent = PHOTO_KINDS if manifest.source and manifest.source.kind == "folder" else {}
    return {
        name: kind
        for name, kind in manifest.fields.items()
        if name in permanent or any(lists.has_value(name, deleted) for lists, deleted in postings)
    }


def _write_gallery(
    index: Path, gallery: str, manifest: Manifest, change: Change, other: Change, model: DualEncoder
) -> tuple[GalleryRecord, Path | None]:
    """Write the files of a change to the "images" or the "captions". The `other` of the two supplies sample queries.

    Returns the gallery's new record, and the temporary folder of its new segment, if it has one.
    """
    current = change.current
    generation = manifest.next_generation
    sizes = [record.rows for record in current.records]
    deleted = _deleted_by_segment(change)
    deleted_counts = [len(rows) for rows in deleted]
    added_count = len(change.added_rows)
    unmerged = 0 if change.rewrites_all else _unmerged_segments(sizes, deleted_counts, added_count)

    records = []
    rows_to_merge = [np.arange(0)]
    for number, record in enumerate(current.records):
        if number >= unmerged:
            rows_to_merge.append(current.starts[number] + np.delete(np.arange(record.rows), deleted[number]))
        elif deleted_counts[number] > len(current.deleted[number]):
            file = segment_folder(index, gallery, record.generation) / f"deleted-{generation}.npy"
            np.save(file, deleted[number])
            flush_to_disk(file)
            records.append(replace(record, deleted=file.name))
        else:
            records.append(record)
    merged_rows = np.concatenate(rows_to_merge)

    is_oldest = unmerged == 0  # if the new segment is the oldest, the manifest describes its FAISS structure
    gallery_record = GalleryRecord() if is_oldest else manifest.galleries[gallery]
    folder = None
    if len(merged_rows) or added_count:
        folder = _gather_rows(change, merged_rows, segment_folder(index, gallery, generation))
        structure = index_segment(
            folder,
            gallery,
            model,
            text_fields=manifest.text_fields if gallery == "images" else (),
            factory=manifest.factory if is_oldest else None,
            factory_is_required=change.rewrites_all,
            recall=manifest.recall,
            sample_queries=partial(_sample_queries, "captions" if gallery == "images" else "images", other, model),
        )
        if is_oldest:
            gallery_record = structure
        rows = len(merged_rows) + added_count
        records.append(SegmentRecord(generation=generation, id=uuid.uuid4().hex, rows=rows, sizes=file_sizes(folder)))
    count = sum(sizes) - sum(deleted_counts) + added_count
    return replace(gallery_record, count=count, segments=tuple(records)), folder


def _deleted_by_segment(change: Change) -> list[np.ndarray]:
    """For each segment, its old and new deleted rows, numbered from the segment's start."""
    current = change.current
    rows = np.array(change.deleted, int)
    deleted = []
    for start, record, deleted_before in zip(current.starts, current.records, current.deleted, strict=True):
        in_segment = rows[(start <= rows) & (rows < start + record.rows)]
        deleted.append(np.union1d(deleted_before, in_segment - start))
    return deleted


def _unmerged_segments(sizes: Sequence[int], deleted: Sequence[int], added: int) -> int:
    """How many of the oldest segments stay as they are. The others are merged with the `added` rows.

    >>> [_unmerged_segments([100, 3], deleted, added) for deleted, added in (([0, 0], 0), ([0, 0], 1), ([30, 0], 0))]
    [2, 1, 0]
    """
    live = [size - count for size, count in zip(sizes, deleted, strict=True)]
    unmerged = 0
    while unmerged < len(sizes) and deleted[unmerged] <= _MAX_DELETED_FRACTION * sizes[unmerged]:
        unmerged += 1
    while unmerged > 0 and live[unmerged - 1] <= _MERGE_RATIO * (sum(live[unmerged:]) + added):
        unmerged -= 1
    return unmerged


def _gather_rows(change: Change, merged_rows: np.ndarray, target: Path) -> Path:
    """A temporary folder that holds the `merged_rows` and then the added ones, to be renamed to `target`."""
    added = change.added
    if added and not len(merged_rows) and len(change.added_rows) == len(added):
        return added.folder

    def batches() -> Iterator[Entries]:
        yield from change.current.batches(merged_rows)
        if added is not None:
            for rows in batches_of(change.added_rows, _ROWS_PER_BATCH):
                yield added.entries(rows)
                added.release_pages()

    folder = target.with_suffix(".merging")
    with ExitStack() as stack, progress(f"Merging {target.name}", len(merged_rows) + len(change.added_rows)) as advance:
        writer = SegmentWriter(folder, stack)
        for entries in batches():
            writer.add(entries)
            advance(len(entries.items))
        writer.commit()
    return folder


def _sample_queries(gallery: str, change: Change, model: DualEncoder) -> SampleQueries:
    """Sample tuning queries from a gallery's remaining rows or from its added rows, whichever set is larger."""
    remaining_rows = np.setdiff1d(change.current.live_rows, change.deleted, assume_unique=True)

    def sample(rows: np.ndarray) -> np.ndarray:
        return np.random.default_rng(0).choice(rows, min(len(rows), _TUNING_QUERIES), replace=False)

    if change.added is not None and len(change.added_rows) > len(remaining_rows):
        return SampleQueries(gallery, change.added.vectors[sample(change.added_rows)].astype(np.float32))
    if len(remaining_rows):
        return SampleQueries(gallery, change.current.vectors(sample(remaining_rows)))
    return stock_queries(model, _TUNING_QUERIES)
