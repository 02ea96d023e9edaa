"""CSV, TSV and Excel workbooks, as programs and people save them."""

import ast
import csv
import io
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from tern.data.captions.fields import FieldNames, has_caption, has_image, is_url, names_a_photo
from tern.data.captions.records import Part, Record
from tern.data.captions.splits import is_split, split_in_name
from tern.data.columns import Notation
from tern.errors import TernError, abridge
from tern.io.photo_files import is_photo_name
from tern.io.text import separator_of

log = logging.getLogger(__name__)

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SEPARATORS = "\t|;,"
_HEADER_LINES = 50  # how far down the header may lie, below titles and notes
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_LIST = re.compile(rf"\[\s*(?:(?:{_STRING.pattern})\s*(?:,\s*)?)+\]")
_PLAIN_LIST = re.compile(r"\[[\d\s,.eE+-]*\]")

Row = tuple[str, list[str]]  # its file and line, and its cells


def is_caption_table(text: str, chosen: FieldNames) -> bool:
    """Whether the text surely holds captions, and so wins over whatever else lies in its folder."""
    rows = _opening_rows(text)
    return _is_plain_pair(next(filter(any, rows), [])) or any(
        _is_header(row, chosen) and has_caption(row, chosen, or_title=False) for row in rows
    )


def table_records(file: Path, text: str, chosen: FieldNames, part: Part) -> Iterator[Record] | None:
    """None if the text is no table."""
    if (start := _table_start(_opening_rows(text), chosen)) is None:
        return None
    # Of a row without a header, the caption is left out: its punctuation would mislead.
    first = re.sub(r"^([^\t]*?\.\w{3,4}\"? *[\t|;,]).*", r"\1", text.split("\n", start + 1)[start])
    separator = separator_of(first, _SEPARATORS)
    try:
        rows = list(_rows(file, text, start, separator, chosen, quoted=True))
    except TernError:
        if separator in ",;":
            raise
        # Tabs and pipes are mostly written without quoting, so a caption may open with a quotation mark.
        rows = list(_rows(file, text, start, separator, chosen, quoted=False))
        log.warning("%s does not follow CSV's quoting, so its quotation marks are kept as text.", file)
    return _records(rows, chosen, part._replace(notation=Notation.CELLS if separator == "," else Notation.COMMA_CELLS))


def read_sheets(file: Path) -> dict[str, list[list[str]]]:
    """Each sheet of a workbook, as rows of text."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(file) as book:
            return {name: _cells_of(book.get_sheet_by_name(name)) for name in book.sheet_names}
    except CalamineError as error:
        raise TernError(f"{file} is not a readable workbook ({error}). Save it again, or as CSV.") from None


def workbook_records(file: Path, chosen: FieldNames, part: Part) -> Iterator[Record]:
    """The one sheet that holds captions, or one for each split."""
    sheets = read_sheets(file)
    starts = {name: _table_start(rows[:_HEADER_LINES], chosen) for name, rows in sheets.items()}
    tables = {name: start for name, start in starts.items() if start is not None}
    named = [name for name, start in tables.items() if _is_header(sheets[name][start], chosen)]
    if chosen.catalogue and not named:
        named = [name for name in tables if any(any(map(is_photo_name, row)) for row in sheets[name])]
    named = named or list(tables)
    by_split = all(map(split_in_name, named))
    tables = {name: start for name, start in tables.items() if name in named or (by_split and split_in_name(name))}
    if len(tables) > 1 and not all(map(split_in_name, tables)):
        raise TernError(f"{file} has tables on the sheets {abridge(list(tables))}. Keep one, or name each for a split.")
    for name, start in tables.items():
        rows = [(f"{file}, sheet {name}, row {number}", cells) for number, cells in enumerate(sheets[name], 1)]
        own = Part(split_in_name(name)) if len(tables) > 1 else part
        yield from _records(rows[start:], chosen, own._replace(notation=Notation.COMMA_CELLS))


def _cells_of(sheet: Any) -> list[list[str]]:
    """A sheet as text. An id that became a number has no ".0", and a merged cell counts in each of its rows."""
    rows = [
        [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip() for cell in row]
        for row in sheet.to_python(skip_empty_area=False)
    ]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _opening_rows(text: str) -> list[list[str]]:
    """Cut at every separator, since which one is meant is not known yet."""
    lines = text[: 2**16].split("\n")[:_HEADER_LINES]
    return [[cell.strip(' "') for cell in re.split(f"[{_SEPARATORS}]", line)] for line in lines]


def _is_header(cells: list[str], chosen: FieldNames) -> bool:
    named = has_image(cells, chosen) and has_caption(cells, chosen)
    return named and not any(map(names_a_photo, cells))


def _is_plain_pair(cells: list[str]) -> bool:
    """Whether the row is a photo and a caption, which its punctuation may have cut into pieces."""
    is_prose = " " in " ".join(cells[1:]).strip() and not any(own.isdecimal() or is_split(own) for own in cells[1:])
    return is_prose and is_photo_name(cells[0])


def _table_start(rows: Sequence[list[str]], chosen: FieldNames) -> int | None:
    """The header's row, below any titles; or the first row of data, where there is no header."""
    full = [place for place, cells in enumerate(rows) if sum(map(bool, cells)) > 1]
    if chosen.catalogue and (start := _catalogue_start(rows, full, chosen)) is not None:
        return start
    if not full or _is_plain_pair(rows[full[0]]):
        return full[0] if full else None
    if named := [place for place in full if _is_header(rows[place], chosen)]:
        return named[0]
    if data := [order for order, place in enumerate(full) if any(map(names_a_photo, rows[place]))]:
        return full[max(data[0] - 1, 0)]
    return next((place for place in full if has_caption(rows[place], chosen)), full[0])


