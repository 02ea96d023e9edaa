"""Lists the photos in a folder tree, leaving out hidden and system files, and notes the files that it cannot use."""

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
# Captions, metadata and features, which often lie beside photos.
_SIDECAR_SUFFIXES = {
    ".txt",
    ".caption",
    ".tags",
    ".json",
    ".jsonl",
    ".csv",
    ".tsv",
    ".md",
    ".xmp",
    ".aae",
    ".npy",
    ".npz",
}
# A camera's raw file passes for a TIFF, of which Pillow would read a small preview.
_RAW_SUFFIXES = {
    ".dng",
    ".cr2",
    ".nef",
    ".nrw",
    ".arw",
    ".sr2",
    ".srf",
    ".pef",
    ".srw",
    ".3fr",
    ".erf",
    ".iiq",
    ".dcr",
    ".kdc",
}


@dataclass(frozen=True)
class FolderContents:
    """What a folder holds. Paths are relative to it, and sorted."""

    stamps: dict[str, str]  # for each photo, its `strict_stamp_of`
    others: dict[str, list[str]]  # the files in unknown formats, as `passed_over` groups them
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
    """A file's size and time of modification, by which a later command sees that it has changed."""
    return f"{status.st_size} {status.st_mtime_ns}"


def strict_stamp_of(status: os.stat_result) -> str:
    """`stamp_of` with the time of the last change of status, which no program can set back.

    It also differs after two files of one size and time were swapped, but then too after a mere `chmod`.
    """
    return f"{stamp_of(status)}/{status.st_ctime_ns}"


def walk_photos(folder: Path) -> FolderContents:
    """A folder's photos, which may be none. Raises TernError only if the folder itself cannot be listed."""
    others: list[str] = []
    unreachable: dict[str, str] = {}
    stamps = {file: strict_stamp_of(status) for file, status in each_photo(folder, others, unreachable)}
    stamps = {file: stamps[file] for file in sorted(stamps)}
    return FolderContents(stamps, passed_over(others, ()), dict(sorted(unreachable.items())))


def each_photo(folder: Path, others: list[str], unreachable: dict[str, str]) -> Iterator[tuple[str, os.stat_result]]:
    """A folder's photos one by one, in no order. `others` and `unreachable` get the files that cannot be used."""
    suffixes = tuple(PHOTO_SUFFIXES)  # the quick test, since an update with no change is little but this loop
    for file, entry in _walk(folder, None, unreachable):
        try:
            status = entry.stat()
            if stat.S_ISREG(status.st_mode) and (file.lower().endswith(suffixes) or _is_photo(folder, file)):
                yield file, status
                continue
            if stat.S_ISREG(status.st_mode) and _suffix(file) not in _SIDECAR_SUFFIXES:
                os.close(os.open(entry.path, os.O_RDONLY))  # it may be a photo that we cannot look into
            if _suffix(file) in PHOTO_SUFFIXES:
                unreachable[file] = "Not a regular file"
            elif _suffix(file) not in _SIDECAR_SUFFIXES:
                others.append(file)
        except FileNotFoundError:
            if entry.is_symlink():  # or else it was deleted just now
                unreachable[file] = "The link's target is missing"
        except OSError as error:
            unreachable[file] = error.strerror or str(error)
    if "" in unreachable:
        raise TernError(f"Cannot list the photos in {folder}: {unreachable['']}.")


def visible_files(folder: Path, depth: int | None = None) -> list[str]:
    """The sorted relative paths of the files up to `depth` folders down."""
    return sorted(file for file, _ in _walk(folder, depth, {}))


def find_photos(folder: Path, files: Iterable[str] | None = None) -> list[str]:
    """The photos among `files`, by default all of the folder's. One with another suffix is known by its content."""
    if files is None:
        files = visible_files(folder)
    return [file for file in files if _is_photo(folder, file)]


def passed_over(files: Iterable[str], photos: Iterable[str]) -> dict[str, list[str]]:
    """The files that are neither photos nor their sidecars, under a description of each suffix for a warning."""
    others = defaultdict(list)
    for file in sorted({*files} - {*photos}):
        suffix = _suffix(file)
        if suffix not in _SIDECAR_SUFFIXES:
            others[f"{suffix or 'suffixless'} files, which are in no format that tern reads"].append(file)
    return others


def _walk(folder: Path, depth: int | None, unlisted: dict[str, str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each visible file with its relative path. Links are followed, each folder once.

    `unlisted` gets the folders that could not be listed, with the reason.
    """
    root = os.path.realpath(folder)
    waiting = [("", os.fspath(folder), root)]  # each folder's prefix for relative paths, its path and its real path
    entered = {root}
    while waiting:
        prefix, path, real = waiting.pop()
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
                        yield prefix + entry.name, entry
        except OSError as error:
            unlisted[prefix.removesuffix("/")] = error.strerror or str(error)
        if prefix.count("/") == depth:
            continue
        below = []
        # A folder comes before a link to it. Windows' junctions do not show as links.
        for entry in sorted(folders, key=lambda entry: (entry.is_symlink(), entry.name)):
            is_link = entry.is_symlink() or os.name == "nt"
            target = os.path.realpath(entry.path) if is_link else os.path.join(real, entry.name)  # noqa: PTH118
            if target not in entered:
                entered.add(target)
                below.append((f"{prefix}{entry.name}/", entry.path, target))
        waiting += reversed(below)


def _is_photo(folder: Path, file: str) -> bool:
    suffix = _suffix(file)
    if suffix in PHOTO_SUFFIXES:
        return True
    if suffix in _SIDECAR_SUFFIXES:
        return False
    photo_format = format_of(folder / file)
    is_raw = photo_format == "TIFF" and suffix in _RAW_SUFFIXES
    return photo_format is not None and not is_raw


def _suffix(file: str) -> str:
    """In lower case. Not by pathlib, which would take longer than the file's `stat`."""
    dot = file.rfind(".")
    return file[dot:].lower() if file.rfind("/") + 1 < dot < len(file) - 1 else ""
