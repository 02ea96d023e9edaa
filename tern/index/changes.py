"""Applies one change to an index, all at once: it writes new files, and then points the manifest at them.

New rows become a segment of their own. Small segments are merged as they pile up, so that a row is copied a few
times in its life, and a change costs in proportion to its size.
"""

import logging
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tern.errors import TernError
from tern.index.fields import OWNER, write_postings
from tern.index.format import (
    PHOTOS,
    SIDES,
    file_sizes,
    keep_spare_manifest,
    read_manifest,
    segment_folder,
    write_manifest,
)
from tern.index.gallery import Entries, Gallery, GalleryWriter
from tern.index.segments import Side
from tern.index.sentences import stock_sentences
from tern.index.shortlist import SHORTLIST, default_factory, filled_index, write_index
from tern.index.tuning import tune
from tern.io.files import flush_to_disk
from tern.models.dual_encoder import DualEncoder
from tern.models.inputs import TextInputs
from tern.runtime.batching import batches_of
from tern.runtime.progress import progress, working

log = logging.getLogger(__name__)

DEFAULT_RECALL = 0.95
_TERAN_SHORTLIST, _TERN_SHORTLIST = 100, 10
_TUNING_QUERIES = 1000
_GROWTH = 4  # a segment joins the newer ones once it is no more than so many times their size
_MOST_DELETED = 0.25  # of a segment's rows


def shortlist_length(model: DualEncoder) -> int:
    """How many candidates a search takes from FAISS at least, and so the depth at which recall is measured."""
    return _TERAN_SHORTLIST if model.scorer.uses_tokens else _TERN_SHORTLIST


@dataclass
class Change:
    """To the images or to the captions."""

    side: Side
    deleted: list[int] = field(default_factory=list)  # rows of `side`
    added: Gallery | None = None  # in a folder that may be moved
    usable: np.ndarray | None = None  # of its rows, where not all are
    rewrites_all: bool = False

    @property
    def added_rows(self) -> np.ndarray:
        return np.arange(len(self.added or ())) if self.usable is None else self.usable


def apply(index: Path, manifest: dict[str, Any], changes: Mapping[str, Change], model: DualEncoder) -> dict[str, Any]:
    """`manifest` is the present one, with whatever else is to change in it. Call this as the `sole_writer`."""
    manifest = manifest | {"generation": (manifest["generation"] or 0) + 1}
    images = changes["images"]
    own_photos = images.side.items(np.array(images.deleted, int)) if manifest["has_added"] else []
    manifest["discarded"] = [item.file for item in own_photos if item.is_copied]  # so that a kill cannot orphan them
    try:
        ready = {name: _Writing(index, name, manifest, changes, model).write() for name in changes}
        for name, (facts, folder) in ready.items():
            if folder:
                (target := segment_folder(index, name, manifest)).parent.mkdir(exist_ok=True)
                folder.rename(target)
            manifest[name] = facts
        if not manifest["captions"]["count"]:
            del manifest["captions"]
        write_manifest(index, manifest)
        keep_spare_manifest(index)  # before the files that the former one names are swept
    finally:
        sweep(index)
    return read_manifest(index)


def sweep(index: Path) -> None:
    """Remove what the manifest does not name: what a change has replaced, or what a failed one has left."""
    manifest = read_manifest(index)
    named = {segment_folder(index, n, own): own for n in SIDES for own in manifest.get(n, {}).get("segments", ())}
    for generation in index.glob("generation-*"):
        for folder in generation.iterdir():
            if folder not in named:
                shutil.rmtree(folder, ignore_errors=True)  # Windows keeps what is open
                continue
            for file in folder.glob("deleted-*"):
                if file.name != named[folder]["deleted"]:
                    file.unlink()
        if generation not in (folder.parent for folder in named):
            shutil.rmtree(generation, ignore_errors=True)
    shutil.rmtree(next_photo_folder(index, manifest), ignore_errors=True)
    for copy in (index / file for file in manifest["discarded"]):
        if copy.resolve().parent.parent == index.resolve() / PHOTOS:  # a manifest may come from anyone
            copy.unlink(missing_ok=True)
            with suppress(OSError):
                copy.parent.rmdir()


def next_photo_folder(index: Path, manifest: dict[str, Any]) -> Path:
    """For the photos that the next change brings as bytes."""
    return index / PHOTOS / str((manifest["generation"] or 0) + 1)