def _catalogue_start(rows: Sequence[list[str]], full: list[int], chosen: FieldNames) -> int | None:
    """The header of a table that may have no captions, one column, or first rows without a photo.

    `full` are the rows with several cells. None where the rules for captions serve as well.
    """
    first = next((place for place, cells in enumerate(rows) if any(map(is_photo_name, cells))), len(rows))
    above = [place for place in range(first) if any(rows[place])]
    if any(_is_header(rows[place], chosen) for place in above):
        return None
    named = [place for place in above if has_image(rows[place], chosen) or chosen.id in rows[place]]
    wide = [place for place in above if place in full]
    if headers := [place for place in named if place in wide] or (wide if first in full else []):
        # Titles and rows that lack a photo have more empty cells than the header.
        return min(headers if named else headers[::-1], key=lambda place: rows[place].count(""))
    if first < len(rows) and first not in full and (len(rows[first]) == 1 or not full):
        return above[-1] if above else first
    return named[0] if named and first not in full else None


def _rows(file: Path, text: str, start: int, separator: str, chosen: FieldNames, *, quoted: bool) -> Iterator[Row]:
    lines = text.split("\n")
    reader = csv.reader(
        islice(io.StringIO(text), start, None),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=separator in ",;",
        strict=True,
    )
    names: list[str] = []
    rejoined = []
    while True:
        where = f"{file}, line {(number := start + reader.line_num + 1)}"
        try:
            if (cells := next(reader, None)) is None:
                break
            if any(_swallows_rows(cell, separator) for cell in cells):
                raise csv.Error("a quotation mark is not closed")
        except csv.Error as error:
            raise TernError(
                f"{where}: cannot split this row ({error}). "
                'Put the caption in quotation marks, and write those inside it as "".'
            ) from None
        cells = [cell.strip() for cell in cells]
        names = names or (["", "caption"] if separator == "," and _is_plain_pair(cells) else cells)
        if separator == "," and start + reader.line_num == number and _overflows(cells, names, chosen):
            caption = lines[number - 1].split(",", len(names) - 1)[-1].strip()
            if not caption.startswith('"'):  # whoever quoted it meant the rest as further fields
                cells = [*cells[: len(names) - 1], caption]
                rejoined.append(number)
        yield where, cells
    if rejoined:
        log.warning("%s has unquoted commas, which are read as part of the caption: line %s.", file, abridge(rejoined))


