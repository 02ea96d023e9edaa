"""Tables in which people have graded or rated images against a query: a text, or another image."""

import csv
import logging
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from statistics import mode
from typing import NamedTuple

import numpy as np

from tern.data.collection import Collection
from tern.data.relation import Relation, text_key
from tern.errors import TernError, abridge
from tern.evaluation.queries import Queries
from tern.io.photo_files import is_photo_name
from tern.io.text import read_text, separator_of

log = logging.getLogger(__name__)

_SEPARATORS = "\t;|, "
_QUERY_HEADING = re.compile(r"query|qid|text|caption|search|.*(1|[\W_]a)$", re.IGNORECASE)
_IMAGE_HEADING = re.compile(r"query|qid|search|image|img|photo|file|sku|product|item|doc|corpus", re.IGNORECASE)
_VALUE_HEADING = re.compile(r"score|grade|rating|relevan|judg|similar|label|click", re.IGNORECASE)


@dataclass(frozen=True)
class JudgedPairs:
    """Three arrays of [pairs]. Images are given by their positions in the collection."""

    queries: np.ndarray
    images: np.ndarray
    values: np.ndarray


class _Judgement(NamedTuple):
    where: str  # its file and line, for messages
    query: str
    image: str
    value: float
    fields: dict[str, str]  # the whole row, by its headings


def read_pairs(file: Path, collection: Collection, grades: tuple[float, float] | None = None) -> JudgedPairs:
    """Read rows of query image, image and number. With `grades`, numbers must lie in that range and pairs be unique."""
    places, pairs, unknown, seen = _places(collection), [], list[str](), dict[tuple[int, int], str]()
    for where, query, image, value, _ in _rows(file, places, "two images"):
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


def read_judged_queries(file: Path, topics: Path | None, collection: Collection) -> Queries:
    """Read rows of a text, an image and a grade. With `topics`, a file of ids and texts, a row has its text's id.

    As in trec_eval, a grade below 0 is 0, and a query without a right answer stays. One whose right answers are all
    outside the collection is left out, since no model could find them.
    """
    places, text_of = _places(collection), _read_topics(topics) if topics else None
    members = defaultdict[str, list[int]](list)
    for place, image in enumerate(collection.images):
        members[image.group or ""].append(place)
    firsts, grades = dict[str, _Judgement](), defaultdict[str, dict[int, float]](dict)
    unknown, has_right = list[str](), set[str]()
    for row in _rows(file, places, "a query, an image", has_topics=bool(topics)):
        if text_of is not None and row.query not in text_of:
            raise TernError(f"{row.where}: {topics} has no query with the id {row.query!r:.80}. Add it there.")
        key, grade = row.query if topics else text_key(row.query), max(row.value, 0)
        firsts.setdefault(key, row)
        if grade:
            has_right.add(key)
        images = [places[row.image]] if row.image in places else members.get(row.image, [])
        if not images:
            unknown.append(row.image)
        for place in images:
            if grades[key].setdefault(place, grade) != grade:
                raise TernError(f"{row.where} grades {row.query!r:.80} and {row.image} a second time. Keep one row.")
    keys = [key for key in firsts if key in grades and (key not in has_right or any(grades[key].values()))]
    if not has_right & set(keys):
        named = f"It names {abridge(unknown)}; the data has {abridge(collection.image_ids)}. " if unknown else ""
        raise TernError(f"{file} grades no evaluated image above 0. {named}Check the file, or give split=all.")
    if unknown:
        log.warning("Skipped %d pairs of %s whose images are not evaluated: %s.", len(unknown), file, abridge(unknown))
    pairs = [(number, place, grade) for number, key in enumerate(keys) for place, grade in grades[key].items()]
    rows, images_, values = map(np.array, zip(*pairs, strict=True))
    ids = [firsts[key].query for key in keys]
    counts = {"judged_queries": len(keys), "judged_pairs": len(pairs), "skipped_pairs": len(unknown)}
    counts |= {"skipped_queries": len(firsts) - len(keys), "unanswerable_queries": len(set(keys) - has_right)}
    return Queries(
        texts=ids if text_of is None else [text_of[name] for name in ids],
        ids=ids,
        relation=Relation((len(keys), len(collection)), rows, images_, values.astype(np.float64)),
        fields=[firsts[key].fields for key in keys],
        counts=counts,
    )


