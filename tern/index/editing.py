"""Adds, replaces and deletes photos by id."""

import io
import os
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tern.errors import TernError, abridge
from tern.index.changes import Change, apply, next_photo_folder, sweep
from tern.index.fields import OWNER, checked_fields
from tern.index.filters import equal_to
from tern.index.gallery import Entries, GalleryWriter, Item, fresh_edit_folder, open_draft
from tern.index.search import NotIndexed, Searcher
from tern.index.version_1 import migrate
from tern.io.files import flush_to_disk, sole_writer
from tern.io.photos import format_of, open_photo
from tern.runtime.progress import progress

_PATIENCE_SECONDS = 60  # with another writer
_MOST_ID_CHARACTERS = 1000


@torch.no_grad()
def add(
    searcher: Searcher, photos: Sequence[Any], ids: Sequence[str] | None, fields: Sequence[Mapping[str, Any]] | None
) -> list[str]:
    """All are added, or none. A photo that replaces another has only the fields given here, and no captions."""
    photos, fields = _list("photos", photos), _list("fields", [{}] * len(photos) if fields is None else fields)
    with _editing(searcher) as searcher, fresh_edit_folder(searcher.folder) as folder:
        index, model, kinds = searcher.folder, searcher.model, dict(searcher.manifest["fields"])
        files = [_file_of(own, searcher.photo_folder) if isinstance(own, str | os.PathLike) else None for own in photos]
        ids = _ids([file or uuid.uuid4().hex for file in files] if ids is None else ids)
        if not len(photos) == len(ids) == len(fields):
            raise TernError(f"There are {len(photos)} photos, {len(ids)} ids and {len(fields)} dicts of fields.")
        each = zip(ids, files, fields, strict=True)
        items = [Item(own, file, fields=checked_fields(given, kinds), is_added=True) for own, file, given in each]
        copies = next_photo_folder(index, searcher.manifest)
        others = searcher.graph_builder.backbones() if searcher.has_graphs else []
        feed = model.photo_feed(None, searcher.manifest["precision"], others)
        with ExitStack() as stack, progress("Encoding photos", len(photos)) as advance:
            writer = GalleryWriter(folder / "images", stack)
            for batch in stack.enter_context(closing(feed.batches(range(len(photos)), photos.__getitem__))):
                for place, error in batch.failures.items():
                    raise TernError(f"Nothing was added, because of {ids[place]!r}: {error}")
                for place in batch.keys:
                    if files[place] is None:
                        file = _write_copy(photos[place], copies / str(place)).relative_to(index).as_posix()
                        items[place] = items[place]._replace(file=file, is_copied=True)
                graphs = searcher.graph_builder(batch.photos) if searcher.has_graphs else None
                encoding = model.for_search(model.encode_photos(batch.photos))
                writer.add(Entries([items[place] for place in batch.keys], encoding, graphs))
                advance(len(batch))
            writer.commit()
        changes = _deleting(searcher, searcher.sides["images"].find(ids))
        changes["images"].added = open_draft(folder / "images", model.scorer.uses_tokens)
        apply(index, _edited(searcher.manifest) | {"fields": kinds, "has_added": True}, changes, model)
    return ids


def delete(searcher: Searcher, ids: Sequence[str]) -> None:
    """With their captions. If any is not there, none is deleted."""
    ids = _ids(ids)
    with _editing(searcher) as searcher:
        rows = searcher.sides["images"].find(ids)
        if absent := [own for own in ids if own not in rows]:
            raise NotIndexed(f"There is no image {abridge([*map(repr, absent)])} in the index. Nothing was deleted.")
        apply(searcher.folder, _edited(searcher.manifest), _deleting(searcher, rows), searcher.model)


@contextmanager
def _editing(searcher: Searcher) -> Iterator[Searcher]:
    """Yields the index as it is now, which no one else can change meanwhile."""
    with sole_writer(searcher.folder, _PATIENCE_SECONDS):
        searcher = searcher.refreshed()
        sweep(searcher.folder)
        if searcher.manifest["version"] == 1:
            migrate(searcher.folder, searcher.manifest, searcher.model)
        try:
            yield searcher.refreshed()
        except BaseException:
            sweep(searcher.folder)
            raise


def _deleting(searcher: Searcher, rows: dict[str, int]) -> dict[str, Change]:
    images, captions = searcher.sides.values()
    theirs = captions.rows_of(captions.matching([equal_to(OWNER, list(rows))])).tolist() if rows else []
    return {"images": Change(images, list(rows.values())), "captions": Change(captions, theirs)}


def _edited(manifest: dict[str, Any]) -> dict[str, Any]:
    """The index no longer holds just what its source does."""
    return manifest | {"source": manifest["source"] and manifest["source"] | {"digest": None}}


def _list(name: str, given: Any) -> list[Any]:
    if not isinstance(given, Sequence) or isinstance(given, str | bytes | bytearray) or not given:
        raise TernError(f"Give the {name} as a list of one or more; got {given!r:.80}.")
    return list(given)


def _ids(given: Sequence[str]) -> list[str]:
    ids = _list("ids", given)
    if wrong := [own for own in ids if not (isinstance(own, str) and 0 < len(own) <= _MOST_ID_CHARACTERS)]:
        raise TernError(f"An id is a text of 1 to {_MOST_ID_CHARACTERS:,} characters; got {wrong[0]!r:.80}.")
    if twice := [own for own, count in Counter(ids).items() if count > 1]:
        raise TernError(f"The id {twice[0]!r} is given twice.")
    return ids


def _file_of(path: str | os.PathLike[str], photo_folder: Path | None) -> str:
    """Within the photo folder it is relative, and so moves along with that."""
    own = Path(path).parent.resolve() / Path(path).name
    return (own.relative_to(photo_folder) if photo_folder and own.is_relative_to(photo_folder) else own).as_posix()


def _write_copy(given: Any, file: Path) -> Path:
    """A photo without a file is kept in the index: bytes as they are, and pixels as PNG."""
    if isinstance(given, np.ndarray) or not isinstance(given, bytes | bytearray | memoryview):
        open_photo(given).save(buffer := io.BytesIO(), "PNG")
        given = buffer.getvalue()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(given)
    flush_to_disk(file)
    return file.rename(file.with_suffix("." + str(format_of(file)).lower().replace("mpo", "jpeg")))
