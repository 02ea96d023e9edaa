"""Tables of image pairs that people have graded or rated."""

import csv
import logging
import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from tern.data.captions.records import is_photo_name
from tern.data.captions.text import read_text
from tern.data.collection import Collection
from tern.errors import TernError, abridge

log = logging.getLogger(__name__)

_SEPARATORS = "\t;,| "
_QUERY_HEADING = re.compile(r"query|.*(1|[\W_]a)$", re.IGNORECASE)
_IMAGE_HEADING = re.compile(r"query|image|img|photo|file", re.IGNORECASE)
_VALUE_HEADING = re.compile(r"score|grade|rating|relevan|judg|similar|label", re.IGNORECASE)


@dataclass(frozen=True)
class JudgedPairs:
    """[pairs] each. Images are given by their places in the collection."""

    queries: np.ndarray
    images: np.ndarray
    values: np.ndarray


def read_pairs(file: Path, collection: Collection, grades: tuple[float, float] | None = None) -> JudgedPairs:
    """Rows of a query image, another image and a number. `grades` bound the number, and allow a pair only once."""
    places, pairs, unknown, seen = _places(collection), [], list[str](), dict[tuple[int, int], str]()
    for where, query, image, value in _rows(file):
        if grades and not grades[0] <= value <= grades[1]:
            raise TernError(f"{where}: the grade {value:g} is not between {grades[0]} and {grades[1]}.")
        if absent := [name for name in (query, image) if name not in places]:
            unknown += absent[:1]
            continue
        if grades and seen.setdefault((places[query], places[image]), where) != where:
            raise TernError(f"{where} grades {query} and {image} a second time. Keep one of the rows.")
        pairs.append((places[query], places[image], value))
    if not pairs:
        named = f"It names {abridge(unknown)}; the data has {abridge(collection.image_ids)}. " if unknown else ""
        raise TernError(f"{file} has no pair of evaluated images. {named}Check the file and the split.")
    if unknown:
        log.warning("Skipped %d pairs of %s whose images are not evaluated: %s.", len(unknown), file, abridge(unknown))
    return JudgedPairs(*map(np.array, zip(*pairs, strict=True)))


def _places(collection: Collection) -> dict[str, int]:
    """An image is known by its id, and by its file, file name or stem where no other image has that too."""
    names = [
        {image.file, PurePosixPath(image.file).name, PurePosixPath(image.file).stem} if image.file else set()
        for image in collection.images
    ]
    uses = Counter(name for own in names for name in own)
    by_file = {name: place for place, own in enumerate(names) for name in own if uses[name] == 1}
    return by_file | {image_id: place for place, image_id in enumerate(collection.image_ids)}


def _rows(file: Path) -> list[tuple[str, str, str, float]]:
    lines = [(number, line) for number, line in enumerate(read_text(file).split("\n"), 1) if line.strip(_SEPARATORS)]
    separator = next((s for s in _SEPARATORS if lines and len(_cells(lines[-1][1], s)) == 3), ",")
    rows, order = list[tuple[str, str, str, float]](), None
    for number, line in lines:
        where, cells = f"{file}, line {number}", _cells(line, separator)
        if not rows and order is None and not any(map(_is_data, cells)):
            order = _column_order(cells) if len(cells) == 3 else None  # a header, or a title above it
            continue
        query, image, value = (cells[column] for column in order or range(3)) if len(cells) == 3 else ("", "", "")
        if math.isnan(_number(value)):
            raise TernError(f"{where}: expected two images and a number, but found {line.strip()!r:.80}.")
        rows.append((where, query, image, _number(value)))
    return rows


def _is_data(cell: str) -> bool:
    return is_photo_name(cell) or not math.isnan(_number(cell))


def _cells(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line.rstrip(separator)], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _column_order(headings: list[str]) -> list[int]:
    """The query's column, the other image's, and the number's."""
    named = [bool(_VALUE_HEADING.search(name)) for name in headings]
    value = max(range(3), key=lambda column: (not _IMAGE_HEADING.search(headings[column]), named[column], column))
    return [*sorted({0, 1, 2} - {value}, key=lambda column: not _QUERY_HEADING.match(headings[column])), value]


def _number(text: str) -> float:
    """NaN for anything but a finite number, which may have a decimal comma."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan
