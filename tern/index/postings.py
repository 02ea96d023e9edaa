"""A segment's inverted index on fields: for each field, its rows sorted by value, so that filters use binary search."""

import bisect
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tern.errors import TernError
from tern.index.fields import SortKey, as_list, fold_case, sort_key, value_of
from tern.runtime.batching import batches_of

POSTINGS_FILE = "fields.arrow"
IMAGE_OF_CAPTION = ""  # a pseudo-field for the id of a caption's image. No real field can have an empty name
_ROWS_PER_BATCH = 65_536
_CACHED_RANGES = 16_384


def write_postings(folder: Path, fields_of_rows: Iterable[Mapping[str, Any]]) -> None:
    """Write an Arrow file with one record batch for each field. Where no row has a field, there is no file."""
    chunks: dict[tuple[str, bool], list[Any]] = defaultdict(list)
    for field, chunk in _unsorted_chunks(fields_of_rows):
        chunks[field].append(chunk)
    (folder / POSTINGS_FILE).unlink(missing_ok=True)
    if not chunks:
        return
    import pyarrow as pa

    schema = _schema().with_metadata({"fields": json.dumps(list(chunks))})
    with (folder / POSTINGS_FILE).open("wb") as stream, pa.ipc.new_file(stream, schema) as writer:
        for name, is_text in list(chunks):
            batch = pa.concat_batches(chunks.pop((name, is_text)))
            writer.write_batch(batch.sort_by("text" if is_text else "number"))


def _unsorted_chunks(fields_of_rows: Iterable[Mapping[str, Any]]) -> Iterator[tuple[tuple[str, bool], Any]]:
    """Pairs of (a field's name, whether the values are text) and an Arrow batch of some of its values and rows.

    Arrow holds a value in a fraction of the memory that Python needs.
    """
    numbered = enumerate(fields_of_rows)
    while block := list(itertools.islice(numbered, _ROWS_PER_BATCH)):
        keys: dict[tuple[str, bool], list[SortKey]] = defaultdict(list)
        rows: dict[tuple[str, bool], list[int]] = defaultdict(list)
        for row, fields in block:
            for name, values in fields.items():
                for value in as_list(values):
                    field = (name, isinstance(value, str))
                    keys[field].append(sort_key(value))
                    rows[field].append(row)
        for field in keys:
            _, is_text = field
            yield field, _chunk(keys[field], rows[field], is_text)


def _chunk(keys: list[SortKey], rows: list[int], is_text: bool) -> Any:
    import pyarrow as pa

    schema = _schema()
    used, unused = ("text", "number") if is_text else ("number", "text")
    columns = {used: keys, unused: pa.nulls(len(rows), schema.field(unused).type), "row": rows}
    return pa.record_batch(columns, schema=schema)


def _schema() -> Any:
    import pyarrow as pa

    return pa.schema({"text": pa.large_binary(), "number": pa.float64(), "row": pa.int64()})


class _PostingList(NamedTuple):
    keys: Any  # a sorted Arrow array
    rows: np.ndarray  # the row of each key


_NO_POSTINGS = _PostingList((), np.arange(0))


class Postings:
    """Reads what `write_postings` wrote, memory-mapped."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / POSTINGS_FILE
        self._spelling_tables: dict[str, Any] = {}  # by field, each made on first use
        # Each round of `group_by` asks again for the values of all earlier rounds.
        self._recent_rows: dict[tuple[str, SortKey, SortKey], np.ndarray] = {}
        # Mapped now and parsed on first use, since an update may remove the file in between.
        self._bytes = np.memmap(self._file, np.uint8, "r") if self._file.exists() else None
        if self._bytes is not None and not self._bytes[-16:].tobytes().endswith(b"ARROW1"):
            raise ValueError(f"{POSTINGS_FILE} is cut short")

    def rows_between(self, field: str, low: SortKey, high: SortKey) -> np.ndarray:
        """The rows with `low` <= value < `high`."""
        rows = self._recent_rows.get((field, low, high))
        if rows is None:
            keys, all_rows = self._lists.get((field, isinstance(low, bytes)), _NO_POSTINGS)
            start = bisect.bisect_left(keys, low, key=_as_python)
            end = bisect.bisect_left(keys, high, key=_as_python)
            if len(self._recent_rows) >= _CACHED_RANGES:
                self._recent_rows = {}
            rows = self._recent_rows[field, low, high] = all_rows[start:end]
        return rows

    def has_value(self, field: str, deleted: np.ndarray) -> bool:
        """Whether any row has the field, apart from the `deleted` ones. The first batch nearly always tells."""
        lists = [self._lists.get((field, is_text), _NO_POSTINGS) for is_text in (True, False)]
        batches = (batch for _, rows in lists for batch in batches_of(rows, _ROWS_PER_BATCH))
        return any(not np.isin(batch, deleted).all() for batch in batches)

    def spellings(self, field: str, text: str) -> list[str]:
        """The field's values that equal `text`, but for letter case and Unicode's normal form."""
        if field not in self._spelling_tables:
            self._spelling_tables[field] = self._spelling_table(field)
        table = self._spelling_tables[field]
        key = sort_key(fold_case(text))
        start = bisect.bisect_left(table["folded"], key, key=_as_python)
        end = bisect.bisect_right(table["folded"], key, key=_as_python)
        return [value_of(value, "text") for value in table["value"][start:end].to_pylist()]

    def distinct_keys(self, field: str, is_text: bool, live_mask: np.ndarray, limit: int) -> list[SortKey]:
        """The lowest `limit` values among the rows that `live_mask` marks, followed by the highest."""
        keys, rows = self._lists.get((field, is_text), _NO_POSTINGS)
        live_positions = np.flatnonzero(live_mask[rows])
        if not len(live_positions):
            return []
        lowest: list[SortKey] = []
        cursor = 0
        while cursor < len(live_positions) and len(lowest) < limit:
            key = keys[int(live_positions[cursor])].as_py()
            lowest.append(key)
            next_value_start = bisect.bisect_right(keys, key, key=_as_python)
            cursor = int(np.searchsorted(live_positions, next_value_start))
        return [*lowest, keys[int(live_positions[-1])].as_py()]

    def _spelling_table(self, field: str) -> Any:
        """An Arrow table of the field's distinct values, sorted by their folded forms."""
        import pyarrow as pa

        keys, _ = self._lists.get((field, True), _NO_POSTINGS)
        values = pa.array(keys, pa.large_binary()).unique()
        folded = [sort_key(fold_case(value_of(value, "text"))) for value in values.to_pylist()]
        return pa.table({"folded": pa.array(folded, pa.large_binary()), "value": values}).sort_by("folded")

    @cached_property
    def _lists(self) -> dict[tuple[str, bool], _PostingList]:
        if self._bytes is None:
            return {}
        import pyarrow as pa  # slow to import, and only a filter needs it

        lists = {}
        try:
            reader = pa.ipc.open_file(pa.py_buffer(self._bytes))
            for number, (name, is_text) in enumerate(json.loads(reader.schema.metadata[b"fields"])):
                batch = reader.get_batch(number)
                lists[name, is_text] = _PostingList(batch["text" if is_text else "number"], batch["row"].to_numpy())
        except (ValueError, OSError) as error:
            raise TernError(f"{self._file} is damaged ({error}). Restore it, or make the index anew.") from error
        return lists


def _as_python(scalar: Any) -> SortKey:
    return scalar.as_py()
