"""WebDataset's tar shards: photos packed with their sidecar files. Only the photos' offsets are read here."""

import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from tern.data.layout.containers import Container, Detected
from tern.data.layout.containers.sidecars import SIDECAR_ENDINGS, SidecarMerger, find_sidecars
from tern.data.layout.overrides import Overrides
from tern.data.layout.photo_root import PhotoSearch
from tern.data.layout.records import DAMAGED, Record, Skipped, skipped_for
from tern.data.layout.role_detection import detect_roles
from tern.data.layout.roles import NO_ROLES, PackedPhoto, RawRecord, Roles, Subset, apply_roles
from tern.errors import TernError, abridge
from tern.io.packed import member_path, read_member, reading_container
from tern.io.photo_files import is_photo_name, is_visible, passed_over
from tern.io.text import decode

_PHOTO_FIELD = "image"
_PHOTOS_AT_ONCE = 20_000  # twice as many as a downloader puts in a shard


@dataclass(frozen=True)
class TarShards(Container):
    """The shards of one data set. They are read one at a time."""

    folder: Path
    shards: Mapping[str, Subset]  # by their paths from the folder
    merger: SidecarMerger
    code_page: str | None  # the user's choice; without one, each file's encoding is detected
    roles: Roles = NO_ROLES

    name = "WebDataset"

    @property
    def paths(self) -> list[Path]:
        return [self.folder / shard for shard in self.shards]

    def each_file(self) -> list["TarShards"]:
        return [replace(self, shards={shard: subset}) for shard, subset in self.shards.items()]

    def records(self) -> Iterator[Record | Skipped]:
        return apply_roles(self.raw_records(), self.roles)

    def raw_records(self) -> Iterator[RawRecord | Skipped]:
        for shard in self.shards:
            for members in _read_members(self.folder / shard, shard):
                yield from self._records_of(members, shard)

    def _records_of(self, members: "_Members", shard: str) -> Iterator[RawRecord | Skipped]:
        file = self.folder / shard
        photos, texts = members.photos, members.texts
        sidecars = find_sidecars(photos, texts)
        for name, files in sidecars.items():
            try:
                values, extra = self.merger.merge(
                    files, lambda text: decode(texts[text], f"{file}, {text}", self.code_page), f"{file}, "
                )
            except TernError as error:
                yield Skipped(DAMAGED, str(error))
                continue
            values = values | {_PHOTO_FIELD: photos[name]}
            yield RawRecord(f"{file}, {name}", values, subset=self.shards[shard], extra=extra)
        for reason, names in passed_over([*texts, *members.others], ()).items():
            yield from skipped_for(reason, names)
        used = {name for files in sidecars.values() for name in files.values()}
        unused = [f"{shard}, {name}" for name in texts if name not in used]
        yield from skipped_for("text files beside no photo", unused)


@dataclass
class _Members:
    """Consecutive files of a shard."""

    photos: dict[str, PackedPhoto] = field(default_factory=dict)  # by name
    texts: dict[str, bytes] = field(default_factory=dict)  # the sidecars, by name
    others: list[str] = field(default_factory=list)
    keys: set[str] = field(default_factory=set)  # the files' paths up to the first dot of their names
    is_in_order: bool = True  # whether the files of each key are side by side, as WebDataset writes them


def _read_members(file: Path, shard: str) -> Iterator[_Members]:
    """A shard's files. A huge one comes in parts, unless its sidecars may lie far from their photos."""
    members = _Members()
    previous_key = ""
    with reading_container(file), tarfile.open(file) as archive:
        for member in _each_member(archive):
            path = PurePosixPath(member.name)
            if not (member.isfile() and all(map(is_visible, path.parts))):
                continue
            name = str(path)
            key = name.removesuffix(path.name) + path.name.partition(".")[0]
            if key != previous_key and key in members.keys:
                members.is_in_order = False
            if key != previous_key and len(members.photos) >= _PHOTOS_AT_ONCE and members.texts and members.is_in_order:
                yield members
                members = _Members()
            members.keys.add(key)
            previous_key = key

            if name in members.photos:
                raise TernError(f"{file} holds {name} twice. Give each photo its own key.")
            if is_photo_name(name):
                members.photos[name] = PackedPhoto(member_path(shard, member), name)
            elif name.lower().endswith(SIDECAR_ENDINGS):
                members.texts[name] = read_member(archive, member)
            else:
                members.others.append(name)
        _check_ending(archive)
    yield members


def _each_member(archive: Any) -> Iterator[tarfile.TarInfo]:
    """Iterating over the archive itself would keep every header in memory."""
    while member := archive.next():
        yield member
        archive.members.clear()


def _check_ending(archive: Any) -> None:
    """tarfile takes a missing or damaged header for the end of the archive, which would silently lose the rest."""
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError(f"it breaks off at byte {archive.offset:,}")


def detect_webdataset(folder: Path, shards: dict[str, Subset], overrides: Overrides, search: PhotoSearch) -> Detected:
    container = TarShards(folder, shards, SidecarMerger.of(overrides), overrides.encoding)
    rows = islice(container.raw_records(), overrides.sample_size)
    roles, records = detect_roles(abridge(container.paths, 1), rows, overrides, search, [_PHOTO_FIELD])
    return Detected(replace(container, roles=roles), records, is_sample=True)