@dataclass
class _Writing:
    index: Path
    name: str
    manifest: dict[str, Any]
    changes: Mapping[str, Change]
    model: DualEncoder

    def write(self) -> tuple[dict[str, Any], Path | None]:
        """The side's entry in the manifest, and the folder of its new segment, if it has one."""
        change, number = self.changes[self.name], self.manifest["generation"]
        side, newly = change.side, np.array(change.deleted, int)
        bounds = zip(side.starts, side.starts[1:], side.deleted, strict=False)
        deleted = [np.union1d(gone, newly[(start <= newly) & (newly < end)] - start) for start, end, gone in bounds]
        sizes, added = [record["rows"] for record in side.records], change.added_rows
        kept = 0 if change.rewrites_all else _segments_to_keep(sizes, list(map(len, deleted)), len(added))
        records = side.records[:kept]
        for place, record in enumerate(records):
            if len(deleted[place]) > len(side.deleted[place]):
                records[place] = record | {"deleted": f"deleted-{number}.npy"}
                np.save(
                    file := segment_folder(self.index, self.name, record) / records[place]["deleted"], deleted[place]
                )
                flush_to_disk(file)
        each = zip(side.starts[kept:], sizes[kept:], deleted[kept:], strict=False)
        merged = np.concatenate([np.arange(0), *(start + np.delete(np.arange(n), gone) for start, n, gone in each)])
        facts = self.manifest[self.name] if kept else {"factory": "Flat"}
        folder = self._gallery_of(change, merged) if len(merged) + len(added) else None
        if folder:
            structure = self._finish(folder, is_first=not kept)
            facts = facts if kept else structure
            record = {"generation": number, "id": uuid.uuid4().hex, "rows": len(merged) + len(added), "deleted": None}
            records.append(record | {"sizes": file_sizes(folder)})
        count = sum(sizes) - sum(map(len, deleted)) + len(added)
        return facts | {"count": count, "segments": records}, folder

    def _gallery_of(self, change: Change, merged: np.ndarray) -> Path:
        """The folder with the `merged` rows and the added ones."""
        if change.added and not len(merged) and len(change.added_rows) == len(change.added):
            return change.added.folder

        def entries() -> Iterator[Entries]:
            yield from change.side.entries(merged)
            for rows in batches_of(change.added_rows, 1024):
                assert change.added is not None
                yield change.added.entries(rows)
                change.added.release()

        folder = segment_folder(self.index, self.name, self.manifest).with_suffix(".merging")
        with ExitStack() as stack, progress(f"Merging {self.name}", len(merged) + len(change.added_rows)) as advance:
            writer = GalleryWriter(folder, stack)
            for part in entries():
                writer.add(part)
                advance(len(part.items))
            writer.commit()
        return folder

    def _finish(self, folder: Path, is_first: bool) -> dict[str, Any]:
        """Write a gallery's postings and its shortlist. Returns the facts of that."""
        gallery = Gallery(folder, has_tokens=self.model.scorer.uses_tokens)
        items = (item for rows in batches_of(np.arange(len(gallery)), 1024) for item in gallery.items(rows))
        with working(f"Sorting the {self.name}' fields"):
            write_postings(folder, ({**item.fields, OWNER: item.image} for item in items))
        chosen, target = is_first and self.manifest["factory"], self.manifest["recall"] or DEFAULT_RECALL
        factory = chosen or default_factory(*gallery.vectors.shape)
        try:
            index = filled_index(factory, gallery.vectors)
        except TernError as error:
            if not chosen or self.changes[self.name].rewrites_all:
                raise
            # Deleting must not fail because too few vectors are left to train on.
            log.warning("%s The structure is chosen by size until there are more.", error)
            index = filled_index(factory := default_factory(*gallery.vectors.shape), gallery.vectors)
        facts: dict[str, Any] = {"factory": factory}
        if factory != "Flat":
            with working(f"Tuning the {self.name}' shortlist"):
                (kind, sample), depth = self._queries(), shortlist_length(self.model)
                tuning = tune(index, gallery.vectors, sample, depth, target)
            facts |= asdict(tuning) | {"depth": depth, "queries": kind}
            if tuning.recall < target:
                log.warning(
                    "The %s' shortlist reaches a recall of %.3f, short of %g.", self.name, tuning.recall, target
                )
        write_index(index, folder / SHORTLIST)
        for file in folder.iterdir():
            flush_to_disk(file)
        return facts

    @torch.no_grad()
    def _queries(self) -> tuple[str, np.ndarray]:
        """What kind of queries this side will get, and a sample of them, [queries, width]."""
        name = "captions" if self.name == "images" else "images"
        other, random = self.changes[name], np.random.default_rng(0)
        kept = np.setdiff1d(other.side.live_rows, other.deleted)
        rows = max(kept, other.added_rows, key=len)
        if len(rows):
            sample = random.choice(rows, min(len(rows), _TUNING_QUERIES), replace=False)
            is_kept = rows is kept or other.added is None
            return name, other.side.vectors(sample) if is_kept else other.added.vectors[sample].astype(np.float32)  # type: ignore[union-attr]
        texts = TextInputs(self.model, stock_sentences(_TUNING_QUERIES))
        parts = (texts.encode(texts.read(rows)) for rows in np.split(np.arange(_TUNING_QUERIES), 10))
        return "stock sentences", torch.cat([self.model.for_search(part).vectors for part in parts]).numpy()


def _segments_to_keep(sizes: Sequence[int], deleted: Sequence[int], added: int) -> int:
    """How many of the oldest segments stay as they are. The others are merged with the `added` rows.

    >>> [_segments_to_keep([100, 3], deleted, added) for deleted, added in (([0, 0], 0), ([0, 0], 1), ([30, 0], 0))]
    [2, 1, 0]
    """
    live = [size - gone for size, gone in zip(sizes, deleted, strict=True)]
    kept = next((place for place, size in enumerate(sizes) if deleted[place] > _MOST_DELETED * size), len(sizes))
    while kept and live[kept - 1] <= _GROWTH * (sum(live[kept:]) + added):
        kept -= 1
    return kept
