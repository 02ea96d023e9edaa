"""Parses JSON and JSON Lines so that numbers stay as they are written, as ids must, and errors name their line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tern.data.columns import RawValue
from tern.errors import TernError
from tern.io.text import read_text, read_text_file

_NOT_SPACE = re.compile(r"\S")
_UNUSED_KEYS = ("tokens", "segmentation")


def _without_bulk(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop Karpathy's `tokens` and COCO's `segmentation`, which would take more memory than all the rest."""
    if "sentid" in fields or ("bbox" in fields and "image_id" in fields):
        for key in _UNUSED_KEYS:
            fields.pop(key, None)
    return fields


_DECODER = json.JSONDecoder(
    object_hook=_without_bulk,
    parse_int=RawValue,
    parse_float=lambda number: RawValue(number.removesuffix(".0").replace("E", "e")),  # pandas writes an id as 12.0
    parse_constant=lambda _: None,  # pandas writes an empty cell as NaN
    strict=False,
)


class JsonFile(NamedTuple):
    """A parsed file. JSON has one top-level value, and JSON Lines has one per line."""

    path: Path
    encoding: str
    values: list[Any]
    lines: list[int]  # the number of the line on which each value begins


def read_json_file(file: Path, code_page: str | None = None) -> JsonFile:
    """Parse a whole file. `code_page` is as for `read_text_file`."""
    _, encoding, text = read_text_file(file, code_page)
    parsed = JsonFile(file, encoding, [], [])
    for line, value in parse_json(text, str(file)):
        parsed.lines.append(line)
        parsed.values.append(value)
    return parsed


def json_values(file: Path) -> Iterator[tuple[int, Any]]:
    """Read a file, and yield its top-level values as `parse_json` does."""
    return parse_json(read_text(file), str(file))


def parse_json(text: str, file: str) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) for each top-level value, of which JSON Lines has many. Numbers stay text."""
    line = 1
    start = end = 0
    while opening := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, opening.start())
        start = opening.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise TernError(
                f"{file}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
                "Mend it there, or fetch the file again if it was cut short."
            ) from None
        except RecursionError:
            raise TernError(f"{file}, line {line}: the JSON is nested too deeply. Flatten it.") from None
        yield line, value


def read_json_object(file: Path) -> dict[str, Any]:
    """The one object that a file must hold."""
    values = read_json_file(file).values
    if len(values) != 1 or not isinstance(values[0], dict):
        raise TernError(f"{file} should hold one JSON object. Fetch it again.")
    return values[0]


def objects_under(where: str, holder: dict[str, Any], key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (location, object) for each object in the list `holder[key]`. The location is for error messages."""
    items = holder.get(key)
    if not isinstance(items, list):
        raise TernError(f'{where}: "{key}" is missing or is not a list. Add it, as a list of objects.')
    for number, item in enumerate(items):
        place = f"{where}, {key}[{number}]"
        if not isinstance(item, dict):
            raise TernError(f"{place} is not a JSON object. Mend or remove it.")
        yield place, item


def holds_objects(value: Any) -> bool:
    """Whether this is a list of objects, to judge by its first item."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
