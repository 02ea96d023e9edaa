"""Tables in which people have graded or rated images against a query: a text, or another image."""

import csv
import io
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

from tern.data.captions.tables import WORKBOOK_SUFFIXES, read_sheets
from tern.data.collection import Collection
from tern.data.columns import plain_name
from tern.data.field_roles import labels_of
from tern.data.relation import Relation, text_key
from tern.errors import TernError, abridge
from tern.evaluation.queries import Queries
from tern.io.photo_files import is_photo_name
from tern.io.text import read_text, separator_of

log = logging.getLogger(__name__)

_SEPARATORS = "\t;|, "
_TOPIC_IDS = {"id", "qid", "queryid", "topic", "topicid"}
_TOPIC_TEXTS = {"query", "text", "querytext", "title", "searchterm"}


_Row = tuple[str, list[str]]  # its file and line, and its cells


class _Columns(NamedTuple):
    """How one kind of table names its columns, as patterns that ignore case."""

    query: str
    either: str  # the query or the image
    value: str
    expected: str  # what a message calls a row's first two cells


_OF_IMAGES = _Columns(
    r"query|.*(1|[\W_]a)$", "query|image|img|photo|file", "score|grade|rating|relevan|judg|similar|label", "two images"
)
_OF_TEXTS = _Columns(
    "query|qid|text|caption|search",
    f"{_OF_IMAGES.either}|qid|search|sku|product|item|doc|corpus",
    f"{_OF_IMAGES.value}|click",
    "a query, an image",
)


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
    for where, query, image, value, _ in _rows(file, places, _OF_IMAGES):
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
    named = {name: [place] for name, place in places.items()} | _members(collection)
    named |= {name: [place] for place, name in enumerate(collection.image_ids)}
    rows_of, grades = defaultdict[str, list[_Judgement]](list), defaultdict[str, dict[int, float]](dict)
    unknown, has_right = list[str](), set[str]()
    for row in _rows(file, named, _OF_TEXTS, has_topics=bool(topics)):
        if text_of is not None and row.query not in text_of:
            raise TernError(f"{row.where}: {topics} has no query with the id {row.query!r:.80}. Add it there.")
        key, grade = row.query if topics else text_key(row.query), max(row.value, 0)
        rows_of[key].append(row)
        if grade:
            has_right.add(key)
        images = named.get(row.image, [])
        if not images:
            unknown.append(row.image)
        for place in images:
            if place in grades[key]:
                raise TernError(
                    f"{row.where} grades {row.query!r:.80} and {row.image} a second time. "
                    "Give each pair one row, with its mean grade or its summed clicks."
                )
            grades[key][place] = grade
    keys = [key for key in rows_of if key in grades and (key not in has_right or any(grades[key].values()))]
    if not has_right & set(keys):
        known = abridge(list(_members(collection)) if collection.id_field else collection.image_ids, 3)
        both = f"It names {abridge(list(dict.fromkeys(unknown)), 3)}; the data has {known}. " if unknown else ""
        raise TernError(f"{file} grades no evaluated image above 0. {both}Check its names and the split.")
    if unknown:
        log.warning("Skipped %d pairs of %s whose images are not evaluated: %s.", len(unknown), file, abridge(unknown))
    pairs = [(number, place, grade) for number, key in enumerate(keys) for place, grade in grades[key].items()]
    rows, images_, values = map(np.array, zip(*pairs, strict=True))
    ids = [rows_of[key][0].query for key in keys]
    counts = {"judged_queries": len(keys), "judged_pairs": len(pairs), "skipped_pairs": len(unknown)}
    counts |= {"skipped_queries": len(rows_of) - len(keys), "unanswerable_queries": len(set(keys) - has_right)}
    return Queries(
        texts=ids if text_of is None else [text_of[name] for name in ids],
        ids=ids,
        relation=Relation((len(keys), len(collection)), rows, images_, values.astype(np.float64)),
        fields=[_fields_of(rows_of[key]) for key in keys],
        are_judged=True,
        counts=counts,
    )


def _fields_of(rows: list[_Judgement]) -> dict[str, list[str]]:
    """A query's values in each column: those of its right answers' rows, or else of all."""
    rows = [row for row in rows if row.value > 0] or rows
    names = dict.fromkeys(name for row in rows for name in row.fields)
    return {name: [row.fields[name] for row in rows if row.fields.get(name)] for name in names}


def _members(collection: Collection) -> dict[str, list[int]]:
    """The images of each group, and of each id of a catalogue. Such a name wins over a file's stem, which is often
    the SKU for a product's first photo alone."""
    of_group, of_product = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for place, image in enumerate(collection.images):
        if image.group:
            of_group[image.group].append(place)
        for name in labels_of(image.fields.get(collection.id_field or "")):
            of_product[name].append(place)
    return {**of_group, **of_product}


