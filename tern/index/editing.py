"""`Index.add` and `Index.delete`: add, replace and delete photos by id, atomically."""

import io
import os
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tern.errors import TernError, abridge
from tern.index.changes import Change, apply_changes, next_photo_folder, sweep, temporary_edit_folder
from tern.index.conditions import FieldCondition
from tern.index.fields import checked_fields
from tern.index.items import Entries, Item
from tern.index.manifest import Manifest
from tern.index.postings import IMAGE_OF_CAPTION
from tern.index.segment_files import SegmentWriter, open_draft
from tern.index.snapshot import IndexSnapshot, NotIndexed
from tern.index.version_1.migration import migrate
from tern.io.files import flush_to_disk, sole_writer
from tern.io.photos import format_of, open_photo
from tern.rerank.extraction import RerankerExtraction
from tern.runtime.progress import progress
from tern.runtime.tf32 import without_tf32

_LOCK_TIMEOUT_SECONDS = 60
_MAX_ID_CHARACTERS = 1000


def add_photos(
    snapshot: IndexSnapshot,
    photos: Sequence[Any],
    ids: Sequence[str] | None,
    fields: Sequence[Mapping[str, Any]] | None,
) -> list[str]:
    """Returns the ids. A photo that replaces another has only the fields given here, and no captions."""
    photos = _checked_list("photos", photos)
    fields = [{} for _ in photos] if fields is None else _checked_list("fields", fields)
    with _locked(snapshot) as snapshot, temporary_edit_folder(snapshot.folder) as folder:
        files = [_file_to_record(photo, snapshot.photo_folder) for photo in photos]
        if ids is None:
            ids = [file or uuid.uuid4().hex for file in files]
        ids = _checked_ids(ids)
        if not len(photos) == len(ids) == len(fields):
            raise TernError(f"There are {len(photos)} photos, {len(ids)} ids and {len(fields)} dicts of fields.")
        kinds = dict(snapshot.manifest.fields)
        items = [
            Item(image_id, file, fields=checked_fields(given, kinds), is_added=True)
            for image_id, file, given in zip(ids, files, fields, strict=True)
        ]
        _encode_into(folder / "images", snapshot, photos, items)

        images, captions = _deletions(snapshot, snapshot.images.segments.find(ids))
        images.added = open_draft(folder / "images", snapshot.model.scorer.uses_tokens)
        manifest = replace(_without_source_digest(snapshot.manifest), fields=kinds, has_added=True)
        apply_changes(snapshot.folder, manifest, images, captions, snapshot.model)
    return ids


def delete_images(snapshot: IndexSnapshot, ids: Sequence[str]) -> None:
    """Delete these images together with their captions."""
    ids = _checked_ids(ids)
    with _locked(snapshot) as snapshot:
        rows = snapshot.images.segments.find(ids)
        absent = [repr(image_id) for image_id in ids if image_id not in rows]
        if absent:
            raise NotIndexed(f"There is no image {abridge(absent)} in the index. Nothing was deleted.")
        images, captions = _deletions(snapshot, rows)
        apply_changes(snapshot.folder, _without_source_digest(snapshot.manifest), images, captions, snapshot.model)


@contextmanager
def _locked(snapshot: IndexSnapshot) -> Iterator[IndexSnapshot]:
    """Hold the write lock, and yield an up-to-date snapshot of the index."""
    with sole_writer(snapshot.folder, _LOCK_TIMEOUT_SECONDS):
        snapshot = snapshot.refreshed()
        sweep(snapshot.folder)
        migrate(snapshot.folder, snapshot.manifest, snapshot.model)
        try:
            yield snapshot.refreshed()
        except BaseException:
            sweep(snapshot.folder)
            raise


@torch.no_grad()
@without_tf32()
def _encode_into(folder: Path, snapshot: IndexSnapshot, photos: Sequence[Any], items: Sequence[Item]) -> None:
    """Write the rows of a new segment. A photo that has no file is copied into the index."""
    model = snapshot.model
    copies = next_photo_folder(snapshot.folder, snapshot.manifest)
    extraction = RerankerExtraction.matching(snapshot.manifest.reranker_origins, model.device)
    feed = model.photo_feed(None, snapshot.manifest.precision, extraction.backbones)
    with ExitStack() as stack, progress("Encoding photos", len(photos)) as advance:
        writer = SegmentWriter(folder, stack)
        batches = stack.enter_context(closing(feed.batches(range(len(photos)), photos.__getitem__)))
        for batch in batches:
            if batch.failures:
                position, error = next(iter(batch.failures.items()))
                raise TernError(f"Nothing was added, because of {items[position].id!r}: {error}")
            batch_items = []
            for position in batch.keys:
                item = items[position]
                if item.file is None:
                    copy = _write_copy(photos[position], copies / str(position))
                    item = item._replace(file=copy.relative_to(snapshot.folder).as_posix(), is_copied=True)
                batch_items.append(item)
            reranker_data = extraction.extract(batch.photos)
            writer.add(Entries(batch_items, model.for_search(model.encode_photos(batch.photos)), reranker_data))
            advance(len(batch))
        writer.commit()


def _deletions(snapshot: IndexSnapshot, row_of_id: dict[str, int]) -> tuple[Change, Change]:
    """The changes that delete these images, and their captions."""
    captions = snapshot.captions.segments
    caption_rows = []
    if row_of_id:
        of_these_images = FieldCondition(IMAGE_OF_CAPTION, "text", "=", tuple(row_of_id))
        caption_rows = captions.rows_meeting([of_these_images]).tolist()
    return Change(snapshot.images.segments, list(row_of_id.values())), Change(captions, caption_rows)


def _without_source_digest(manifest: Manifest) -> Manifest:
    """After an edit the index no longer matches its source, so the next update must compare them item by item."""
    if manifest.source is None:
        return manifest
    return replace(manifest, source=replace(manifest.source, digest=None))


def _checked_list(name: str, given: Any) -> list[Any]:
    if not isinstance(given, Sequence) or isinstance(given, str | bytes | bytearray) or not given:
        raise TernError(f"Give the {name} as a list of one or more; got {given!r:.80}.")
    return list(given)


def _checked_ids(given: Sequence[str]) -> list[str]:
    ids = _checked_list("ids", given)
    for image_id in ids:
        if not isinstance(image_id, str) or not 0 < len(image_id) <= _MAX_ID_CHARACTERS:
            raise TernError(f"An id is a text of 1 to {_MAX_ID_CHARACTERS:,} characters; got {image_id!r:.80}.")
    for image_id, count in Counter(ids).items():
        if count > 1:
            raise TernError(f"The id {image_id!r} is given twice.")
    return ids


def _file_to_record(photo: Any, photo_folder: Path | None) -> str | None:
    """None if `photo` is not a path. A path inside the photo folder is made relative, so that the folder can move."""
    if not isinstance(photo, str | os.PathLike):
        return None
    path = Path(photo).parent.resolve() / Path(photo).name
    if photo_folder and path.is_relative_to(photo_folder):
        path = path.relative_to(photo_folder)
    return path.as_posix()


def _write_copy(photo: Any, file: Path) -> Path:
    """Save bytes as they are, and pixels as PNG. Returns `file` with the suffix of its format."""
    if not isinstance(photo, bytes | bytearray | memoryview):
        buffer = io.BytesIO()
        open_photo(photo).save(buffer, "PNG")
        photo = buffer.getvalue()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(photo)
    flush_to_disk(file)
    suffix = str(format_of(file)).lower().replace("mpo", "jpeg")  # MPO is a camera's JPEG with further pictures
    return file.rename(file.with_suffix(f".{suffix}"))
