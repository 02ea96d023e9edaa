"""Photos with their captions in sidecar files: dog.txt, dog.caption or dog.json beside dog.jpg."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from tern.data.json_text import parse_json
from tern.data.layout.containers import Container, Detected
from tern.data.layout.field_names import has_caption
from tern.data.layout.overrides import Overrides
from tern.data.layout.photo_root import PhotoSearch
from tern.data.layout.records import Record, Skipped, skipped_for
from tern.data.layout.role_detection import detect_roles
from tern.data.layout.roles import NO_ROLES, RawRecord, Roles, Values, apply_roles
from tern.io.photo_files import is_photo_name, passed_over
from tern.io.text import read_text_file

# Best first. Where a photo has a .caption, its .txt holds tags.
_TEXT_ENDINGS = ("caption", "caption.txt", "txt")
_JSON_ENDINGS = ("json", "supplemental-metadata.json")
SIDECAR_ENDINGS = tuple(sorted(_TEXT_ENDINGS + _JSON_ENDINGS, key=len, reverse=True))

# These keys of the JSON are ignored, since the photo is always the file beside it.
_PHOTO_KEYS = ("file_name", "filename", "image")
_FIELDS_WITHOUT_ROLE = ("image_id", "width", "height")

Sidecars = dict[str, str]  # a photo's files, by their ending


@dataclass(frozen=True)
class SidecarMerger:
    """Merges a photo's sidecars into one row: the JSON's fields, with a text file's lines replacing its caption."""

    caption_field: str | None  # the user's choice, if any: a key of the JSON, or a text file's ending
    role_fields: tuple[str, ...]  # the JSON's fields that keep their role when a text file gives the captions
    has_id_field: bool

    @staticmethod
    def of(overrides: Overrides) -> "SidecarMerger":
        role_fields = tuple(name for name in ("split", overrides.split_field, overrides.negative_field) if name)
        return SidecarMerger(overrides.caption_field, role_fields, bool(overrides.id_field))

    def merge(self, files: Sidecars, read: Callable[[str], str], prefix: str) -> tuple[Values, Values]:
        """A RawRecord's `values`, without the photo, and its `extra`. `prefix` goes before a file's name in errors."""
        described = _json_fields(files, read, prefix)
        captions = self._captions(files, read, described)
        values = {
            name: value
            for name, value in described.items()
            if name not in _PHOTO_KEYS + _FIELDS_WITHOUT_ROLE and not is_photo_name(value)
        }
        extra = {name: value for name, value in described.items() if name in values or name in _FIELDS_WITHOUT_ROLE}
        if self.caption_field:
            values |= captions
        elif captions:
            values = {name: described[name] for name in self.role_fields if name in described}
            values["caption"] = next(iter(captions.values()))
        if self.has_id_field:
            values = extra | values
        return values, extra

    def _captions(self, files: Sidecars, read: Callable[[str], str], described: Values) -> dict[str, list[str]]:
        """The captions in each text file, by its ending, best first."""
        names_by_text = {" ".join(value.split()): name for name, value in described.items() if isinstance(value, str)}
        captions = {}
        for ending in _TEXT_ENDINGS:
            if ending not in files:
                continue
            text = read(files[ending])
            copy_of = names_by_text.get(" ".join(text.split()))
            # A text file that only repeats the JSON's tags must not replace the JSON's caption.
            if copy_of and "tag" in copy_of.lower() and has_caption(described, self.caption_field):
                continue
            # A downloader's .txt is one caption, with whatever line breaks the web page had.
            if copy_of is not None or {"key", "status"} <= described.keys():
                captions[ending] = [text]
            else:
                captions[ending] = [line for line in text.split("\n") if line.strip()] or [""]
        return captions


def _json_fields(files: Sidecars, read: Callable[[str], str], prefix: str) -> Values:
    file = next((files[ending] for ending in _JSON_ENDINGS if ending in files), None)
    if file is None:
        return {}
    value = next((value for _, value in parse_json(read(file), prefix + file)), Values())
    return value if isinstance(value, dict) else {"caption": value}


@dataclass(frozen=True)
class SidecarFolder(Container):
    """A folder of photos with sidecars."""

    folder: Path
    sidecars: Mapping[str, Sidecars] = field(repr=False)  # by photo
    unknown_files: Mapping[str, list[str]] = field(repr=False)  # by the reason for skipping them
    merger: SidecarMerger
    code_page: str | None  # the user's choice; without one, each file's encoding is detected
    roles: Roles = NO_ROLES

    name = "a file beside each photo"

    @property
    def paths(self) -> list[Path]:
        return [self.folder]

    def records(self) -> Iterator[Record | Skipped]:
        return apply_roles(self.raw_records(), self.roles)

    def raw_records(self) -> Iterator[RawRecord | Skipped]:
        for reason, names in self.unknown_files.items():
            yield from skipped_for(reason, names)
        for photo, files in self.sidecars.items():
            values, extra = self.merger.merge(files, self._read, f"{self.folder}/")
            where = str(self.folder / next(iter(files.values()), photo))
            yield RawRecord(where, values | {"file_name": photo}, extra=extra)

    def _read(self, file: str) -> str:
        return read_text_file(self.folder / file, self.code_page).text


# Detection


def find_sidecars(photos: Iterable[str], files: Iterable[str]) -> dict[str, Sidecars]:
    """Each photo's sidecars among `files`: those of a.jpg are a.txt or a.jpg.txt, and so on."""
    by_stem: dict[str, Sidecars] = defaultdict(dict)
    for file in files:
        for ending in SIDECAR_ENDINGS:
            if file.lower().endswith(f".{ending}"):
                # Google's export calls the JSON of a(1).jpg a.jpg(1).json.
                stem = re.sub(r"(\.\w+)(\(\d+\))$", r"\2\1", file[: -len(ending) - 1])
                by_stem[unicodedata.normalize("NFC", stem)][ending] = file
    sidecars = {}
    for photo in photos:
        name = unicodedata.normalize("NFC", photo)  # macOS writes an accent as a separate character
        sidecars[photo] = by_stem.get(name, {}) | by_stem.get(name.removesuffix(PurePosixPath(name).suffix), {})
    return sidecars


def has_text_files(sidecars: Mapping[str, Sidecars]) -> bool:
    return any(files.keys() & _TEXT_ENDINGS for files in sidecars.values())


def detect_sidecars(
    folder: Path, sidecars: Mapping[str, Sidecars], files: Iterable[str], overrides: Overrides, search: PhotoSearch
) -> Detected:
    """`sidecars` is what `find_sidecars` gives for the folder's `files`."""
    unknown_files = dict(passed_over(files, sidecars))
    container = SidecarFolder(folder, sidecars, unknown_files, SidecarMerger.of(overrides), overrides.encoding)
    roles, records = detect_roles(str(folder), container.raw_records(), overrides, search)
    return Detected(replace(container, roles=roles), records)