def _read_topics(file: Path) -> dict[str, str]:
    """The texts by their ids: from the columns that a header names, or else an id and the rest of its line."""
    separator, rows = _read_table(file)
    header: list[str] = []
    texts: dict[str, str] = {}
    for where, cells in rows:
        names = [plain_name(cell) for cell in cells]
        if _TOPIC_IDS.intersection(names) and _TOPIC_TEXTS.intersection(names):
            header, texts = names, texts if header else {}  # what stood above it were titles
            continue
        if header and len(cells) > len(header):
            raise TernError(f"{where} has more cells than the header. Put quotation marks around its text.")
        if header:
            row = dict(zip(header, cells, strict=False))
            name, text = (next((row[key] for key in row if key in keys), "") for keys in (_TOPIC_IDS, _TOPIC_TEXTS))
        elif len(cells) > 2 and separator not in ", ":
            raise TernError(f"{where} has more than an id and a text. Name the columns id and query in a header.")
        else:
            name, text = cells[0], (", " if separator == "," else " ").join(cells[1:])
        if name and text and not name.startswith("#") and texts.setdefault(name, text) != text:
            raise TernError(f"{where}: the id {name!r:.80} has a second text. Keep one.")
    return texts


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


def _rows(file: Path, names: Container[str], columns: _Columns, *, has_topics: bool = False) -> Iterator[_Judgement]:
    """`names` are those of the images."""
    header, order, has_begun = list[str](), None, False
    for where, cells in _read_table(file)[1]:
        has_begun = has_begun or _is_full(cells) or any(cell in names or is_photo_name(cell) for cell in cells)
        if not has_begun and (found := _column_order(cells, columns)):
            header, order = cells, found
            has_begun = bool(re.search(columns.either, cells[found[1]].lower()))  # else it may be a title
        if not has_begun or (header and cells == header):  # files that were joined repeat their header
            continue
        if order:
            chosen = [cells[column] for column in order] if max(order) < len(cells) <= len(header) else []
        else:
            chosen = list(filter(None, cells))
            if columns is _OF_TEXTS and len(chosen) == 4 and re.fullmatch(r"Q?[\d.]+", chosen[1]):
                # TREC's qrels: a query's id, a round, a document and a grade.
                if not has_topics:
                    raise TernError(f"{where} is in TREC's format. Give the texts of its ids with queries=FILE.")
                del chosen[1]
        if len(chosen) != 3 or not all(chosen) or math.isnan(value := _number(chosen[2])):
            raise TernError(
                f"{where}: expected {columns.expected} and a number, but found {abridge(cells)!r:.80}. "
                "Mend the row, or name the columns query, image and grade in a header."
            )
        yield _Judgement(where, chosen[0], chosen[1], value, dict(zip(header, cells, strict=False)))


def _is_full(cells: list[str]) -> bool:
    """Whether the cells could be two images and a number."""
    return sum(map(bool, cells)) >= 3 and not all(math.isnan(_number(cell)) for cell in cells)


def _read_table(file: Path) -> tuple[str, list[_Row]]:
    """The separator; and each row's location with its stripped cells, less the empty ones at the end."""
    if file.name.lower().endswith(WORKBOOK_SUFFIXES):
        return "\t", _workbook_rows(file)
    text = read_text(file)
    lines = [line for line in text.split("\n") if line.strip(_SEPARATORS)]
    # Titles may lie above the table, so its last rows are asked, less any decimal comma.
    last = [re.sub(r"([\t;| ]\d+),\d+\s*$", r"\1", line) for line in lines[:-4:-1]] or [""]
    separator = mode(separator_of(line, _SEPARATORS) for line in last)
    reader, rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), list[_Row]()
    while True:
        where = f"{file}, line {reader.line_num + 1}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return separator, rows
        except csv.Error as error:
            raise TernError(f"{where}: cannot split this row ({error}). Check its quotation marks.") from None
        if any("\n" in cell and cell.count(separator) > 1 for cell in cells):  # it has drawn in the rows below
            raise TernError(f'{where}: a quotation mark is not closed. Write one inside a text as "".')
        if any(cells):
            rows.append((where, _trimmed(cells)))


def _workbook_rows(file: Path) -> list[_Row]:
    sheets = {name: rows for name, rows in read_sheets(file).items() if any(map(any, rows))}
    if len(sheets) > 1:
        raise TernError(f"{file} has tables on the sheets {abridge(list(sheets))}. Keep one.")
    numbered = (pair for rows in sheets.values() for pair in enumerate(rows, 1))
    return [(f"{file}, row {number}", _trimmed(cells)) for number, cells in numbered if any(cells)]


def _trimmed(cells: list[str]) -> list[str]:
    while not cells[-1]:
        cells.pop()
    return cells


def _column_order(headings: list[str], patterns: _Columns) -> list[int] | None:
    """The query's column, the other image's, and the number's. Among more than three, their names must tell."""
    headings = [name.lower() for name in headings]
    columns = [column for column, name in enumerate(headings) if name]
    images = {column for column in columns if re.search(patterns.either, headings[column])}
    values = {column for column in columns if re.search(patterns.value, headings[column])}
    # A plain name wins: beside `query` and `grade`, `query_type` and `judge` are just other columns.
    values = {column for column in values if headings[column] in ("grade", "score")} or values
    if "query" in headings:
        others = {column for column in images if not re.match(patterns.query, headings[column])}
        plain = {column for column in others if headings[column] in ("image", "sku")}
        images = {headings.index("query")} | (plain or others) if len(images) > 2 else images
    if len(columns) > 3 and len(images) == 2 and len(values - images) == 1:
        columns = sorted(images | values)
    if len(columns) != 3:
        return None
    value = max(columns, key=lambda column: (column not in images, column in values, column))
    columns.remove(value)
    return [*sorted(columns, key=lambda column: not re.match(patterns.query, headings[column])), value]


def _number(text: str) -> float:
    """The finite number in `text`, which may have a decimal comma; otherwise NaN."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan
