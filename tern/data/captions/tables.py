"""CSV and TSV, as programs and spreadsheets save them."""

import ast
import csv
import io
import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tern.data.captions.builder import CollectionBuilder
from tern.data.captions.records import Columns, Part, add_record, find_columns, is_photo_name
from tern.errors import TernError

log = logging.getLogger(__name__)

_SEPARATORS = "\t,;|"
_HEADER_LINES = 50  # how far down the header may lie, below titles and notes
_HEADER_CHARACTERS = 2**16
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_LIST = re.compile(rf"\[\s*(?:(?:{_STRING.pattern})\s*(?:,\s*)?)+\]")


@dataclass(frozen=True, kw_only=True)
class Header:
    separator: str
    columns: Columns
    names: list[str]
    lines_above: int  # the lines before the first row, the header's own included


def find_header(file: Path, text: str) -> Header | None:
    """The first line that names an image and a caption column, or a first row of a photo and a caption."""
    lines = text[:_HEADER_CHARACTERS].split("\n")[:_HEADER_LINES]
    for number, line in enumerate(lines):
        for separator in _SEPARATORS:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            if any(map(is_photo_name, cells)):
                if len(cells) == 2 and is_photo_name(cells[0]) and " " in cells[1] and not any(lines[:number]):
                    columns = Columns(image_id=0, file=0, captions=(1,))
                    return Header(separator=separator, columns=columns, names=["", ""], lines_above=number)
            elif found := find_columns(f"{file}, line {number + 1}", cells):
                return Header(separator=separator, columns=found, names=cells, lines_above=number + 1)
    return None


def read_table(file: Path, text: str, header: Header, part: Part, builder: CollectionBuilder) -> None:
    try:
        rows = list(_rows(file, text, header, quoted=True))
    except TernError:
        if header.separator in ",;":
            raise
        # Tabs and pipes are mostly written without quoting, so a caption may open with a quotation mark.
        rows = list(_rows(file, text, header, quoted=False))
        log.warning("%s does not follow CSV's quoting, so its quotation marks are kept as text.", file)
    for where, cells in rows:
        if any(cells) and cells != header.names:  # files that were joined repeat their header
            values: list[object] = list(_fit(where, cells, header))
            for position in header.columns.captions:
                values[position] = _caption_or_list(str(values[position]))
            add_record(where, values, header.columns, part, builder)


def _rows(file: Path, text: str, header: Header, *, quoted: bool) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(
        islice(io.StringIO(text), header.lines_above, None),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.separator in ",;",
        strict=True,
    )
    while True:
        where = f"{file}, line {header.lines_above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
            if cells and any(_swallows_rows(cell, header.separator) for cell in cells):
                raise csv.Error("a quotation mark is not closed")
        except csv.Error as error:
            raise TernError(
                f"{where}: cannot split this row ({error}). "
                'Put the caption in quotation marks, and write those inside it as "".'
            ) from None
        if cells is None:
            return
        yield where, [cell.strip() for cell in cells]


def _swallows_rows(cell: str, separator: str) -> bool:
    """Whether a cell's further lines are really rows, which a stray quotation mark has drawn in."""
    lines = cell.split("\n")[1:]
    return any(any(map(is_photo_name, line.split(separator))) for line in lines if separator in line)


def _fit(where: str, cells: list[str], header: Header) -> list[str]:
    """The row's cells, padded or repaired to fit the header. Refuses a row whose repair would be a guess."""
    width = len(header.names)
    named = max((position + 1 for position, name in enumerate(header.names) if name), default=width)
    if len(cells) >= named and not any(cells[named:]):
        return cells
    # One row of Kaggle's Flickr30k lacks the separator between the caption's number and its text.
    numbered = len(cells) == width - 1 and header.names[-2].lower().endswith("number")
    if numbered and (joined := re.fullmatch(r"(\d+)\s+(.+)", cells[-1])):
        log.warning("%s lacks its last separator; read %r as the caption.", where, joined[2])
        return [*cells[:-1], *joined.groups()]
    if len(cells) < named and _ends_early(cells, header.columns):
        return cells + [""] * (width - len(cells))
    raise TernError(
        f"{where}: expected {named} fields but found {len(cells)}. Add what is missing, "
        f"or put quotation marks around a caption that holds {header.separator!r} or a line break."
    )


def _ends_early(cells: list[str], columns: Columns) -> bool:
    """Whether a short row only leaves off empty cells, rather than being the rest of a broken caption."""
    return columns.file is not None and columns.file < len(cells) and is_photo_name(cells[columns.file])


def _caption_or_list(cell: str) -> object:
    """The cell's captions if it holds a list, as JSON or as Python or NumPy print one; otherwise the cell itself."""
    if _LIST.fullmatch(cell):
        with suppress(ValueError):
            return json.loads(cell)
        # One by one, since NumPy prints no commas and Python would join its strings.
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(string) for string in _STRING.findall(cell)]
    return cell
