"""A segment's inverted index of its text fields: a tantivy index, kept in one zip file. See docs/formats.md.

tantivy writes a lock file into any folder that it opens, and an index may be read-only. So a reader unpacks the file
into a temporary folder.
"""

import json
import shutil
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tantivy

from tern.data.field_roles import labels_of
from tern.errors import TernError
from tern.index.keywords.analysis import terms_of, words_of
from tern.index.keywords.bitmaps import add_packed, add_rows
from tern.io.files import brief_temporary_folder

KEYWORDS_FILE = "keywords.zip"

_DRAFT_FOLDER = "keywords.draft"
_CONTENTS_FILE = "contents.json"
_BITMAPS_FILE = "bitmaps.npy"
# tantivy hands over rows as Python objects, at 0.4 ms a thousand. So the commonest terms are also stored as bitmaps.
_MIN_ROWS_FOR_BITMAP = 500
_MAX_BITMAPS_PER_FIELD = 1024
_MAX_SIMILAR_SPELLINGS = 50


def write_keywords(folder: Path, text_fields: Sequence[str], fields_of_rows: Iterable[Mapping[str, Any]]) -> None:
    """Index these fields of a segment's rows. Without text fields there is no file."""
    draft = folder / _DRAFT_FOLDER
    shutil.rmtree(draft, ignore_errors=True)
    (folder / KEYWORDS_FILE).unlink(missing_ok=True)
    if not text_fields:
        return
    draft.mkdir()
    try:
        row_count = _write_documents(draft, text_fields, fields_of_rows)
    except ValueError as error:  # tantivy's error for anything, such as a full disk
        raise OSError(f"Cannot write the keywords in {draft}: {error}") from error
    bitmap_terms = _write_bitmaps(draft, len(text_fields), row_count)
    (draft / _CONTENTS_FILE).write_text(json.dumps({"fields": list(text_fields), "bitmaps": bitmap_terms}))
    with zipfile.ZipFile(folder / KEYWORDS_FILE, "w") as archive:
        for file in sorted(draft.glob("[!.]*")):
            archive.write(file, file.name)
    shutil.rmtree(draft, ignore_errors=True)


def _write_documents(folder: Path, text_fields: Sequence[str], fields_of_rows: Iterable[Mapping[str, Any]]) -> int:
    """Write a document for each row, and one for each spelling, by which typos are corrected. Returns the row count."""
    schema = tantivy.SchemaBuilder()
    schema.add_integer_field("row", fast=True)
    for number in range(len(text_fields)):  # tantivy does not allow every name, so fields are numbered
        schema.add_text_field(f"terms_{number}", tokenizer_name="whitespace", index_option="basic")
        schema.add_text_field(f"spelling_{number}", tokenizer_name="raw", index_option="basic", stored=True)
    writer = tantivy.Index(schema.build(), str(folder)).writer(num_threads=1)

    spellings: list[set[str]] = [set() for _ in text_fields]
    row_count = 0
    for fields in fields_of_rows:
        document = tantivy.Document()
        document.add_integer("row", row_count)
        for number, name in enumerate(text_fields):
            for text in labels_of(fields.get(name)):
                words = words_of(text)
                document.add_text(f"terms_{number}", " ".join(terms_of(words)))
                for word in words:
                    spellings[number].update(word.parts, [word.joined])
        writer.add_document(document)
        row_count += 1
    for number, spellings_of_field in enumerate(spellings):
        for spelling in sorted(spellings_of_field):
            if not spelling.isdigit():
                document = tantivy.Document()
                document.add_text(f"spelling_{number}", spelling)
                writer.add_document(document)
    writer.commit()
    writer.wait_merging_threads()
    return row_count


