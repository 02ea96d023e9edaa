"""`Index.add`, `Index.update` and `Index.delete`: change an index by id, atomically."""

import os
import uuid
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tern.errors import TernError, abridge
from tern.index.absent_edits import read_absent_edits, with_absent_edits
from tern.index.added_photos import encode_added, write_copy
from tern.index.changes import Change, apply_changes, next_photo_folder, sweep, temporary_edit_folder
from tern.index.conditions import FieldCondition
from tern.index.fields import checked_fields
from tern.index.format import WRITE_PATIENCE_SECONDS
from tern.index.items import Entries, Item
from tern.index.kinds import chosen_value_kinds
from tern.index.manifest import Manifest
from tern.index.overrides import FieldChanges, with_changed_fields
from tern.index.postings import IMAGE_OF_CAPTION
from tern.index.segment_files import SegmentFiles, SegmentWriter, open_draft
from tern.index.segments import SegmentList
from tern.index.snapshot import IndexSnapshot
from tern.index.snapshot_base import NotIndexed
from tern.index.version_1.migration import migrate
from tern.io.files import sole_writer

_MAX_ID_CHARACTERS = 1000


def edit_images(
    snapshot: IndexSnapshot,
    photos: Sequence[Any],
    ids: Sequence[str] | None,
    fields: Sequence[Mapping[str, Any]] | None,
    patience_seconds: float = WRITE_PATIENCE_SECONDS,
) -> list[str]:
    """Add photos and update fields, in one change. Returns the ids.

    A photo that replaces another has only the fields given here, and no captions. Where the photo is None, the image
    with that id keeps all but the given fields, and a value of None removes its field.
    """
    photos = _checked_list("photos", photos)
    fields = [{} for _ in photos] if fields is None else _checked_list("fields", fields)
    with _locked(snapshot, patience_seconds) as snapshot, temporary_edit_folder(snapshot.folder) as folder:
        files = [_file_to_record(photo, snapshot.photo_folder) for photo in photos]
        ids = _stored_ids(snapshot, [file or uuid.uuid4().hex for file in files] if ids is None else ids)
        if not len(photos) == len(ids) == len(fields):
            raise TernError(f"There are {len(photos)} photos, {len(ids)} ids and {len(fields)} dicts of fields.")
        chosen = snapshot.manifest.chosen_kinds  # which outlast a field's last value
        kinds = chosen_value_kinds(chosen, list(chosen)) | snapshot.manifest.fields
        new_items = []
        changes: dict[str, FieldChanges] = {}
        for image_id, photo, file, given in zip(ids, photos, files, fields, strict=True):
            try:
                values = checked_fields(given, kinds)
                if photo is None:
                    _check_spelling(given, snapshot.manifest.fields)
            except TernError as error:
                raise TernError(f"Nothing was changed, because of {image_id!r}. {error}") from None
            if photo is None:
                changes[image_id] = {name: values.get(name) for name in given}
            else:
                new_items.append(Item(image_id, file, fields=values, is_added=True))
        row_of_id = snapshot.images.segments.find(ids)
        _check_indexed(changes, row_of_id, "Nothing was changed.")

        images, captions = _deletions(snapshot, row_of_id)
        updated_rows = [row_of_id[image_id] for image_id in changes]
        with closing(_encoded(snapshot, new_items, [photo for photo in photos if photo is not None])) as new_rows:
            image_rows = chain(_with_changes(images.current, updated_rows, changes), new_rows)
            images.added = _write_rows(folder / "images", image_rows, snapshot)
        caption_rows = _caption_rows(snapshot, changes)
        captions.added = _write_rows(
            folder / "captions", _with_changes(captions.current, caption_rows, changes), snapshot
        )

        manifest = _edited(snapshot.manifest)
        manifest = replace(
            manifest,
            fields=kinds,
            has_added=manifest.has_added or bool(new_items),
            has_overrides=manifest.has_overrides or bool(changes),
        )
        apply_changes(snapshot.folder, manifest, images, captions, snapshot.model)
    return ids


def update_fields(
    snapshot: IndexSnapshot, ids: Sequence[str], fields: Mapping[str, Any] | Sequence[Mapping[str, Any]]
) -> None:
    """`fields` is one dict for all the ids, or has one for each."""
    ids = _checked_ids(ids)
    fields = [fields] * len(ids) if isinstance(fields, Mapping) else _checked_list("fields", fields)
    if len(fields) != len(ids):
        raise TernError(f"There are {len(ids)} ids and {len(fields)} dicts of fields.")
    edit_images(snapshot, [None] * len(ids), ids, fields)


def delete_images(
    snapshot: IndexSnapshot, ids: Sequence[str], patience_seconds: float = WRITE_PATIENCE_SECONDS
) -> None:
    """Delete these images together with their captions. No update from the source brings them back."""
    with _locked(snapshot, patience_seconds) as snapshot:
        ids = _stored_ids(snapshot, ids)
        row_of_id = snapshot.images.segments.find(ids)
        _check_indexed(ids, row_of_id, "Nothing was deleted.")
        absent = read_absent_edits(snapshot.folder, snapshot.manifest)
        absent = replace(absent, deleted=absent.deleted.union(ids))
        manifest = with_absent_edits(snapshot.folder, _edited(snapshot.manifest), absent)
        images, captions = _deletions(snapshot, row_of_id)
        apply_changes(snapshot.folder, manifest, images, captions, snapshot.model)


@contextmanager
def _locked(snapshot: IndexSnapshot, patience_seconds: float) -> Iterator[IndexSnapshot]:
    """Hold the write lock, and yield an up-to-date snapshot of the index."""
    with sole_writer(snapshot.folder, patience_seconds, creates=False):
        snapshot = snapshot.refreshed()
        sweep(snapshot.folder)
        migrate(snapshot.folder, snapshot.manifest, snapshot.model)
        try:
            yield snapshot.refreshed()
        except BaseException:
            sweep(snapshot.folder)
            raise


def _encoded(snapshot: IndexSnapshot, items: Sequence[Item], photos: Sequence[Any]) -> Generator[Entries, None, None]:
    """The rows of new photos. One that has no file is copied into the index, once it is known to be readable."""
    if not items:
        return
    manifest = snapshot.manifest
    copies = next_photo_folder(snapshot.folder, manifest)
    position = 0
    for entries in encode_added(items, photos, snapshot.model, manifest.usual_precision, manifest.reranker_origins):
        batch_items = []
        for item in entries.items:
            if item.file is None:
                copy = write_copy(photos[position], copies / str(position))
                item = item._replace(file=copy.relative_to(snapshot.folder).as_posix(), is_copied=True)
            batch_items.append(item)
            position += 1
        yield replace(entries, items=batch_items)


def _with_changes(gallery: SegmentList, rows: list[int], changes: Mapping[str, FieldChanges]) -> Iterator[Entries]:
    """These images or captions as they are stored, but for the changes to the images' fields."""
    for entries in gallery.batches(np.array(rows, int)):
        items = []
        for item in entries.items:
            changed = changes[item.image or item.id]
            item = item._replace(fields=with_changed_fields(item.fields, changed))
            is_image_of_source = item.image is None and not item.is_added
            if is_image_of_source and changed:
                item = item._replace(overridden=sorted({*item.overridden, *changed}))
            items.append(item)
        yield replace(entries, items=items)


def _write_rows(folder: Path, batches: Iterable[Entries], snapshot: IndexSnapshot) -> SegmentFiles | None:
    """None if there are no rows."""
    with ExitStack() as stack:
        writer = SegmentWriter(folder, stack)
        for entries in batches:
            writer.add(entries)
        writer.commit()
    return open_draft(folder, snapshot.model.scorer.uses_tokens)


def _deletions(snapshot: IndexSnapshot, row_of_id: dict[str, int]) -> tuple[Change, Change]:
    """The changes that delete these images, and their captions."""
    images = Change(snapshot.images.segments, list(row_of_id.values()))
    return images, Change(snapshot.captions.segments, _caption_rows(snapshot, row_of_id))


def _caption_rows(snapshot: IndexSnapshot, image_ids: Collection[str]) -> list[int]:
    if not image_ids:
        return []
    of_these_images = FieldCondition(IMAGE_OF_CAPTION, "text", "=", tuple(image_ids))
    return snapshot.captions.segments.rows_meeting([of_these_images]).tolist()


def _edited(manifest: Manifest) -> Manifest:
    """After an edit the index no longer matches its source, so the next update must compare them item by item."""
    if manifest.source is None:
        return manifest
    return replace(manifest, source=replace(manifest.source, digest=None))


def _check_indexed(ids: Iterable[str], row_of_id: Mapping[str, int], outcome: str) -> None:
    absent = [repr(image_id) for image_id in ids if image_id not in row_of_id]
    if absent:
        raise NotIndexed(f"There is no image {abridge(absent)} in the index. {outcome}")


def _check_spelling(names: Iterable[str], known: Collection[str]) -> None:
    """An update of `Price` would leave `price` as it is, and make a second field beside it."""
    for name in names:
        alike = [other for other in known if other.casefold() == name.casefold()]
        if alike and name not in alike:
            raise TernError(f"The index spells the field {name!r} as {alike[0]!r}.")


def _checked_list(name: str, given: Any) -> list[Any]:
    if not isinstance(given, Sequence) or isinstance(given, str | bytes | bytearray) or not given:
        raise TernError(f"Give the {name} as a list of one or more; got {given!r:.80}.")
    return list(given)


def _stored_ids(snapshot: IndexSnapshot, given: Sequence[str]) -> list[str]:
    """The ids as the index spells them. They are checked again, since two spellings may turn out to be one id."""
    return _checked_ids(snapshot.images.stored_ids(_checked_ids(given)))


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
