"""CSV, TSV and Excel tables of captions or products, as programs and people save them."""

import ast
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tern.data.columns import Notation, RawValue
from tern.data.layout.containers import Container, Detected
from tern.data.layout.field_names import default_names, has_caption, has_image, is_photo_or_url
from tern.data.layout.overrides import Overrides
from tern.data.layout.photo_root import PhotoSearch
from tern.data.layout.records import Record, Skipped, drain
from tern.data.layout.role_detection import detect_roles
from tern.data.layout.roles import NO_ROLES, RawRecord, Roles, Subset, apply_roles
from tern.data.layout.splits import is_split, split_in_name
from tern.data.layout.table_header import (
    MAX_HEADER_ROW,
    SEPARATORS,
    is_header,
    is_photo_and_caption,
    opening_lines,
    opening_rows,
    table_start,
)
from tern.data.table_cells import Dialect, TableRow, read_sheets, sniff_separator, split_rows, unsplittable
from tern.errors import TernError, abridge
from tern.io.photo_files import is_photo_name
from tern.io.text import TextFile, read_text

log = logging.getLogger(__name__)

_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_LIST_OF_STRINGS = re.compile(rf"\[\s*(?:(?:{_STRING.pattern})\s*(?:,\s*)?)+\]")
_LIST_OF_NUMBERS = re.compile(r"\[[\d\s,.eE+-]*\]")


@dataclass(frozen=True)
class Columns:
    """Where a table begins, and what its columns are called."""

    start: int  # the index of the header's line, or of the first row's where there is no header
    names: tuple[str, ...]
    has_header: bool
    has_number_lists: bool  # a cell such as [1, 2] is a list, and not a text

    def describe(self, unit: str) -> str:
        return f"header in {unit} {self.start + 1}" if self.has_header else "no header"

    def raw_records(self, rows: Iterable[TableRow], subset: Subset) -> Iterator[RawRecord]:
        """Name the cells of `rows`, which begin at the index `start`."""
        names = list(self.names)
        first_places: dict[str, int] = {}
        for place, name in enumerate(names):
            first_places.setdefault(name, place)
        keys = [name if first_places[name] == place else f"{name}_{place}" for place, name in enumerate(names)]
        width = max((place + 1 for place, name in enumerate(names) if name), default=0)
        for row in rows:
            # Concatenated files repeat their header.
            if any(row.cells) and not (self.has_header and row.cells == names):
                values = map(self._value_of, _fit_to_header(row, names, width))
                yield RawRecord(row.where, dict(zip(keys, values, strict=False)), Notation.CELLS, subset)

    def _value_of(self, cell: str) -> object:
        """What a cell holds as JSON, or as a list that Python or NumPy printed; otherwise the cell itself."""
        if not cell.startswith(("[", '{"')):
            return cell
        if cell.startswith(('{"', '[{"', '["')) or (self.has_number_lists and _LIST_OF_NUMBERS.fullmatch(cell)):
            with suppress(ValueError, RecursionError):
                return json.loads(cell, parse_int=RawValue, parse_float=RawValue)
        if _LIST_OF_STRINGS.fullmatch(cell):
            with suppress(ValueError):
                return json.loads(cell)
            # One by one, since NumPy prints no commas and Python would join its strings.
            with suppress(ValueError, SyntaxError):
                return [ast.literal_eval(string) for string in _STRING.findall(cell)]
        return cell


class LastCaption(NamedTuple):
    """A caption in the last column of a CSV, which may hold commas without being quoted."""

    column: int  # its index
    may_follow_prose: bool  # if False, prose in an earlier cell rules out the repair: the commas may belong to it

    def overflows(self, cells: list[str]) -> bool:
        """Whether the row has extra cells that are really the rest of the caption."""
        extra = cells[self.column + 1 :]
        if not any(extra) or any(is_photo_or_url(cell) or is_split(cell) for cell in extra):
            return False
        before = cells[1 : self.column]
        return self.may_follow_prose or all(
            cell.isdecimal() or is_split(cell) or is_photo_name(cell) for cell in before
        )


@dataclass(frozen=True)
class Table(Container):
    """A CSV, a TSV or the like."""

    path: Path
    encoding: str
    dialect: Dialect
    last_caption: LastCaption | None
    columns: Columns
    subset: Subset
    roles: Roles = NO_ROLES

    name = "a table"

    @property
    def paths(self) -> list[Path]:
        return [self.path]

    def details(self) -> dict[str, str]:
        quoting = "" if self.dialect.quoted else " without quoting"
        separator = f"separated by {self.dialect.separator!r}{quoting}"
        return {"dialect": f"{self.encoding}; {separator}; {self.columns.describe('line')}"}

    def records(self) -> Iterator[Record | Skipped]:
        lines = read_text(self.path, self.encoding).split("\n")
        rows = _repaired_rows(self.path, lines, self.columns.start, self.dialect, self.last_caption)
        return apply_roles(self.raw_records(rows), self.roles)

    def raw_records(self, rows: Iterable[TableRow]) -> Iterator[RawRecord]:
        return self.columns.raw_records(rows, self.subset)


