"""Matches images to their photo or feature files, whose names may differ in suffix, folders or leading zeros."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from urllib.parse import unquote

from tern.io.photo_files import without_photo_suffix

_NUMBER = re.compile(r"(?P<coco>COCO_[a-z]+\d{4}_)?(?P<digits>\d+)(?:\.0+)?")
_VERSION = re.compile(r"\?(v|ver|version)=[\w.]+$")  # which shops add to a URL so that browsers fetch it again


def _as_written(name: str) -> str:
    """Without a URL's escapes, and in Unicode's NFC form, since macOS writes an accent as a separate character."""
    return unicodedata.normalize("NFC", unquote(name, errors="surrogateescape"))


def _without_suffix(name: str) -> str:
    return _as_written(without_photo_suffix(name))


def _loose_path(name: str) -> str:
    """Without the suffix, and without what other systems change: the folders' letter case, and + for a space."""
    *folders, stem = _without_suffix(name).replace("+", " ").split("/")
    return "/".join([*(folder.casefold() for folder in folders if folder.strip(".")), stem])


def _numbered_path(name: str) -> str:
    """The loose path without leading zeros. COCO's numbers are unique across its folders, which are then left out.

    >>> _numbered_path("hats/007.jpg"), _numbered_path("val2014/COCO_val2014_000000000042.jpg")
    ('hats/7', '42')
    """
    path = _loose_path(name)
    folders, slash, stem = path.rpartition("/")
    number = _NUMBER.fullmatch(stem)
    if not number:
        return path
    digits = number["digits"].lstrip("0") or "0"
    return digits if number["coco"] else folders + slash + digits


def _file_name(name: str) -> str:
    return _numbered_path(name).rpartition("/")[2]


# Strictest first, each with whether a path may match a longer one that ends with it.
_SPELLINGS = ((_as_written, False), (_without_suffix, False), (_loose_path, True), (_numbered_path, True))


def match_names(namings: Iterable[Mapping[str, str]], offered: Iterable[str]) -> dict[str, str]:
    """Map each image's id to the name in `offered` that matches it, if any does.

    Each of `namings` maps image ids to names to look for, such as their files' names. The same naming and the same
    normalisation (one of `_SPELLINGS`) are used for all images, so that a missing image cannot match a similar name.
    Folders are dropped only where one path ends with the other: hats/1.jpg matches 1.jpg, and never bags/1.jpg.
    """
    offered = list(offered)
    namings = list(namings)
    attempts = []
    for spell, by_ending in _SPELLINGS:
        available = _OfferedNames(offered, spell, by_ending)
        for naming in namings:
            attempts.append(available.match(naming))
            if naming and len(attempts[-1]) == len(naming):
                return _strictest(attempts)
    return _strictest(attempts)


def look_alikes(wanted: Mapping[str, str], offered: Iterable[str]) -> dict[str, str]:
    """As `match_names`, but whatever the folders. These matches are only for suggestions."""
    return _OfferedNames(offered, _file_name, by_ending=False).match(wanted)


def dropped_folder(name: str, match: str) -> str | None:
    """The innermost of the folders that `name` has and its `match` lacks, in lower case.

    >>> dropped_folder("old/Hats/1.jpg", "1.jpg"), dropped_folder("1.jpg", "hats/1.jpg")
    ('hats', None)
    """
    dropped = _numbered_path(name).split("/")[: -len(match.split("/"))]
    return dropped[-1] if dropped else None


class _OfferedNames:
    """The offered names, by one spelling."""

    def __init__(self, names: Iterable[str], spell: Callable[[str], str], by_ending: bool) -> None:
        self._spell = spell
        self._by_ending = by_ending
        self._with_path: dict[str, list[str]] = defaultdict(list)
        self._with_ending: dict[str, list[str]] = defaultdict(list)
        for name in dict.fromkeys(names):
            path = spell(name)
            self._with_path[path].append(name)
            for ending in self._endings(path):
                self._with_ending[ending].append(name)

    def match(self, wanted: Mapping[str, str]) -> dict[str, str]:
        """Only one to one: a name that fits two files matches neither, nor does a file that fits two names."""
        matches = {}
        for image_id, name in wanted.items():
            path = self._spell(name)
            fitting = [self._with_path.get(ending, ()) for ending in (path, *self._endings(path))]
            fitting.append(self._with_ending.get(path, ()))
            if sum(map(len, fitting)) == 1:
                matches[image_id] = next(names[0] for names in fitting if names)
        names_of_file = defaultdict(list)
        for image_id, file in matches.items():
            names_of_file[file].append(wanted[image_id])
        disputed = {file for file, names in names_of_file.items() if len(names) > 1 and not _are_versions(names)}
        return {image_id: file for image_id, file in matches.items() if file not in disputed}

    def _endings(self, path: str) -> Iterator[str]:
        """The path without its first folder, without its first two, and so on."""
        while self._by_ending and "/" in path:
            path = path.partition("/")[2]
            yield path


def _are_versions(names: list[str]) -> bool:
    """Whether the names are one URL in several versions, such as a.jpg?v=1 and a.jpg?v=2."""
    return len(set(names)) == len(names) and len({_VERSION.sub("", name) for name in names}) == 1


def _strictest(attempts: list[dict[str, str]]) -> dict[str, str]:
    """The first, and so strictest, attempt that matches at least half as many images as the best one."""
    most = max(map(len, attempts))
    return next(attempt for attempt in attempts if 2 * len(attempt) >= most)
