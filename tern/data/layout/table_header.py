"""Finds the header among a table's first rows. Titles and notes may precede the header, or there may be none."""

import re
from collections.abc import Sequence

from tern.data.layout.field_names import has_caption, has_image, is_photo_or_url
from tern.data.layout.overrides import Overrides
from tern.data.layout.splits import is_split
from tern.io.photo_files import is_photo_name

SEPARATORS = "\t|;,"
MAX_HEADER_ROW = 50  # how far down the header may lie

_OPENING_CHARACTERS = 2**20
_QUOTED_CELL = rf'(?<![^{SEPARATORS}\n]) *"[^"]*(?:""[^"]*)*" *(?![^{SEPARATORS}\n])'
_ROW = re.compile(rf"(?:{_QUOTED_CELL}|[^\n])*")  # a line, and those that its quoted cells run on to


def is_caption_table(text: str, overrides: Overrides) -> bool:
    """Whether the text surely holds captions, and so takes precedence over the other files in its folder."""
    rows = opening_rows(text)
    return is_photo_and_caption(next(filter(any, rows), [])) or any(
        is_header(row, overrides) and has_caption(row, overrides.caption_field, or_title=False) for row in rows
    )


def opening_rows(text: str) -> list[list[str]]:
    """The text's first rows, split at every possible separator, since the real one is not known yet."""
    return [[cell.strip(' "') for cell in re.split(f"[{SEPARATORS}]", line)] for line in opening_lines(text)]


def opening_lines(text: str) -> list[str]:
    r"""The first lines. A row with line breaks in quoted cells is joined in its first line, and its others are empty.

    >>> opening_lines('a,"b\nc",d\ne')
    ['a,"b c",d', '', 'e']
    """
    text = text[:_OPENING_CHARACTERS]
    lines = []
    position = 0
    for _ in range(MAX_HEADER_ROW):
        row = _ROW.match(text, position)
        if row is None or position > len(text):
            break
        lines.append(row[0].replace("\n", " "))
        lines += [""] * row[0].count("\n")
        position = row.end() + 1
    return lines


def is_header(cells: list[str], overrides: Overrides) -> bool:
    """Whether the row names both an image's and a caption's column."""
    names_both = has_image(cells, overrides) and has_caption(cells, overrides.caption_field)
    return names_both and not any(map(is_photo_or_url, cells))


def is_photo_and_caption(cells: list[str]) -> bool:
    """Whether the row is only a photo's name and a caption, whose punctuation may have split it into more cells."""
    rest = cells[1:]
    is_prose = " " in " ".join(rest).strip() and not any(cell.isdecimal() or is_split(cell) for cell in rest)
    return is_prose and is_photo_name(cells[0])


def table_start(rows: Sequence[list[str]], overrides: Overrides) -> int | None:
    """The index of the header, below any titles; or of the first row of data, where there is no header."""
    wide = [place for place, cells in enumerate(rows) if sum(map(bool, cells)) > 1]
    start = _catalogue_start(rows, wide, overrides) if overrides.is_catalogue else None
    if start is not None or not wide:
        return start
    if is_photo_and_caption(rows[wide[0]]):
        return wide[0]
    for place in wide:
        if is_header(rows[place], overrides):
            return place
    for order, place in enumerate(wide):
        if any(map(is_photo_or_url, rows[place])):
            return wide[max(order - 1, 0)]  # the row above the first photo
    return next((place for place in wide if has_caption(rows[place], overrides.caption_field)), wide[0])


def _catalogue_start(rows: Sequence[list[str]], wide: list[int], overrides: Overrides) -> int | None:
    """The header of a table that may have no captions, one column, or first rows without a photo.

    `wide` lists the rows with several filled cells. Returns None to fall back on the rules for caption tables.
    """
    first_photo = next((place for place, cells in enumerate(rows) if any(map(is_photo_name, cells))), len(rows))
    above = [place for place in range(first_photo) if any(rows[place])]
    if any(is_header(rows[place], overrides) for place in above):
        return None
    naming_image = [place for place in above if has_image(rows[place], overrides) or overrides.id_field in rows[place]]
    headers = [place for place in naming_image if place in wide]
    if not headers and first_photo in wide:
        headers = [place for place in above if place in wide]
    if headers:
        if not naming_image:
            headers.reverse()  # of equally full rows, the one nearest to the photos
        # Titles and rows that lack a photo have more empty cells than the header.
        return min(headers, key=lambda place: rows[place].count(""))
    if first_photo in wide:
        return None
    if first_photo < len(rows) and (len(rows[first_photo]) == 1 or not wide):  # a single column
        return above[-1] if above else first_photo
    return naming_image[0] if naming_image else None
