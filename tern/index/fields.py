"""Photos' typed fields, and a segment's postings: its rows, sorted by each field's values."""

import bisect
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tern.errors import TernError

POSTINGS = "fields.arrow"
OWNER = ""  # under this name, which no field can have, captions are listed by their image's id
_MOST_EXACT = 2**53

Key = bytes | float  # a value as postings sort it


@dataclass(frozen=True)
class FieldSummary:
    name: str
    kind: str  # text, number, date or boolean
    values: list[Any] | None  # all of them, in order, where there are few
    low: Any = None  # of a number or a date
    high: Any = None


def key_of(value: Any) -> Key:
    return value.encode(errors="surrogatepass") if isinstance(value, str) else float(value)


def value_of(key: Key, kind: str) -> Any:
    if isinstance(key, bytes):
        return key.decode(errors="surrogatepass")
    return bool(key) if kind == "boolean" else int(key) if key.is_integer() else key


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] * (value is not None)


def checked_fields(given: object, kinds: dict[str, str]) -> dict[str, Any]:
    """A program's fields as JSON values. Each must be of its field's kind, and new fields are added to `kinds`."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name for name in given):
        raise TernError(f"A photo's fields are a dict with names as keys; got {given!r:.80}.")
    fields = {}
    for name, value in given.items():
        is_list = isinstance(value, list | tuple)
        if values := [_checked(name, own, kinds) for own in (value if is_list else [value]) if own is not None]:
            fields[name] = values if is_list else values[0]
    return fields


def _checked(name: str, value: Any, kinds: dict[str, str]) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str) and kinds.get(name) == "date":
        try:
            value = date.fromisoformat(value) if len(value) <= 10 else datetime.fromisoformat(value)
        except ValueError:
            raise TernError(f"The field {name!r} holds dates, such as 2024-05-31; got {value!r:.80}.") from None
    types: dict[str, Any] = {"boolean": bool, "number": int | float, "date": date, "text": str}
    kind = next((kind for kind, own in types.items() if isinstance(value, own)), None)
    if kind is None or (
        abs(value) > _MOST_EXACT if type(value) is int else kind == "number" and not math.isfinite(value)
    ):
        raise TernError(
            f"The field {name!r} is {value!r:.80}. Give text, a finite number up to 2**53, a date, True or False, "
            "or a list of those."
        )
    if kinds.setdefault(name, kind) != kind:
        raise TernError(f"The field {name!r} is of the kind {kinds[name]}, and {value!r:.80} is of the kind {kind}.")
    return value.isoformat() if kind == "date" else value


def write_postings(folder: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """`rows` holds each row's fields. Without any, nothing is written."""
    lists = defaultdict[tuple[str, bool], tuple[list[Key], list[int]]](lambda: ([], []))
    for row, fields in enumerate(rows):
        for name, value in fields.items():
            for own in listed(value):
                keys, places = lists[name, isinstance(own, str)]
                keys.append(key_of(own))
                places.append(row)
    (folder / POSTINGS).unlink(missing_ok=True)
    if not lists:
        return
    import pyarrow as pa

    names = json.dumps(list(lists))
    schema = pa.schema({"text": pa.large_binary(), "number": pa.float64(), "row": pa.int64()}, {"fields": names})
    with (folder / POSTINGS).open("wb") as stream, pa.ipc.new_file(stream, schema) as writer:
        for (_, is_text), (keys, places) in lists.items():
            used, unused = ("text", "number") if is_text else ("number", "text")
            columns = {used: keys, unused: pa.nulls(len(keys), schema.field(unused).type), "row": places}
            writer.write_batch(pa.record_batch(columns, schema=schema).sort_by(used))


class Postings:
    """Memory-mapped. A field's rows within a range of values are found by bisection."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / POSTINGS
        self._bytes = np.memmap(self._file, np.uint8, "r") if self._file.exists() else None  # an update may remove it
        if self._bytes is not None and not self._bytes[-16:].tobytes().endswith(b"ARROW1"):
            raise ValueError(f"{POSTINGS} is cut short")

    @cached_property
    def _lists(self) -> dict[tuple[str, bool], tuple[Any, np.ndarray]]:
        if self._bytes is None:
            return {}
        import pyarrow as pa  # slow to import, and only a filter needs it

        lists = {}
        try:
            reader = pa.ipc.open_file(pa.py_buffer(self._bytes))
            for place, (name, is_text) in enumerate(json.loads(reader.schema.metadata[b"fields"])):
                batch = reader.get_batch(place)
                lists[name, is_text] = batch["text" if is_text else "number"], batch["row"].to_numpy()
        except (ValueError, OSError) as error:
            raise TernError(f"{self._file} is damaged ({error}). Restore it, or make the index anew.") from error
        return lists

    def between(self, name: str, low: Key, high: Key) -> np.ndarray:
        """The rows with a value from `low` up to, but without, `high`."""
        keys, rows = self._lists.get((name, isinstance(low, bytes)), ((), np.arange(0)))
        start, end = (bisect.bisect_left(keys, bound, key=lambda own: own.as_py()) for bound in (low, high))
        return rows[start:end]

    def distinct(self, name: str, is_text: bool, alive: np.ndarray, most: int) -> list[Key]:
        """The lowest `most` values among the rows that are `alive`, and then the highest."""
        keys, rows = self._lists.get((name, is_text), ((), np.arange(0)))
        places, start, found = np.flatnonzero(alive[rows]), 0, list[Key]()
        while start < len(places) and len(found) < most:
            found.append(keys[int(places[start])].as_py())
            start = int(np.searchsorted(places, bisect.bisect_right(keys, found[-1], key=lambda own: own.as_py())))
        return [*found, keys[int(places[-1])].as_py()] if found else []
