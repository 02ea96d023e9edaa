"""Reads text files in whatever encoding and line ending they were saved, and guards text that is written to a CSV."""

import logging
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import chardet

from tern.errors import TernError

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 2 * 2**30

_SAMPLE_BYTES = 2**16
_SELF_EVIDENT = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # by their structure, or by a byte order mark
_CERTAIN = ("ascii", *_SELF_EVIDENT, "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_EAST_ASIAN = ("cp932", "gb18030", "big5hkscs", "cp949")
_LATIN = ("cp1252",)  # only the Western code page: a few accents would fit any of them
_OTHER_ALPHABETS = ("cp1251", "koi8-r", "cp1253", "cp1255", "cp1256", "cp874")  # Cyrillic, Greek, Hebrew, Arabic, Thai
_LETTERS_OUTSIDE_ASCII = re.compile(rb"[\xa1-\xff]+")


class TextFile(NamedTuple):
    """A file's text, with the encoding that was detected."""

    path: Path
    encoding: str
    text: str


def read_text(file: Path, encoding: str | None = None) -> str:
    """The text, without byte order marks and with every line ending as a line feed."""
    if encoding is None:
        return read_text_file(file).text
    return _decode_as(encoding, _read_bytes(file), str(file))


def read_text_file(file: Path, code_page: str | None = None) -> TextFile:
    """As `read_text`, and says which encoding it used.

    `code_page` is the user's choice. It replaces any guess, but a file that is evidently Unicode is read as that: a
    source may have several files, and an index remembers the choice when its table is saved again as UTF-8.
    """
    return TextFile(file, *_detect_and_decode(_read_bytes(file), str(file), code_page))


def decode(data: bytes, origin: str, code_page: str | None = None) -> str:
    """The text that `read_text_file` gives, for bytes from elsewhere. `origin` names them in messages."""
    return _detect_and_decode(data, origin, code_page)[1]


def check_encoding(name: str | None) -> None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise TernError(f"`encoding` must name a text encoding, such as cp1250 or latin-1; got {name!r}.") from None


def read_lines(file: Path, code_page: str | None = None) -> list[str]:
    return lines_of(read_text_file(file, code_page).text)


def lines_of(text: str) -> list[str]:
    """The lines, stripped. `splitlines` would also break at separators that captions may hold."""
    return [line.strip() for line in text.removesuffix("\n").split("\n")]


def peek(file: Path) -> str:
    """The ASCII at both ends of a file, in any encoding: enough to tell its layout without reading it."""
    with file.open("rb") as stream:
        head = stream.read(_SAMPLE_BYTES)
        stream.seek(max(len(head), file.stat().st_size - _SAMPLE_BYTES))
        ends = head + stream.read(_SAMPLE_BYTES)
    return ends.replace(b"\0", b"").replace(b"\r", b"\n").decode("ascii", errors="ignore")


def spreadsheet_text(text: str) -> str:
    """A cell that no spreadsheet takes for a formula: one that might be gets an apostrophe before it.

    >>> spreadsheet_text("=SUM(A1)"), spreadsheet_text("a dog")
    ("'=SUM(A1)", 'a dog')
    """
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", "'")) else text


def _read_bytes(file: Path) -> bytes:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise TernError(f"{file} is larger than 2 GiB, the most for a text file. Is it the right file?")
        return file.read_bytes()
    except OSError as error:
        raise TernError(f"Cannot read {file}: {error.strerror}.") from error


def _detect_and_decode(data: bytes, origin: str, code_page: str | None) -> tuple[str, str]:
    """The encoding and the text. Where the encoding is a guess, a warning shows a line by which to check it."""
    candidates = _CERTAIN + _EAST_ASIAN + _code_pages_for(data)
    encoding = chardet.detect(data, include_encodings=candidates, max_bytes=len(data) + 1)["encoding"]
    if code_page and str(encoding).lower() not in _SELF_EVIDENT:
        return code_page, _decode_as(code_page, data, origin)
    if encoding is None:
        raise _not_text(origin)
    text = _decode_as(encoding, data, origin)
    if encoding.lower() not in _CERTAIN and not text.isascii():
        number, line = next((number, line) for number, line in enumerate(text.split("\n"), 1) if not line.isascii())
        message = "Read %s as %s. If line %d is not %.200r, save it as UTF-8, or give a source's `encoding`."
        log.warning(message, origin, encoding, number, line)
    return encoding, text


def _code_pages_for(data: bytes) -> tuple[str, ...]:
    """Outside ASCII, Latin text has lone accents, and other alphabets have whole words.

    Offered both, chardet takes a short "café" for Greek, and Russian titles among English columns for Western text.
    """
    runs = [] if data.isascii() else [len(run[0]) for run in islice(_LETTERS_OUTSIDE_ASCII.finditer(data), 1000)]
    letters_in_words = sum(length for length in runs if length > 2)
    return _OTHER_ALPHABETS if 2 * letters_in_words > sum(runs) else _LATIN


def _decode_as(encoding: str, data: bytes, origin: str) -> str:
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TernError(
            f"{origin} is damaged or is not a text file in {encoding}: see line {line}. "
            "Save it as UTF-8, or give a source's `encoding`."
        ) from None
    if "\0" in text:
        raise _not_text(origin)
    # Files that were joined end to end have marks in the middle too.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def _not_text(origin: str) -> TernError:
    return TernError(f"{origin} is damaged or is not a text file. Save it as CSV, JSON or plain text, in UTF-8.")
