"""Which files in a folder are photos."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from tern.errors import TernError, abridge
from tern.io.photos import PHOTO_SUFFIXES, format_of

_PHOTO_NAME = re.compile(rf"({'|'.join(map(re.escape, sorted(PHOTO_SUFFIXES)))})(\?\S*)?\s*$", re.IGNORECASE)
_SYSTEM_NAME = re.compile(
    r"\..*|__MACOSX|Thumbs\.db|desktop\.ini|\$?RECYCLE(\.BIN|R|D)|System Volume Information|lost\+found|"
    r"Network Trash Folder|Temporary Items|[#@~_](recycle|snapshots?)|@(eaDir|sharebin|__thumb|Recently-Snapshot|"
    r"Transcode|tmp|SynoResource|GMT-.*)|.*\.lrdata",
    re.IGNORECASE,
)
_COMPANIONS = {".txt", ".caption", ".tags", ".json", ".jsonl", ".csv", ".tsv", ".md", ".xmp", ".aae", ".npy", ".npz"}
# A camera's raw file passes for a TIFF, of which Pillow would read a small preview.
_RAW = {".dng", ".cr2", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".pef", ".srw", ".3fr", ".erf", ".iiq", ".dcr", ".kdc"}


def is_photo_name(value: object) -> bool:
    """Whether this is a name, path or URL with a photo's suffix."""
    return isinstance(value, str) and bool(_PHOTO_NAME.search(value))


def without_photo_suffix(name: str) -> str:
    return _PHOTO_NAME.sub("", name)


def is_visible(name: str) -> bool:
    """False for hidden files, and for the bins, snapshots and thumbnails of desktops and file servers."""
    return not _SYSTEM_NAME.fullmatch(name)


def visible_files(folder: Path, depth: int | None = None) -> list[str]:
    """The sorted relative paths of the files up to `depth` folders down. Links are followed, each folder once."""
    files, entered = list[str](), {folder.resolve()}
    for parent, folders, names in os.walk(folder, followlinks=True):
        above = Path(parent).relative_to(folder).parts
        # A folder comes before a link to it.
        visible = sorted(filter(is_visible, folders), key=lambda name: (Path(parent, name).is_symlink(), name))
        folders.clear()
        for name in visible if len(above) != depth else ():
            if (real := Path(parent, name).resolve()) not in entered:
                entered.add(real)
                folders.append(name)
        files += ("/".join((*above, name)) for name in filter(is_visible, names))
    return sorted(files)


def find_photos(folder: Path, files: Iterable[str] | None = None) -> list[str]:
    """The photos among `files`, by default all of the folder's. One with another suffix is known by its content."""
    return [file for file in (visible_files(folder) if files is None else files) if _is_photo(folder, file)]


def passed_over(files: Iterable[str], photos: Iterable[str]) -> dict[str, list[str]]:
    """The files that are neither photos nor the text that goes with them, by suffix."""
    others = defaultdict(list)
    for file in sorted({*files} - {*photos}):
        if (suffix := _suffix(file)) not in _COMPANIONS:
            others[f"{suffix or 'suffixless'} files, which are in no format that tern reads"].append(file)
    return others


def require_photos(folder: Path) -> tuple[list[str], dict[str, list[str]]]:
    """The folder's photos, of which there must be one, and what was `passed_over`."""
    files = visible_files(folder)
    if not (photos := find_photos(folder, files)):
        found = f", only {abridge(files)}" if files else ""
        raise TernError(f"{folder} holds no photos ({', '.join(sorted(PHOTO_SUFFIXES))}){found}.")
    return photos, passed_over(files, photos)


def _is_photo(folder: Path, file: str) -> bool:
    if (suffix := _suffix(file)) in PHOTO_SUFFIXES:
        return True
    return suffix not in _COMPANIONS and format_of(folder / file) not in (None, "TIFF" if suffix in _RAW else None)


def _suffix(file: str) -> str:
    return PurePosixPath(file).suffix.lower()