def _read_topics(file: Path) -> dict[str, str]:
    """Each line is an id, a separator and the rest, which is its text. A header does no harm."""
    texts: dict[str, str] = {}
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if parts := re.fullmatch(rf'\s*"?([^"{_SEPARATORS}]+)"? *([{_SEPARATORS}])\s*(\S.*?)\s*', line):
            name, separator, rest = parts.groups()
            text = _cells(rest, separator)[0] if re.fullmatch(r'"([^"]|"")+"[\t;,]*', rest) else rest.rstrip(separator)
            if texts.setdefault(name, text) != text and name.strip(_SEPARATORS):
                raise TernError(f"{file}, line {number}: the id {name!r:.80} has a second text. Keep one.")
    return {name: text for name, text in texts.items() if text}


def _places(collection: Collection) -> dict[str, int]:
    """Name → image position. A name is an id, or a path, file name or stem that only one image has."""
    names = [
        {image.file, PurePosixPath(image.file).name, PurePosixPath(image.file).stem} if image.file else set()
        for image in collection.images
    ]
    uses = Counter(name for own in names for name in own)
    by_file = {name: place for place, own in enumerate(names) for name in own if uses[name] == 1}
    places = by_file | {image_id: place for place, image_id in enumerate(collection.image_ids)}
    # macOS writes an accent as a character of its own.
    return {unicodedata.normalize(form, name): places[name] for form in ("NFC", "NFD") for name in places} | places


def _rows(file: Path, names: Container[str], expected: str, *, has_topics: bool = False) -> Iterator[_Judgement]:
    """`names` are those of the images. `expected` tells a message what comes before a row's number."""
    lines = [(number, line) for number, line in enumerate(read_text(file).split("\n"), 1) if line.strip(_SEPARATORS)]
    # Titles may lie above the table, so its last rows are asked, less any decimal comma.
    last = [re.sub(r"([\t;| ]\d+),\d+\s*$", r"\1", line) for _, line in lines[:-4:-1]] or [""]
    separator = mode(separator_of(line, _SEPARATORS) for line in last)
    header, order, has_begun = list[str](), None, False
    for number, line in lines:
        where, cells = f"{file}, line {number}", _cells(line, separator)
        has_begun = has_begun or _is_full(cells) or any(cell in names or is_photo_name(cell) for cell in cells)
        if not has_begun and (found := _column_order(cells)):
            header, order = cells, found
        if not has_begun or (header and cells == header):  # files that were joined repeat their header
            continue
        if order:
            chosen = [cells[column] for column in order] if max(order) < len(cells) <= len(header) else []
        else:
            chosen = list(filter(None, cells))
            if len(chosen) != 3 and len(words := line.split()) == 4 and re.fullmatch(r"Q?[\d.]+", words[1]):
                # TREC's qrels: a query's id, a round, a document and a grade.
                if not has_topics:
                    raise TernError(f"{where} is in TREC's format. Give the texts of its ids with queries=FILE.")
                chosen = [words[0], *words[2:]]
        if len(chosen) != 3 or not all(chosen) or math.isnan(value := _number(chosen[2])):
            raise TernError(
                f"{where}: expected {expected} and a number, but found {line.strip()!r:.80}. "
                "Mend the row, or name the columns query, image and grade in a header."
            )
        yield _Judgement(where, chosen[0], chosen[1], value, dict(zip(header, cells, strict=False)))


def _is_full(cells: list[str]) -> bool:
    """Whether the cells could be two images and a number."""
    return sum(map(bool, cells)) >= 3 and not all(math.isnan(_number(cell)) for cell in cells)


def _cells(line: str, separator: str) -> list[str]:
    """The line's stripped cells, without the empty ones at the end."""
    try:
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return [line]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _column_order(headings: list[str]) -> list[int] | None:
    """The query's column, the other image's, and the number's. Among more than three, their names must tell."""
    columns = [column for column, name in enumerate(headings) if name]
    exact = [column for column in columns if headings[column].lower() in ("query", "image", "grade", "score")]
    if len(exact) == 3:  # and then `query_type` or `image_url` is just another column
        columns = exact
    images = {column for column in columns if _IMAGE_HEADING.search(headings[column])}
    values = {column for column in columns if _VALUE_HEADING.search(headings[column])}
    if len(columns) > 3 and len(images) == 2 and len(values - images) == 1:
        columns = sorted(images | values)
    if len(columns) != 3:
        return None
    value = max(columns, key=lambda column: (column not in images, column in values, column))
    columns.remove(value)
    return [*sorted(columns, key=lambda column: not _QUERY_HEADING.match(headings[column])), value]


def _number(text: str) -> float:
    """The finite number in `text`, which may have a decimal comma; otherwise NaN."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan
