"""Which files in a folder are photos."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tern.errors import TernError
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


@dataclass(frozen=True)
class Walk:
    """What a folder holds. Paths are relative to it, and sorted."""

    stamps: dict[str, str]  # by photo: text that changes when its file does
    others: dict[str, list[str]]  # what was `passed_over`
    unreachable: dict[str, str]  # why a subfolder, link or file could not be listed or followed


def is_photo_name(value: object) -> bool:
    """Whether this is a name, path or URL with a photo's suffix."""
    return isinstance(value, str) and bool(_PHOTO_NAME.search(value))


def without_photo_suffix(name: str) -> str:
    return _PHOTO_NAME.sub("", name)


def is_visible(name: str) -> bool:
    """False for hidden files, and for the bins, snapshots and thumbnails of desktops and file servers."""
    return not _SYSTEM_NAME.fullmatch(name)


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"


def walk_photos(folder: Path) -> Walk:
    """A folder's photos, which may be none. Raises TernError only if the folder itself cannot be listed."""
    stamps, others, unreachable = dict[str, str](), list[str](), dict[str, str]()
    suffixes = tuple(PHOTO_SUFFIXES)  # the quick test, since an update with no change is little but this loop
    for file, entry in _walk(folder, None, unreachable):
        try:
            status = entry.stat()
            if stat.S_ISREG(status.st_mode) and (file.lower().endswith(suffixes) or _is_photo(folder, file)):
                stamps[file] = stamp_of(status)
                continue
            if stat.S_ISREG(status.st_mode) and _suffix(file) not in _COMPANIONS:
                os.close(os.open(entry.path, os.O_RDONLY))  # it may be a photo that we cannot look into
            if _suffix(file) in PHOTO_SUFFIXES:
                unreachable[file] = "Not a regular file"
            else:
                others.append(file)
        except FileNotFoundError:
            if entry.is_symlink():  # or else it was deleted just now
                unreachable[file] = "The link's target is missing"
        except OSError as error:
            unreachable[file] = error.strerror or str(error)
    if "" in unreachable:
        raise TernError(f"Cannot list the photos in {folder}: {unreachable['']}.")
    stamps = {file: stamps[file] for file in sorted(stamps)}
    return Walk(stamps, passed_over(others, ()), dict(sorted(unreachable.items())))


def visible_files(folder: Path, depth: int | None = None) -> list[str]:
    """The sorted relative paths of the files up to `depth` folders down."""
    return sorted(file for file, _ in _walk(folder, depth, {}))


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


def _walk(folder: Path, depth: int | None, unlisted: dict[str, str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each visible file with its relative path. Links are followed, each folder once.

    `unlisted` gets the folders that could not be listed, with the reason.
    """
    waiting = [("", os.fspath(folder), os.path.realpath(folder))]
    entered = {waiting[0][2]}
    while waiting:
        above, path, real = waiting.pop()
        folders = []
        try:
            with os.scandir(path) as entries:
                for entry in entries:
                    if _SYSTEM_NAME.fullmatch(entry.name):
                        continue
                    try:
                        is_folder = entry.is_dir()
                    except OSError:  # a link that cannot be followed, which the file's reader will report
                        is_folder = False
                    if is_folder:
                        folders.append(entry)
                    else:
                        yield above + entry.name, entry
        except OSError as error:
            unlisted[above.removesuffix("/")] = error.strerror or str(error)
        below = []
        # A folder comes before a link to it. Windows' junctions do not show as links.
        for entry in sorted(folders, key=lambda own: (own.is_symlink(), own.name)) if above.count("/") != depth else ():
            is_link = entry.is_symlink() or os.name == "nt"
            target = os.path.realpath(entry.path) if is_link else os.path.join(real, entry.name)  # noqa: PTH118
            if target not in entered:
                entered.add(target)
                below.append((f"{above}{entry.name}/", entry.path, target))
        waiting += reversed(below)


def _is_photo(folder: Path, file: str) -> bool:
    if (suffix := _suffix(file)) in PHOTO_SUFFIXES:
        return True
    return suffix not in _COMPANIONS and format_of(folder / file) not in (None, "TIFF" if suffix in _RAW else None)


def _suffix(file: str) -> str:
    """As pathlib's, which would take longer than the file's `stat`."""
    dot = file.rfind(".")
    return file[dot:].lower() if file.rfind("/") + 1 < dot < len(file) - 1 else ""
