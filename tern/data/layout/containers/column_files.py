"""A Parquet or an Arrow file behind one interface, which reads a column's photo names without its photos' bytes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from tern.data.json_text import read_json_object
from tern.errors import TernError
from tern.io.arrow_files import open_arrow
from tern.io.packed import ARROW_SUFFIXES, open_parquet

# Hugging Face writes these beside a data set's shards. They name its columns, and hold no records.
DATASET_DESCRIPTIONS = ("dataset_dict.json", "dataset_info.json", "dataset_infos.json")


class ColumnFile(Protocol):
    schema: Any  # Arrow's
    row_count: int

    def batches(self, size: int, columns: Sequence[str]) -> Iterator[Any]:
        """Arrow's record batches, of these columns or `photo_names`."""

    def photo_names(self, column: str) -> list[str]:
        """What to give `batches` for only the `path` in a column of photos. Empty if they have none."""

    def values_per_row(self, column: str) -> float:
        """About how many values a cell of this column of lists holds."""


def open_column_file(file: Path) -> ColumnFile:
    return _ArrowFile(file) if file.name.lower().endswith(ARROW_SUFFIXES) else _ParquetFile(file)


def arrow_shards(source: Path, files: Sequence[str]) -> list[str]:
    """The data set's Arrow files among `files`, without what `map` has cached or an earlier `save_to_disk` has left."""
    shards = [file for file in files if file.lower().endswith(ARROW_SUFFIXES)]
    for prefix in sorted({shard.removesuffix(shard.rpartition("/")[2]) for shard in shards}):
        state = source / prefix / "state.json"
        listed = read_json_object(state).get("_data_files") if state.is_file() else None
        if not isinstance(listed, list):
            continue
        wanted = [f"{prefix}{entry.get('filename')}" for entry in listed if isinstance(entry, dict)]
        if missing := [shard for shard in wanted if shard not in shards]:
            raise TernError(f"{source / missing[0]} is missing, though {state} lists it. Fetch it again.")
        shards = [shard for shard in shards if shard in wanted or (source / shard).parent != state.parent]
    return [shard for shard in shards if not shard.rpartition("/")[2].startswith("cache-")]


class _ParquetFile:
    def __init__(self, file: Path) -> None:
        self._file = open_parquet(file)
        self.schema = self._file.schema_arrow
        self.row_count = self._file.metadata.num_rows

    def batches(self, size: int, columns: Sequence[str]) -> Iterator[Any]:
        return self._file.iter_batches(size, columns=list(columns), use_threads=len(columns) > 1)

    def photo_names(self, column: str) -> list[str]:
        leaves = [self._file.schema.column(leaf).path for leaf in range(len(self._file.schema))]
        return [leaf for leaf in leaves if leaf.startswith(f"{column}.") and leaf.endswith(".path")]

    def values_per_row(self, column: str) -> float:
        """In the first row group."""
        if not self._file.num_row_groups:
            return 0
        group = self._file.metadata.row_group(0)
        leaves = map(group.column, range(group.num_columns))
        counts = [leaf.num_values for leaf in leaves if leaf.path_in_schema.startswith(f"{column}.")]
        return max(counts, default=0) / max(group.num_rows, 1)


class _ArrowFile:
    def __init__(self, file: Path) -> None:
        self._table = open_arrow(file)
        self.schema = self._table.schema
        self.row_count = self._table.num_rows

    def batches(self, size: int, columns: Sequence[str]) -> Iterator[Any]:
        import pyarrow as pa

        whole = dict(zip(self._table.column_names, self._table.columns, strict=True))
        arrays = {}
        for name in columns:
            if name in whole:
                arrays[name] = whole[name]
                continue
            photos = whole[name.removesuffix(".path")]
            only_path = pa.struct({"path": pa.string()})  # a cast to fewer fields drops the others, unread
            is_list = not pa.types.is_struct(photos.type)
            arrays[name.removesuffix(".path")] = photos.cast(pa.list_(only_path) if is_list else only_path)
        return (batch for batch in pa.table(arrays).to_batches(size) if batch.num_rows)

    def photo_names(self, column: str) -> list[str]:
        return [f"{column}.path"] if "path: " in str(self.schema.field(column).type) else []

    def values_per_row(self, column: str) -> float:
        return _most_values(self._table[column]) / max(self.row_count, 1)


def _most_values(array: Any) -> int:
    """How many values the longest of a nested array's leaves has."""
    import pyarrow as pa
    import pyarrow.compute

    if pa.types.is_struct(array.type):
        return max(map(_most_values, array.flatten()), default=0)
    if hasattr(array.type, "value_field"):  # any kind of list
        return _most_values(pyarrow.compute.list_flatten(array))
    return len(array)
