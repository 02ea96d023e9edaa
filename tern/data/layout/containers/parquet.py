"""Parquet and Arrow files that name their photos or hold their bytes, as Hugging Face stores data sets.

The bytes are not read: a record only says in which cell they lie.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tern.data.columns import LONGEST_LIST, Notation, RawValue
from tern.data.layout.containers import Container, Detected
from tern.data.layout.containers.column_files import ColumnFile, open_column_file
from tern.data.layout.overrides import Overrides
from tern.data.layout.photo_root import PhotoSearch
from tern.data.layout.records import Record, Skipped, skipped_for
from tern.data.layout.role_detection import detect_roles
from tern.data.layout.roles import NO_ROLES, PackedPhoto, RawRecord, Roles, Subset, apply_roles
from tern.errors import abridge
from tern.io.packed import ARROW_SUFFIXES, cell_path, photo_bytes_in, reading_container

_ROWS_AT_ONCE = 1024

# These match the names of Arrow's types.
_HOLDS_BYTES = re.compile(r"(^|: )(large_)?binary")
_PHOTO = re.compile(r"(large_)?binary|((large_)?list<\w+: )?struct<(path: \w+, )?bytes: ")
_FLOAT_LIST = re.compile(r"list<\w+: (float|double|halffloat)>")


class ParquetShard(NamedTuple):
    """One file, and what is read of it."""

    path: str  # relative to the data set's folder
    subset: Subset
    columns: tuple[str, ...]  # the columns to read; for a column of photos, only its `path` subfield
    photo_columns: tuple[str, ...]  # those that hold photos' bytes


@dataclass(frozen=True)
class ParquetShards(Container):
    """The files of one data set. They are read a thousand rows at a time."""

    folder: Path
    shards: tuple[ParquetShard, ...]
    skipped_columns: tuple[str, ...]  # the unread columns that are reported to the user
    name: str = "Parquet"
    roles: Roles = NO_ROLES

    @property
    def paths(self) -> list[Path]:
        return [self.folder / shard.path for shard in self.shards]

    def each_file(self) -> list["ParquetShards"]:
        return [replace(self, shards=(shard,)) for shard in self.shards]

    def records(self) -> Iterator[Record | Skipped]:
        return apply_roles(self.raw_records(), self.roles)

    def raw_records(self) -> Iterator[RawRecord | Skipped]:
        for shard in self.shards:
            yield from _raw_records(self.folder / shard.path, shard)
        yield from skipped_for("columns of vectors or bytes", self.skipped_columns)


def _raw_records(file: Path, shard: ParquetShard) -> Iterator[RawRecord]:
    name = str(file)
    with reading_container(file):
        table = open_column_file(file)
        float32_columns = [column.name for column in table.schema if str(column.type) == "float"]
        batches = table.batches(_ROWS_AT_ONCE, shard.columns)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number in range(table.row_count):
            row: dict[str, Any] = next(rows, {})  # there are none if the photos are the only column
            for column in float32_columns:
                if row[column] is not None:
                    row[column] = float(str(np.float32(row[column])))  # or 19.99 would be 19.989999771118164
            values = {column: as_text(value) for column, value in row.items()}
            for column in shard.photo_columns:
                values[column] = _packed_photos(cell_path(shard.path, column, number), values.get(column))
            yield RawRecord(f"{name}, row {number + 1}", values, Notation.TYPED, shard.subset)


def _packed_photos(cell: str, names: Any) -> PackedPhoto | list[PackedPhoto]:
    if isinstance(names, list):
        return [PackedPhoto(f"{cell}.{place}", name or None) for place, name in enumerate(names)]
    return PackedPhoto(cell, names or None)


def as_text(value: Any) -> Any:
    """As in the other containers, numbers become text and NaN an empty cell. A photo's struct becomes its path."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, dict):
        if value.keys() - {"bytes"} == {"path"}:
            return value["path"]
        return {name: as_text(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [as_text(inner) for inner in value]
    if isinstance(value, float):
        return None if value != value else RawValue(str(value).removesuffix(".0"))
    return RawValue(value)


# Detection


def detect_parquet(folder: Path, subsets: dict[str, Subset], overrides: Overrides, search: PhotoSearch) -> Detected:
    shards = []
    skipped_columns = []
    for path, subset in subsets.items():
        with reading_container(folder / path):
            columns, photo_columns, others = _sort_columns(open_column_file(folder / path))
        shards.append(ParquetShard(path, subset, tuple(columns), tuple(photo_columns)))
        if overrides.is_catalogue:  # the user expects every column of a catalogue to become a field
            skipped_columns += [f"{column} ({path})" for column in others]
    name = "Arrow" if shards[0].path.lower().endswith(ARROW_SUFFIXES) else "Parquet"
    container = ParquetShards(folder, tuple(shards), tuple(skipped_columns), name)
    packed_fields = {column for shard in shards for column in shard.photo_columns}
    # A sample is enough only for packed photos. Photos that are only named must all be located on disk.
    rows = islice(container.raw_records(), overrides.sample_size if packed_fields else None)
    roles, records = detect_roles(abridge(container.paths, 1), rows, overrides, search, packed_fields)
    return Detected(replace(container, roles=roles), records, is_sample=bool(packed_fields))


def _sort_columns(table: ColumnFile) -> tuple[list[str], list[str], list[str]]:
    """A ParquetShard's `columns` and `photo_columns`; and the other columns, of vectors or bytes."""
    columns: list[str] = []
    photo_columns: list[str] = []
    others: list[str] = []
    for column in table.schema:
        name, kind = column.name, str(column.type)
        if _PHOTO.match(kind) and _HOLDS_BYTES.search(kind):
            columns += table.photo_names(name)
            if _has_bytes(table, name):
                photo_columns.append(name)
        elif _HOLDS_BYTES.search(kind) or (_FLOAT_LIST.search(kind) and table.values_per_row(name) > LONGEST_LIST):
            others.append(name)
        else:
            columns.append(name)
    return columns, photo_columns, others


def _has_bytes(table: ColumnFile, column: str) -> bool:
    """Whether the column holds photos' bytes. A data set that was saved without its photos only names the files."""
    first = next(table.batches(16, [column]), None)
    cells = first[column].to_pylist() if first else []
    return any(map(photo_bytes_in, cells)) or not any(cells)
