"""Text files, as people save them."""

import csv
import logging
import re
from pathlib import Path

import chardet

from tern.errors import TernError

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 2 * 2**30

_SAMPLE_BYTES = 2**16
_CERTAIN = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Of the one-byte code pages only the Western one: a few accents would fit any of them.
_GUESSED = ("cp1252", "cp932", "gb18030", "big5hkscs", "cp949")


def read_text(file: Path) -> str:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise TernError(f"{file} is larger than 2 GiB, the most for a text file. Is it the right file?")
        return decode(file.read_bytes(), str(file))
    except OSError as error:
        raise TernError(f"Cannot read {file}: {error.strerror}.") from error


def decode(data: bytes, origin: str) -> str:
    """The text in `data`, without byte order marks and with every line ending as a line feed."""
    encoding = chardet.detect(data, include_encodings=_CERTAIN + _GUESSED, max_bytes=len(data) + 1)["encoding"]
    try:
        text = data.decode(encoding) if encoding else "\0"
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise TernError(f"{origin} is damaged or is not a text file. Save it as CSV, JSON or plain text, in UTF-8.")
    # Files that were joined end to end have marks in the middle too.
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    if str(encoding).lower() not in _CERTAIN and not text.isascii():
        number, line = next(own for own in enumerate(text.split("\n"), 1) if not own[1].isascii())
        log.warning("Read %s as %s. If line %d is not %.200r, save it as UTF-8.", origin, encoding, number, line)
    return text


def read_lines(file: Path) -> list[str]:
    """The file's lines, stripped. `splitlines` would also break at separators that captions may hold."""
    return [line.strip() for line in read_text(file).removesuffix("\n").split("\n")]


def peek(file: Path) -> str:
    """The ASCII at both ends of a file, in any encoding: enough to tell its layout without reading it."""
    with file.open("rb") as stream:
        head = stream.read(_SAMPLE_BYTES)
        stream.seek(max(len(head), file.stat().st_size - _SAMPLE_BYTES))
        ends = head + stream.read(_SAMPLE_BYTES)
    return ends.replace(b"\0", b"").replace(b"\r", b"\n").decode("ascii", errors="ignore")


def separator_of(row: str, candidates: str) -> str:
    """The separator in a row of a table, outside its quoted cells. In doubt, the earliest of the `candidates`."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(candidates)
    try:
        return sniffer.sniff(re.sub(r"\"[^\"]*\"|[\"']", "x", row), candidates).delimiter
    except csv.Error:  # a single column
        return candidates[0]


def spreadsheet_text(text: str) -> str:
    """A cell that no spreadsheet takes for a formula: one that might be gets an apostrophe before it.

    >>> spreadsheet_text("=SUM(A1)"), spreadsheet_text("a dog")
    ("'=SUM(A1)", 'a dog')
    """
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", "'")) else text
