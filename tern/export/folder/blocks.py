"""A source's listing on disk, in blocks of a few thousand photos, so that no rank holds more than one block."""

import gzip
import hashlib
import json
import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tern.data.columns import FieldValues, Notation, RawValue
from tern.data.field_columns import FieldColumn, not_utf8
from tern.data.kinds.field_type import FieldType
from tern.io.files import flush_to_disk
from tern.io.packed import file_on_disk
from tern.io.photo_files import stamp_of

BLOCK_SIZE = 16_384
MISSING = "missing"
NO_ACCESS = "no access"
# What rank 0 needs to know of each photo. An id's hash has 128 bits, since a billion would collide in 64.
HASHES = np.dtype(
    [("id", "<u8", 2), ("stamp", "<u8"), ("row", "<u8"), ("row_without_fields", "<u8"), ("is_nameless", "?")]
)


class PhotoRow(NamedTuple):
    """All that the source says of one photo."""

    id: str
    file: str | None
    stamp: str  # of a packed photo, a hash of its bytes. Of any other, its `file_stamp`
    fields: Mapping[str, Any] = {}  # typed, or in shards as `raw_as_json` gives them
    captions: Sequence[str] = ()
    caption_ids: Sequence[str] = ()


class Block(NamedTuple):
    """Consecutive photos of a listing."""

    stem: Path  # its two files' path, without their suffixes
    size: int

    def photos(self, start: int = 0, stop: int | None = None) -> list[PhotoRow]:
        with gzip.open(self.stem.with_suffix(".gz")) as lines:
            return [PhotoRow(*json.loads(line)) for line in islice(lines, start, stop)]

    def hashes(self) -> np.ndarray:
        """[photos] of HASHES."""
        return np.fromfile(self.stem.with_suffix(".hashes"), HASHES)


@dataclass(frozen=True, kw_only=True)
class ExportListing:
    """A source that has been listed."""

    blocks: Sequence[Block]
    photo_folder: Path
    columns: Sequence[FieldColumn]
    is_packed: bool = False  # whether the photos lie in shards
    # For shards, whose fields are listed as they are written, since their types are known only after the last.
    field_types: Mapping[str, FieldType] = field(default_factory=dict)
    fields_from_files: bool = False  # whether each photo gets its folder, size and date as fields when it is encoded

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)


def write_blocks(folder: Path, photos: Iterable[PhotoRow]) -> list[Block]:
    folder.mkdir(parents=True, exist_ok=True)
    blocks: list[Block] = []
    photos = iter(photos)
    while True:
        stem = folder / str(len(blocks))
        hashes = bytearray()
        with gzip.open(stem.with_suffix(".gz"), "wb", compresslevel=1) as lines:
            for photo in islice(photos, BLOCK_SIZE):
                line = _json_line(photo)
                lines.write(line)
                hashes += _hash(photo.id.encode(), 16) + _hash(photo.stamp.encode(), 8) + _hash(line, 8)
                hashes += _hash(_json_line(photo._replace(fields={})), 8)
                hashes.append(photo.id == photo.file)
        if not hashes:
            return blocks
        stem.with_suffix(".hashes").write_bytes(hashes)
        for suffix in (".gz", ".hashes"):
            flush_to_disk(stem.with_suffix(suffix))
        blocks.append(Block(stem, len(hashes) // HASHES.itemsize))


def file_stamp(photo: Path | None) -> str:
    """Changes when the photo's file does, or when it can be read where it could not."""
    if photo is None:
        return MISSING
    file = file_on_disk(photo)
    try:
        status = file.stat()
    except (OSError, ValueError):
        return MISSING
    if not stat.S_ISREG(status.st_mode):
        return MISSING
    return stamp_of(status) if os.access(file, os.R_OK) else NO_ACCESS


def raw_as_json(value: Any) -> Any:
    """A field's text or list of texts, in a form in which JSON keeps the number 12 apart from the string "12"."""
    if isinstance(value, list):
        return list(map(raw_as_json, value))
    return {"raw": str(value)} if isinstance(value, RawValue) else value


def raw_row(where: str, values: Mapping[str, Any], notation: Notation = Notation.TYPED) -> FieldValues:
    """The row whose `values` are from `raw_as_json`."""
    return FieldValues(where, {name: _raw_from_json(value) for name, value in values.items()}, notation)


def _raw_from_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_raw_from_json, value))
    return RawValue(value["raw"]) if isinstance(value, dict) else value


def _json_line(photo: PhotoRow) -> bytes:
    try:
        return json.dumps(photo, ensure_ascii=False).encode() + b"\n"
    except UnicodeEncodeError:
        raise not_utf8(photo.file or photo.id) from None


def _hash(content: bytes, size: int) -> bytes:
    return hashlib.blake2b(content, digest_size=size).digest()
