"""WebDataset's tar shards: photos packed with their sidecar files. Only the photos' offsets are read here."""

import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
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


@dataclass(frozen=True)
class TarShards(Container):
    """The shards of one data set. They are read one at a time."""

    folder: Path
    shards: Mapping[str, Subset]  # by their paths from the folder
    merger: SidecarMerger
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
        for shard, subset in self.shards.items():
            file = self.folder / shard
            photos, texts, others = _read_members(file, shard)
            sidecars = find_sidecars(photos, texts)
            for name, files in sidecars.items():
                try:
                    values, extra = self.merger.merge(files, partial(_text_of, texts, file), f"{file}, ")
                except TernError as error:
                    yield Skipped(DAMAGED, str(error))
                    continue
                yield RawRecord(f"{file}, {name}", values | {_PHOTO_FIELD: photos[name]}, subset=subset, extra=extra)
            for reason, names in passed_over([*texts, *others], ()).items():
                yield from skipped_for(reason, names)
            used = {name for files in sidecars.values() for name in files.values()}
            unused = [f"{shard}, {name}" for name in texts if name not in used]
            yield from skipped_for("text files beside no photo", unused)


def _text_of(texts: Mapping[str, bytes], file: Path, name: str) -> str:
    return decode(texts[name], f"{file}, {name}")


def _read_members(file: Path, shard: str) -> tuple[dict[str, PackedPhoto], dict[str, bytes], list[str]]:
    """A shard's photos and its sidecars' bytes, both by name, and the names of its other files."""
    photos: dict[str, PackedPhoto] = {}
    texts: dict[str, bytes] = {}
    others: list[str] = []
    with reading_container(file), tarfile.open(file) as archive:
        for member in archive:
            path = PurePosixPath(member.name)
            if not (member.isfile() and all(map(is_visible, path.parts))):
                continue
            name = str(path)
            if name in photos:
                raise TernError(f"{file} holds {name} twice. Give each photo its own key.")
            if is_photo_name(name):
                photos[name] = PackedPhoto(member_path(shard, member), name)
            elif name.lower().endswith(SIDECAR_ENDINGS):
                texts[name] = read_member(archive, member)
            else:
                others.append(name)
        _check_ending(archive)
    return photos, texts, others


def _check_ending(archive: Any) -> None:
    """tarfile takes a missing or damaged header for the end of the archive, which would silently lose the rest."""
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError(f"it breaks off at byte {archive.offset:,}")


def detect_webdataset(folder: Path, shards: dict[str, Subset], overrides: Overrides, search: PhotoSearch) -> Detected:
    container = TarShards(folder, shards, SidecarMerger.of(overrides))
    rows = islice(container.raw_records(), overrides.sample_size)
    roles, records = detect_roles(abridge(container.paths, 1), rows, overrides, search, [_PHOTO_FIELD])
    return Detected(replace(container, roles=roles), records, is_sample=True)