def _write_bitmaps(folder: Path, field_count: int, row_count: int) -> list[tuple[int, str]]:
    """Write uint8 [common terms, rows / 8]. Returns the field's number and the term of each bitmap."""
    reader = _Reader(folder)
    terms = [(number, term) for number in range(field_count) for term in reader.common_terms(number)]
    bitmaps = np.zeros((len(terms), (row_count + 7) // 8), np.uint8)
    for position, (number, term) in enumerate(terms):
        add_rows(bitmaps[position], reader.rows_with(number, term))
    np.save(folder / _BITMAPS_FILE, bitmaps)
    return terms


class _Reader:
    """Looks terms up in a tantivy index. No text goes through tantivy's query parser."""

    def __init__(self, folder: Path) -> None:
        index = tantivy.Index.open(str(folder))
        index.config_reader("manual")  # otherwise a thread would watch the folder
        self._schema = index.schema
        self._searcher = index.searcher()

    def row_count(self, field: int, term: str) -> int:
        return self._searcher.doc_freq(f"terms_{field}", term)

    def rows_with(self, field: int, term: str) -> np.ndarray:
        count = self.row_count(field, term)
        if count == 0:
            return np.arange(0)
        query = tantivy.Query.term_query(self._schema, f"terms_{field}", term, "basic")
        hits = self._searcher.search(query, count, count=False, order_by_field="row").hits
        return np.array([row for row, _ in hits])

    def common_terms(self, field: int) -> list[str]:
        commonest = self._searcher.terms_with_prefix(f"terms_{field}", "", limit=_MAX_BITMAPS_PER_FIELD)
        return [term for term, count in commonest if count >= _MIN_ROWS_FOR_BITMAP]

    def similar_spellings(self, field: int, spelling: str) -> list[str]:
        query = tantivy.Query.fuzzy_term_query(self._schema, f"spelling_{field}", spelling, distance=1)
        hits = self._searcher.search(query, _MAX_SIMILAR_SPELLINGS, count=False).hits
        return [self._searcher.doc(address)[f"spelling_{field}"][0] for _, address in hits]


class InvertedIndex:
    """Tells which rows of a segment have a term in a text field."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        # The files are memory-mapped, and stay readable once their folder is gone.
        with brief_temporary_folder() as folder:
            archive.extractall(folder)
            contents = json.loads((folder / _CONTENTS_FILE).read_text())
            bitmaps = np.asarray(np.load(folder / _BITMAPS_FILE, mmap_mode="r"))
            self._reader = _Reader(folder)
        self._field_numbers = {field: number for number, field in enumerate(contents["fields"])}
        self._bitmaps = {tuple(key): bitmap for key, bitmap in zip(contents["bitmaps"], bitmaps, strict=True)}

    def has_term(self, field: str, term: str) -> bool:
        return self._reader.row_count(self._field_numbers[field], term) > 0

    def mark_rows(self, field: str, term: str, bitmap: np.ndarray, start: int) -> None:
        """Add the rows that have the term to a gallery's `bitmap`, in which this segment begins at the row `start`."""
        number = self._field_numbers[field]
        if (number, term) in self._bitmaps:
            add_packed(bitmap, self._bitmaps[number, term], start)
        else:
            add_rows(bitmap, start + self._reader.rows_with(number, term))

    def similar_spellings(self, field: str, spelling: str) -> list[str]:
        """The field's words that differ by one character, added, missing or wrong, or by two that are swapped."""
        return self._reader.similar_spellings(self._field_numbers[field], spelling)


class KeywordsFile:
    """What `write_keywords` wrote. It is opened now and unpacked on first use, since an update may remove it."""

    def __init__(self, folder: Path) -> None:
        try:
            self._archive = zipfile.ZipFile(folder / KEYWORDS_FILE)
        except zipfile.BadZipFile as error:
            raise ValueError(f"{KEYWORDS_FILE} is cut short") from error

    @cached_property
    def index(self) -> InvertedIndex:
        try:
            return InvertedIndex(self._archive)
        except (zipfile.BadZipFile, EOFError, ValueError) as error:
            raise TernError(
                f"{self._archive.filename} is damaged ({error}). Restore it, or update the index without text fields "
                "and then with them."
            ) from error
