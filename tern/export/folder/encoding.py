"""One rank's work: it takes parts of the plan one after another, encodes their photos and captions, and writes them."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import torch

from tern.backbones.feed import PhotoBatch, count_workers
from tern.data.digests import photo_sha256
from tern.errors import TernError
from tern.export.folder.blocks import MISSING, NO_ACCESS, file_stamp
from tern.export.folder.draft import PartWriter
from tern.export.folder.plan import Part, Plan
from tern.export.folder.tasks import Task, fields_of, tasks_of
from tern.index.items import SHA256_DIGITS, Entries, Item
from tern.io.photo_workers import DecoderCrashed
from tern.models.dual_encoder import DualEncoder
from tern.runtime.batching import batches_of
from tern.runtime.distributed import world_size
from tern.runtime.work_queue import shared_work

_CAPTIONS_AT_ONCE = 256


def encode_parts(plan: Plan, model: DualEncoder, out: Path) -> None:
    """Call it on every rank. It returns once all parts are in the draft of `out`."""
    remaining = sum(part.size for part in plan.to_encode)
    encoder = _PartEncoder(plan, model)
    total = plan.listing.size
    with (
        shared_work(plan.to_encode, "Encoding photos", total, total - remaining) as (parts, advance),
        closing(encoder.load(parts, count_workers(remaining // world_size()))) as batches,
    ):
        # One stream of photos runs through all of a rank's parts, so the next is decoded while this one is written.
        for batch in batches:
            part = next(iter(batch.keys or batch.failures)).part
            with ExitStack() as stack:
                writer = PartWriter(out, plan.record, stack)
                left = part.size
                while True:
                    encoder.encode(batch, writer)
                    advance(len(batch))
                    left -= len(batch)
                    if not left:
                        break
                    batch = next(batches)
                encoder.flush_captions(writer)
                writer.commit(part.key, part.vectors_key, part.span)


class _PartEncoder:
    def __init__(self, plan: Plan, model: DualEncoder) -> None:
        self._plan = plan
        self._listing = plan.listing
        self._model = model
        self._feed = model.photo_feed(plan.record.precision)
        self._captions: list[Item] = []  # of the photos so far, waiting for a whole batch

    def load(self, parts: Iterator[Part], workers: int) -> Generator[PhotoBatch[Task], None, None]:
        """The parts' photos. No batch has photos of two parts."""
        size = self._feed.batch_size
        batches = (batch for part in parts for batch in batches_of(tasks_of(self._plan, part), size))
        return self._feed.stream(batches, self._path, True, workers=workers, largest_batch=size)

    def encode(self, batch: PhotoBatch[Task], writer: PartWriter) -> None:
        self._encode_readable(batch, writer)
        for task, error in batch.failures.items():
            # A skipped photo is never tried again, so the fault must be its own, and not the disk's or a worker's.
            workers = 1 if isinstance(error, DecoderCrashed) else 0
            (again,) = self._feed.stream([[task]], self._path, True, workers=workers, largest_batch=1)
            self._encode_readable(again, writer)
            if again.failures:
                self._check_is_as_listed(task, error)
                if not task.is_copy:
                    writer.skip(task.image_id, str(error).rstrip("."))
        if len(self._captions) >= _CAPTIONS_AT_ONCE:
            self.flush_captions(writer)

    @torch.no_grad()
    def flush_captions(self, writer: PartWriter) -> None:
        model = self._model
        for items in batches_of(self._captions, _CAPTIONS_AT_ONCE):
            ids = model.text.backbone.tokenizer([str(item.text) for item in items]).to(model.device)
            writer.add("caption", Entries(items, model.for_search(model.encode_tokens(ids))))
        self._captions = []

    def _path(self, task: Task) -> Path:
        if task.photo.file is None:
            raise TernError(f"No photo of {task.photo.id} was found.")
        path = self._listing.photo_folder / task.photo.file
        if task.photo.stamp == MISSING:
            raise TernError(f"{path} is missing.")
        return path

    @torch.no_grad()
    def _encode_readable(self, batch: PhotoBatch[Task], writer: PartWriter) -> None:
        if not batch.keys:
            return
        encoding = self._model.encode_photos(batch.photos)  # a GPU works on this while the fields are read
        images = []
        for task, sha256 in zip(batch.keys, batch.digests, strict=True):
            digest = str(sha256)[:SHA256_DIGITS]
            if self._listing.is_packed and digest != task.photo.stamp:
                raise _changed(self._path(task))
            image = Item(task.image_id, task.photo.file, fields=fields_of(self._listing, task.photo), sha256=digest)
            if not task.is_copy:
                images.append(image)
            if self._plan.with_captions:
                self._captions += self._caption_items(task, image)
        encoding = self._model.for_search(encoding)
        if len(images) == len(batch.keys):
            writer.add("image", Entries(images, encoding))
        elif images:
            writer.add("image", Entries(images, encoding[np.flatnonzero([not task.is_copy for task in batch.keys])]))

    def _caption_items(self, task: Task, image: Item) -> list[Item]:
        photo = task.photo
        prefix = photo.file if task.is_copy else image.id  # a copy's captions must not get the ids of the original's
        ids: Sequence[str] = photo.caption_ids or [f"{prefix}#{number}" for number in range(len(photo.captions))]
        return [
            Item(caption_id, image.file, text=text, image=image.id, fields=image.fields)
            for caption_id, text in zip(ids, photo.captions, strict=True)
        ]

    def _check_is_as_listed(self, task: Task, error: TernError) -> None:
        """Stop at a photo that has been lost or changed since the listing, as when its disk is no longer mounted."""
        if task.photo.stamp in (MISSING, NO_ACCESS):
            return
        path = self._path(task)
        sha256 = photo_sha256(path)
        if sha256 is None:
            raise TernError(
                f"{error} It was there when the export began. Run this again once it is back: it continues."
            )
        stamp = sha256[:SHA256_DIGITS] if self._listing.is_packed else file_stamp(path)
        if stamp != task.photo.stamp:
            raise _changed(path)


def _changed(photo: Path) -> TernError:
    return TernError(f"{photo} has changed since the export began. Run this again once the source is at rest.")
