"""`tern index INDEX --out NEW`: a copy of an index as it was at one moment, while writers go on changing it."""

import json
import logging
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np

from tern.errors import TernError
from tern.index.changes import sweep
from tern.index.format import (
    GALLERIES,
    INDEX,
    MANIFEST_FILE,
    MODEL_FOLDER,
    PHOTOS_FOLDER,
    WRITE_PATIENCE_SECONDS,
    segment_folder,
)
from tern.index.manifest import (
    Manifest,
    RecordedPath,
    SegmentRecord,
    has_whole_model,
    has_whole_segments,
    read_manifest,
    write_spare_manifest,
)
from tern.index.segment_files import SegmentFiles
from tern.io.files import locate_path, record_path, sole_writer
from tern.runtime.batching import batches_of
from tern.runtime.progress import working

log = logging.getLogger(__name__)

T = TypeVar("T")

_ATTEMPTS_WITHOUT_LOCK = 5
_ROWS_PER_READ = 4096


def copy_index(index: Path, out: Path) -> Manifest:
    """Nothing is encoded, and no model is loaded. The copy has the original's format version."""
    with INDEX.replacing(out) as draft, working("Copying the index"):
        check_is_new(out)
        at_one_moment(index, _IndexCopy(index, draft).catch_up)
        _move_recorded_paths(index, draft)
        write_spare_manifest(draft)
    return read_manifest(out)


def check_is_new(out: Path) -> None:
    if INDEX.holds(out):
        raise TernError(f"{out} is an index already, which may hold what no other does. Choose a new `out`.")


def at_one_moment(index: Path, read: Callable[[], T]) -> T:
    """Call `read` until no writer has removed a file that it needs. Only as a last resort are writers kept waiting.

    An index's files never change, so those that one manifest names belong together, whenever they are read.
    """
    for _ in range(_ATTEMPTS_WITHOUT_LOCK):
        before = read_manifest(index)
        if before.generation is None:
            raise TernError(f"{index} is not finished. Run the `tern index` that began it again; it continues.")
        try:
            return read()
        except (OSError, TernError):
            if read_manifest(index).state == before.state:
                raise
    with sole_writer(index, WRITE_PATIENCE_SECONDS):
        return read()


def copy_photo(index: Path, manifest: Manifest, file: str, target: Path) -> None:
    """Copy one of the photos that `index` itself holds, as `manifest` saw it."""
    if (index / file).resolve().parent.parent != index.resolve() / PHOTOS_FOLDER:
        raise TernError(f"The index {index} is damaged: it names {file!r} as one of its photos.")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        shutil.copyfile(index / file, target)
    except FileNotFoundError:
        if read_manifest(index).state != manifest.state:
            raise
        log.warning("%s is missing.", index / file)


def remove_other_photos(index: Path, in_use: Iterable[str]) -> None:
    for photo in set(index.glob(f"{PHOTOS_FOLDER}/*/*")) - {index / file for file in in_use}:
        photo.unlink()


def moved_path(recorded: RecordedPath | None, index: Path, out: Path) -> RecordedPath | None:
    """A path in the manifest of `index`, for that of `out`."""
    return record_path(locate_path(recorded, index), out)


class _IndexCopy:
    """Remembers what it has copied, so that a further attempt takes only as long as the latest changes."""

    def __init__(self, index: Path, draft: Path) -> None:
        self._index = index
        self._draft = draft
        # For each copied segment, by its gallery and id: the photo of each row that has one in the index.
        self._photos_by_segment: dict[tuple[str, str], dict[int, str]] = {}

    def catch_up(self) -> None:
        """Copy the manifest, and then all that it names, starting with what the next change would remove."""
        self._copy(Path(MANIFEST_FILE))
        manifest = read_manifest(self._draft)
        sweep(self._draft)
        if manifest.absent_edits:
            self._copy(Path(manifest.absent_edits))
        segments = [(name, segment) for name in GALLERIES for segment in manifest.galleries[name].segments]
        for gallery, segment in segments:
            if segment.deleted:
                self._copy(segment_folder(Path(), gallery, segment.generation) / segment.deleted)
        for gallery, segment in sorted(segments, key=lambda pair: pair[1].rows):
            if (gallery, segment.id) not in self._photos_by_segment:
                self._copy_segment(gallery, segment, manifest)

        photos = self._live_photos(manifest)
        for file in photos:
            if not (self._draft / file).exists():
                copy_photo(self._index, manifest, file, self._draft / file)
        remove_other_photos(self._draft, photos)
        if not has_whole_model(self._draft, manifest):
            self._copy_folder(Path(MODEL_FOLDER))
        has_all_segments = all(has_whole_segments(self._draft, manifest, gallery) for gallery in GALLERIES)
        if not (has_all_segments and has_whole_model(self._draft, manifest)):
            self._photos_by_segment.clear()
            raise TernError(f"The index {self._index} is damaged (a file is cut short or gone), so it is not copied.")

    def _copy_segment(self, gallery: str, segment: SegmentRecord, manifest: Manifest) -> None:
        folder = segment_folder(Path(), gallery, segment.generation)
        self._copy_folder(folder)
        photos: dict[int, str] = {}
        with INDEX.opening(self._index):
            files = SegmentFiles(self._draft / folder, has_tokens=False)
            if gallery == "images" and manifest.has_added:
                for rows in batches_of(np.arange(len(files)), _ROWS_PER_READ):
                    items = zip(rows.tolist(), files.items(rows), strict=True)
                    photos |= {row: str(item.file) for row, item in items if item.is_copied}
        self._photos_by_segment[gallery, segment.id] = photos

    def _live_photos(self, manifest: Manifest) -> list[str]:
        photos = []
        for segment in manifest.images.segments:
            folder = segment_folder(self._draft, "images", segment.generation)
            deleted = set(np.load(folder / segment.deleted).tolist()) if segment.deleted else set()
            photo_of_row = self._photos_by_segment["images", segment.id]
            photos += [file for row, file in photo_of_row.items() if row not in deleted]
        return photos

    def _copy_folder(self, folder: Path) -> None:
        """Without lists of deleted rows, of which the manifest names one."""
        for file in (self._index / folder).rglob("[!.]*"):
            if file.is_file() and not file.name.startswith("deleted-"):
                self._copy(file.relative_to(self._index))

    def _copy(self, file: Path) -> None:
        target = self._draft / file
        if not target.resolve().is_relative_to(self._draft):  # the manifest is untrusted input
            raise TernError(f"The index {self._index} is damaged: it names {file} as one of its files.")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self._index / file, target)


def _move_recorded_paths(index: Path, draft: Path) -> None:
    """This edits the JSON itself, since `write_manifest` would call an older index one of the present version."""
    file = draft / MANIFEST_FILE
    stored = json.loads(file.read_bytes())
    source = stored.get("source") or {}
    for record, key in ((stored, "photo_folder"), (source, "path"), (source, "images")):
        if key in record:
            record[key] = moved_path(record[key], index, draft)
    file.write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")
