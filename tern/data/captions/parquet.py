"""Parquet files, with photos' names or with their bytes, as the Hugging Face hub stores them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tern.data.captions.fields import PackedPhoto
from tern.data.captions.records import Part, Record
from tern.io.packed import cell_path, open_parquet, reading_container


def parquet_records(home: Path, shard: str, part: Part) -> Iterator[Record]:
    """The photos' bytes are not read: only their places are noted."""
    import pyarrow as pa

    with reading_container(file := home / shard):
        table, columns, packed = open_parquet(file), [], []
        for column in table.schema_arrow:
            inner = {field.name for field in column.type} if pa.types.is_struct(column.type) else set()
            if "bytes" in inner or str(column.type).removeprefix("large_") in ("binary", "binary_view"):
                columns += [f"{column.name}.path"] * ("path" in inner)
                packed += [column.name] * _has_bytes(table, column.name)
            elif not any(bulk in str(column.type) for bulk in (": binary", ": large_binary", ": float", ": double")):
                columns.append(column.name)
        rows = (row for batch in table.iter_batches(1024, columns=columns) for row in batch.to_pylist())
        for number in range(table.metadata.num_rows):
            values = {name: _as_text(value) for name, value in next(rows, {}).items()}
            values |= {
                name: own["path"] for name, own in values.items() if isinstance(own, dict) and [*own] == ["path"]
            }
            values |= {name: PackedPhoto(cell_path(shard, name, number), values.get(name) or None) for name in packed}
            yield Record(f"{file}, row {number + 1}", values, part)


def _has_bytes(table: Any, column: str) -> bool:
    """False where the column only names files, as one that was saved without its photos does."""
    first = next(table.iter_batches(16, columns=[column], use_threads=False), None)
    return (
        any(cell["bytes"] if isinstance(cell, dict) else cell for cell in first[column].to_pylist()) if first else False
    )


def _as_text(value: Any) -> Any:
    """As in the other containers, numbers are text, and NaN is an empty cell."""
    if isinstance(value, dict):
        return {name: _as_text(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_as_text(inner) for inner in value]
    if isinstance(value, float):
        return None if value != value else str(value).removesuffix(".0")
    return None if value is None else str(value)