def _overflows(cells: list[str], names: list[str], chosen: FieldNames) -> bool:
    """Whether the row's extra cells are more of its caption. That must come last: after no other prose, unless the
    user has chosen it."""
    before, extra = cells[1 : len(names) - 1], cells[len(names) :]
    if not any(extra) or any(names_a_photo(own) or is_split(own) for own in extra):
        return False
    is_only_prose = all(own.isdecimal() or is_split(own) or is_photo_name(own) for own in before)
    is_pair = len(names) == 2 and not (chosen.catalogue and names[0] and not has_caption(names[1:], chosen))
    return is_pair or (has_caption(names[-1:], chosen) and (is_only_prose or bool(chosen.caption)))


def _swallows_rows(cell: str, separator: str) -> bool:
    """Whether a cell's further lines are really rows, which a stray quotation mark has drawn in."""
    lines = cell.split("\n")[1:]
    return any(any(map(is_photo_name, line.split(separator))) for line in lines if separator in line)


def _records(rows: Iterable[Row], chosen: FieldNames, part: Part) -> Iterator[Record]:
    """The first row names the fields, unless it holds a photo."""
    (where, header), *body = rows
    names = header
    if any(map(names_a_photo, header)):
        body, names = [(where, header), *body], unnamed_fields(header, chosen)
        header = []
    elif twice := [name for name in names if names.count(name) > 1 and has_image([name], chosen)]:
        raise TernError(f"{where}: two fields are named {twice[0]!r}. Rename or remove one.")
    keys = [f"{name}_{place}" if name in names[:place] else name for place, name in enumerate(names)]
    for where, cells in body:
        if any(cells) and cells != header:  # files that were joined repeat their header
            values = (_text_or_list(cell, chosen) for cell in _fit(where, cells, names))
            yield Record(where, dict(zip(keys, values, strict=False)), part)


def unnamed_fields(first: Sequence[Any], chosen: FieldNames) -> list[str]:
    """Names for rows without a header: a photo and its caption, or else 1, 2, 3 for the user to choose from."""
    width = max(place + 1 for place, value in enumerate(first) if value or place < 2)
    if width == 2 and not chosen:
        return ["image", "caption"] if is_photo_name(first[0]) or is_url(first[0]) else ["caption", "image"]
    return [str(number) for number in range(1, width + 1)]


def _fit(where: str, cells: list[str], names: list[str]) -> list[str]:
    """The row's cells, repaired to fit the header. Refuses a row whose repair would be a guess."""
    named = max(place + 1 for place, name in enumerate(names) if name)
    if len(cells) >= named and not any(cells[named:]):
        return cells
    # One row of Kaggle's Flickr30k lacks the separator between the caption's number and its text.
    numbered = len(cells) == len(names) - 1 and names[-2].lower().endswith("number")
    if numbered and (joined := re.fullmatch(r"(\d+)\s+(.+)", cells[-1])):
        log.warning("%s lacks its last separator; read %r as the caption.", where, joined[2])
        return [*cells[:-1], *joined.groups()]
    if len(cells) < named and any(map(is_photo_name, cells)):  # and so not the rest of a broken caption
        return cells + [""] * (named - len(cells))
    raise TernError(
        f"{where}: expected {named} fields but found {len(cells)}. Add what is missing, "
        "or put quotation marks around a caption that holds the separator or a line break."
    )


def _text_or_list(cell: str, chosen: FieldNames) -> object:
    """What a cell holds as JSON, or as a list that Python or NumPy printed; otherwise the cell itself."""
    if cell.startswith(('{"', '[{"', '["')) or (chosen.catalogue and _PLAIN_LIST.fullmatch(cell)):
        with suppress(ValueError, RecursionError):
            return json.loads(cell, parse_int=str, parse_float=str)
    if cell.startswith("[") and _LIST.fullmatch(cell):
        with suppress(ValueError):
            return json.loads(cell)
        # One by one, since NumPy prints no commas and Python would join its strings.
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(string) for string in _STRING.findall(cell)]
    return cell