class Sheet(NamedTuple):
    """A workbook's sheet that is read."""

    name: str
    columns: Columns
    subset: Subset


@dataclass(frozen=True)
class Workbook(Container):
    """An Excel or OpenDocument file: its one sheet with a table, or a sheet for each split."""

    path: Path
    sheets: tuple[Sheet, ...]
    roles: Roles = NO_ROLES

    name = "a workbook"

    @property
    def paths(self) -> list[Path]:
        return [self.path]

    def details(self) -> dict[str, str]:
        return {"dialect": "; ".join(f"sheet {sheet.name}, {sheet.columns.describe('row')}" for sheet in self.sheets)}

    def records(self) -> Iterator[Record | Skipped]:
        return apply_roles(self.raw_records(read_sheets(self.path)), self.roles)

    def raw_records(self, cells_by_sheet: dict[str, list[list[str]]]) -> Iterator[RawRecord]:
        for sheet in self.sheets:
            start = sheet.columns.start
            numbered = enumerate(cells_by_sheet[sheet.name][start:], start + 1)
            rows = (TableRow(_row_place(self.path, sheet.name, number), number, cells) for number, cells in numbered)
            yield from sheet.columns.raw_records(rows, sheet.subset)


def _row_place(file: Path, sheet: str, number: int) -> str:
    return f"{file}, sheet {sheet}, row {number}"


def _repaired_rows(
    file: Path, lines: list[str], start: int, dialect: Dialect, last_caption: LastCaption | None
) -> Iterator[TableRow]:
    """Like `split_rows`, but rejoins a caption in the last column that its unquoted commas have split."""
    rejoined = []
    for row in split_rows(file, lines, dialect, start):
        if row.is_multiline:
            if any(_swallows_rows(cell, column, dialect.separator) for column, cell in enumerate(row.cells)):
                raise unsplittable(row.where)
        elif last_caption and last_caption.overflows(row.cells):
            caption = lines[row.number - 1].split(",", last_caption.column)[-1].strip()
            if not caption.startswith('"'):  # after a quoted caption, the extra cells are real fields
                row.cells[last_caption.column :] = [caption]
                rejoined.append(row.number)
        yield row
    if rejoined:
        log.warning("%s has unquoted commas, which are read as part of the caption: line %s.", file, abridge(rejoined))


def _swallows_rows(cell: str, column: int, separator: str) -> bool:
    """Whether a cell's further lines are really rows, which an unclosed quotation mark has merged into it.

    Such a line names a photo, outside any HTML, and reaches at least to the cell's `column`.
    """
    lines = cell.split("\n")
    if all(is_photo_name(line.rstrip(",;| ")) for line in lines if line):
        return False  # a product's photos, one a line
    rows = [line.split(separator) for line in lines[1:] if line.count(separator) >= max(column, 1)]
    return any(is_photo_name(piece) and "<" not in piece for row in rows for piece in row)


def _fit_to_header(row: TableRow, names: list[str], width: int) -> list[str]:
    """The row's cells, repaired to fill the `width` named columns. Refuses a row whose repair would be a guess."""
    cells = row.cells
    if len(cells) >= width and not any(cells[width:]):
        return cells
    # One row of Kaggle's Flickr30k lacks the separator between the caption's number and its text.
    if len(cells) == len(names) - 1 and names[-2].lower().endswith("number"):
        number_and_text = re.fullmatch(r"(\d+)\s+(.+)", cells[-1])
        if number_and_text:
            log.warning("%s lacks its last separator; read %r as the caption.", row.where, number_and_text[2])
            return [*cells[:-1], *number_and_text.groups()]
    if len(cells) < width and any(map(is_photo_name, cells)):  # a real row, not the rest of a broken caption
        return cells + [""] * (width - len(cells))
    raise TernError(
        f"{row.where}: expected {width} fields but found {len(cells)}, the first being {cells[0]!r:.40}. "
        "Add what is missing, or put quotation marks around a caption that holds the separator or a line break."
    )


# Detection


def detect_table(file: TextFile, subset: Subset, overrides: Overrides, search: PhotoSearch) -> Detected | None:
    """None if the text is not a table."""
    start = table_start(opening_rows(file.text), overrides)
    if start is None:
        return None
    dialect, last_caption, rows = _detect_dialect(file, start, overrides)
    if overrides.is_catalogue:
        _check_is_not_cut_short(file, rows)
    table = Table(file.path, file.encoding, dialect, last_caption, _detect_columns(rows[0], overrides), subset)
    roles, records = detect_roles(str(file.path), table.raw_records(drain(rows)), overrides, search)
    return Detected(replace(table, roles=roles), records)


