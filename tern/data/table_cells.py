"""Splits a CSV, a TSV or a workbook into rows of cells. Captions, catalogues and judgements all use it."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

from tern.data.columns import RawValue
from tern.errors import TernError, abridge
from tern.io.text import read_text

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

_ANY_SEPARATOR = "\t;|, "


class Dialect(NamedTuple):
    """How the lines of a table are split into cells."""

    separator: str
    quoted: bool = True  # False where quotation marks are text like any other
    strict: bool = True  # a quoted cell must end at its closing mark
    spaced: bool = False  # spaces may follow the separator, also before a quoted cell


class TableRow(NamedTuple):
    where: str  # its file and line, for messages
    number: int  # the number of its first line, from 1
    cells: list[str]  # stripped
    is_multiline: bool = False


def sniff_separator(lines: Sequence[str], candidates: str) -> str:
    """The separator that most of these lines have outside their quoted cells. In doubt, the earliest candidate."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(candidates)
    votes = []
    for line in lines:
        try:
            votes.append(sniffer.sniff(re.sub(r"\"[^\"]*\"|[\"']", "x", line), candidates).delimiter)
        except csv.Error:  # a single column
            votes.append(candidates[0])
    return mode(votes) if votes else candidates[0]


def split_rows(file: Path, lines: list[str], dialect: Dialect, start: int = 0) -> Iterator[TableRow]:
    """The rows in the `lines` of a file, from the line at index `start`."""
    reader = csv.reader(
        (line + "\n" for line in islice(lines, start, None)),
        delimiter=dialect.separator,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.spaced,
        strict=dialect.strict,
    )
    name = str(file)
    number = start + 1
    try:
        for cells in reader:
            last = start + reader.line_num
            yield TableRow(f"{name}, line {number}", number, [cell.strip() for cell in cells], last > number)
            number = last + 1
    except csv.Error as error:
        raise unsplittable(f"{name}, line {number}", str(error)) from None


def unsplittable(where: str, cause: str = "a quotation mark is not closed") -> TernError:
    return TernError(
        f'{where}: cannot split this row ({cause}). Put the text in quotation marks, and write those inside it as "".'
    )


def read_sheets(file: Path) -> dict[str, list[list[str]]]:
    """Each sheet of a workbook, as rows of text."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(file) as book:
            return {name: _cells_of(book.get_sheet_by_name(name)) for name in book.sheet_names}
    except CalamineError as error:
        raise TernError(f"{file} is not a readable workbook ({error}). Save it again, or as CSV.") from None


def read_table(file: Path) -> tuple[str, list[TableRow]]:
    """The separator and the rows of a table that may have no header, as TREC's files have none.

    Empty rows are left out, and so are the empty cells at the end of a row. A workbook counts as separated by tabs.
    """
    if file.name.lower().endswith(WORKBOOK_SUFFIXES):
        separator, rows = "\t", _rows_of_only_sheet(file)
    else:
        lines = read_text(file).split("\n")
        # Titles may lie above the table, so sniff its last three rows, ignoring a decimal comma at their end.
        last = islice((line for line in reversed(lines) if line.strip(_ANY_SEPARATOR)), 3)
        separator = sniff_separator([re.sub(r"([\t;| ]\d+),\d+\s*$", r"\1", line) for line in last], _ANY_SEPARATOR)
        rows = list(split_rows(file, lines, Dialect(separator, strict=False, spaced=True)))
    for row in rows:
        if row.is_multiline and any("\n" in cell and cell.count(separator) > 1 for cell in row.cells):
            raise unsplittable(row.where)  # an unclosed quotation mark has merged the following rows into the cell
        while row.cells and not row.cells[-1]:
            row.cells.pop()
    return separator, [row for row in rows if row.cells]


def _rows_of_only_sheet(file: Path) -> list[TableRow]:
    sheets = {name: rows for name, rows in read_sheets(file).items() if any(map(any, rows))}
    if len(sheets) > 1:
        raise TernError(f"{file} has tables on the sheets {abridge(list(sheets))}. Keep one.")
    rows = next(iter(sheets.values()), [])
    return [TableRow(f"{file}, row {number}", number, cells) for number, cells in enumerate(rows, 1)]


def _cells_of(sheet: Any) -> list[list[str]]:
    """A sheet's cells as text. A merged cell is repeated in each row."""
    rows = [list(map(_cell_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _cell_text(cell: object) -> str:
    """Whole numbers, such as ids, get no ".0"."""
    if isinstance(cell, str):
        return cell.strip()
    return RawValue(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
