"""Fields as typed columns of an exported Parquet file: each column's name and type, and its values both ways."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

from tern.data.field_values import LARGEST_EXACT_INTEGER, is_day
from tern.errors import TernError

# The export's own columns. `fields` is that of tern 0.2, which held them all as JSON.
OWN_COLUMNS = ("id", "image_id", "text", "path", "file", "photo_hash", "vector", "tokens", "boxes", "fields")

_UNSAFE_IN_NAME = re.compile(r"[.`\x00-\x1f]")  # LanceDB refuses a dot or a backtick
# For each kind, its types from the narrowest to the widest. A column takes the widest that any of its values needs.
_TYPES = {
    "text": ["string"],
    "boolean": ["bool"],
    "number": ["int64", "float64"],
    "date": ["date", "timestamp", "timestamp_utc"],
}


@dataclass(frozen=True, kw_only=True)
class FieldColumn:
    """The column that holds one field."""

    field: str
    name: str  # the field's, unless a database would refuse that or take it for another column's
    kind: str  # text, number, date or boolean
    type: str  # of its values, or of its lists' elements
    is_list: bool = False
    has_single_values: bool = False  # whether its lists of one stand for plain values
    iso_name: str | None = None  # a further column with its dates as text, where `type` would change that text

    def to_arrow(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """This field of each row, as one or two Arrow arrays by their columns' names."""
        cells = [row.get(self.field) for row in rows]
        if self.is_list:
            cells = [cell if cell is None or isinstance(cell, list) else [cell] for cell in cells]
        arrays = {}
        typed_cells = cells
        if self.kind == "date":
            typed_cells = _map_values(date.fromisoformat if self.type == "date" else datetime.fromisoformat, cells)
        elif self.type == "float64":
            typed_cells = _map_values(float, cells)
        arrays[self.name] = arrow_array(typed_cells, self._cell_type(self.type))
        if self.iso_name:
            arrays[self.iso_name] = arrow_array(cells, self._cell_type("string"))
        return arrays

    def from_arrow(self, batch: Any) -> list[Any]:
        """The inverse of `to_arrow`: the field's value in each row of a record batch, or None."""
        column = batch[self.iso_name or self.name]
        if self.type == "date":  # Arrow writes a day as ISO text, several times as fast as Python
            column = column.cast(self._cell_type("string"))
        cells = column.to_pylist()
        if self.type == "timestamp" and not self.iso_name:
            cells = _map_values(lambda moment: moment.isoformat(), cells)
        elif self.type == "float64":
            cells = _map_values(_whole_as_int, cells)
        if self.has_single_values:
            cells = [cell[0] if cell and len(cell) == 1 else cell for cell in cells]
        return cells

    def _cell_type(self, type_name: str) -> Any:
        import pyarrow as pa  # slow to import, and a search does without it

        value_type = {
            "string": pa.string(),
            "bool": pa.bool_(),
            "int64": pa.int64(),
            "float64": pa.float64(),
            "date": pa.date32(),
            "timestamp": pa.timestamp("us"),
            "timestamp_utc": pa.timestamp("us", "UTC"),
        }[type_name]
        return pa.list_(value_type) if self.is_list else value_type


def choose_columns(rows: Iterable[Mapping[str, Any]], kinds: Mapping[str, str]) -> tuple[FieldColumn, ...]:
    """A column for each of the fields in `kinds` that has a value in these rows, with a type that holds all its values.

    >>> columns = choose_columns([{"ID": 7, "a.b": 1}, {"a.b": 0.5}], {"ID": "number", "a.b": "number"})
    >>> [(column.name, column.type) for column in columns]
    [('field_ID', 'int64'), ('a_b', 'float64')]
    """
    types: dict[str, set[str]] = defaultdict(set)
    with_lists: set[str] = set()
    with_single_values: set[str] = set()
    for row in rows:
        for field, cell in row.items():
            is_list = isinstance(cell, list)
            (with_lists if is_list else with_single_values).add(field)
            for value in cell if is_list else (cell,):
                types[field].add(narrowest_type(value, kinds[field]))

    fields = [field for field in kinds if types[field]]
    taken = set(OWN_COLUMNS)
    # Names that can stay as they are come first, so that `a_b` is never renamed to make room for `a.b`.
    by_priority = sorted(fields, key=lambda field: _safe_name(field) != field)
    names = {field: _free_name(_safe_name(field), taken) for field in by_priority}
    columns = []
    for field in fields:
        kind = kinds[field]
        widest = max(types[field], key=_TYPES[kind].index)
        loses_text = kind == "date" and (len(types[field]) > 1 or widest == "timestamp_utc")
        column = FieldColumn(
            field=field,
            name=names[field],
            kind=kind,
            type=widest,
            is_list=field in with_lists,
            has_single_values=field in with_lists and field in with_single_values,
            iso_name=_free_name(f"{names[field]}_iso", taken) if loses_text else None,
        )
        columns.append(column)
    return tuple(columns)


def narrowest_type(value: Any, kind: str) -> str:
    """The type that a column needs for this value of a field. A date is ISO text."""
    if kind == "number":
        return "int64" if isinstance(value, int) and abs(value) <= LARGEST_EXACT_INTEGER else "float64"
    if kind == "date":
        if is_day(value):
            return "date"
        return "timestamp_utc" if datetime.fromisoformat(value).tzinfo else "timestamp"
    return "bool" if kind == "boolean" else "string"


def read_fields(batch: Any, columns: Sequence[FieldColumn]) -> list[dict[str, Any]]:
    """The fields of each row of a record batch. An empty cell gives no field."""
    rows: list[dict[str, Any]] = [{} for _ in range(len(batch))]
    for column in columns:
        for row, cell in zip(rows, column.from_arrow(batch), strict=True):
            if cell is not None:
                row[column.field] = cell
    return rows


def arrow_array(cells: Sequence[Any], cell_type: Any) -> Any:
    import pyarrow as pa  # slow to import, and a search does without it

    try:
        return pa.array(cells, cell_type)
    except UnicodeEncodeError as error:
        raise not_utf8(error.object) from None


def not_utf8(text: str) -> TernError:
    return TernError(f"{text!a} is not UTF-8, as Parquet needs. Rename it, or write a .npz file.")


def _safe_name(field: str) -> str:
    name = _UNSAFE_IN_NAME.sub("_", field)
    if name.startswith("_"):  # as LanceDB's `_rowid` and Spark's `_metadata` do
        return f"field{name}"
    return f"field_{name}" if name.casefold() in OWN_COLUMNS else name


def _free_name(wanted: str, taken: set[str]) -> str:
    """`wanted`, numbered if need be, which is then added to `taken`. DuckDB and Spark ignore letter case in names."""
    name = wanted
    number = 1
    while name.casefold() in taken:
        number += 1
        name = f"{wanted}_{number}"
    taken.add(name.casefold())
    return name


def _map_values(convert: Any, cells: list[Any]) -> list[Any]:
    """Convert each cell's value, or the elements of its list."""
    converted: list[Any] = []
    for cell in cells:
        if isinstance(cell, list):
            converted.append([convert(value) for value in cell])
        else:
            converted.append(None if cell is None else convert(cell))
    return converted


def _whole_as_int(number: float) -> float | int:
    return int(number) if number.is_integer() and abs(number) <= LARGEST_EXACT_INTEGER else number