def _check_is_not_cut_short(file: TextFile, rows: list[TableRow]) -> None:
    """A last row that alone lacks cells, and its line end too, may also have only a part of its last value."""
    if len(rows) < 3 or file.text.endswith("\n"):
        return
    width = len(rows[0].cells)
    short_rows = [row for row in rows if any(row.cells) and len(row.cells) < width]
    if short_rows == rows[-1:]:
        raise TernError(
            f"{rows[-1].where}: the file is cut short, after {len(rows[-1].cells)} of this row's {width} fields. "
            "Write it again, or end it with a line break if it is whole."
        )


def _detect_dialect(
    file: TextFile, start: int, overrides: Overrides
) -> tuple[Dialect, LastCaption | None, list[TableRow]]:
    """Also returns the rows, since only splitting them all shows whether the file follows CSV's quoting."""
    lines = file.text.split("\n")
    # If the first row is data, ignore what follows the photo's name: a caption's punctuation would mislead the sniffer.
    first = re.sub(r"^([^\t]*?\.\w{3,4}\"? *[\t|;,]).*", r"\1", opening_lines(file.text)[start])
    separator = sniff_separator([first], SEPARATORS)
    dialect = Dialect(separator, spaced=separator in ",;")
    last_caption = None
    if separator == ",":
        last_caption = _last_caption(next(split_rows(file.path, lines, dialect, start)).cells, overrides)
    try:
        return dialect, last_caption, list(_repaired_rows(file.path, lines, start, dialect, last_caption))
    except TernError:
        if separator in ",;":
            raise
    # Tabs and pipes are mostly written without quoting, so a caption may open with a quotation mark.
    dialect = dialect._replace(quoted=False)
    rows = list(split_rows(file.path, lines, dialect, start))
    log.warning("%s does not follow CSV's quoting, so its quotation marks are kept as text.", file.path)
    return dialect, None, rows


def _last_caption(first_row: list[str], overrides: Overrides) -> LastCaption | None:
    """None unless the last column is the caption."""
    if is_photo_and_caption(first_row):
        return LastCaption(1, may_follow_prose=True)
    if has_caption(first_row[-1:], overrides.caption_field):
        return LastCaption(len(first_row) - 1, may_follow_prose=bool(overrides.caption_field))
    # Of two columns, the second is the caption whatever its name; but a catalogue's may be a price.
    if len(first_row) == 2 and not (overrides.is_catalogue and first_row[0]):
        return LastCaption(1, may_follow_prose=True)
    return None


def detect_workbook(file: Path, subset: Subset, overrides: Overrides, search: PhotoSearch) -> Detected:
    cells_by_sheet = read_sheets(file)
    starts = _sheets_to_read(file, cells_by_sheet, overrides)
    sheets = []
    for name, start in starts.items():
        first = TableRow(_row_place(file, name, start + 1), start + 1, cells_by_sheet[name][start])
        sheet_subset = Subset(split_in_name(name)) if len(starts) > 1 else subset
        sheets.append(Sheet(name, _detect_columns(first, overrides), sheet_subset))
    workbook = Workbook(file, tuple(sheets))
    roles, records = detect_roles(str(file), workbook.raw_records(cells_by_sheet), overrides, search)
    return Detected(replace(workbook, roles=roles), records)


def _sheets_to_read(file: Path, sheets: dict[str, list[list[str]]], overrides: Overrides) -> dict[str, int]:
    """Map sheets' names to their first row's index, for the one sheet with captions or for one sheet per split."""
    starts = {}
    for name, rows in sheets.items():
        start = table_start(rows[:MAX_HEADER_ROW], overrides)
        if start is not None:
            starts[name] = start
    best = [name for name, start in starts.items() if is_header(sheets[name][start], overrides)]
    if overrides.is_catalogue and not best:
        best = [name for name in starts if any(any(map(is_photo_name, row)) for row in sheets[name])]
    best = best or list(starts)
    if all(map(split_in_name, best)):
        best = [name for name in starts if split_in_name(name)]
    elif len(best) > 1:
        raise TernError(f"{file} has tables on the sheets {abridge(best)}. Keep one, or name each for a split.")
    return {name: starts[name] for name in best}


def _detect_columns(first: TableRow, overrides: Overrides) -> Columns:
    """The first row names the columns, unless it holds a photo."""
    has_header = not any(map(is_photo_or_url, first.cells))
    names = first.cells if has_header else default_names(first.cells, numbered=overrides.chooses_roles)
    for name in names:
        if has_image([name], overrides) and names.count(name) > 1:
            raise TernError(f"{first.where}: two fields are named {name!r}. Rename or remove one.")
    return Columns(first.number - 1, tuple(names), has_header, has_number_lists=overrides.is_catalogue)
