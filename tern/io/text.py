"""Text files, in whichever encoding they were saved."""

import codecs
import logging
import re
from contextlib import suppress
from pathlib import Path

import charset_normalizer

from tern.errors import TernError

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 2 * 2**30

_SAMPLE_BYTES = 2**16
_BYTE_ORDER_MARKS = {  # UTF-32's begin like UTF-16's, so they come first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_WIDE_ENCODINGS = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_WESTERN = "cp1252"
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def refuse_workbook(file: Path) -> None:
    if file.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise TernError(f'{file} is a workbook. Save its sheet as "CSV UTF-8", and give that file.')


def read_text(file: Path) -> str:
    """The file's text, without byte order marks and with every line ending as a line feed."""
    refuse_workbook(file)
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise TernError(f"{file} is larger than 2 GiB, the most for a text file. Is it the right file?")
        text = _decode(file, file.read_bytes())
    except OSError as error:
        raise TernError(f"Cannot read {file}: {error.strerror}.") from error
    if "\0" in text:
        raise TernError(f"{file} is not a text file. Save it as CSV, JSON or plain text, in UTF-8.")
    # Files that were joined end to end have marks in the middle too.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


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


def _decode(file: Path, data: bytes) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:_SAMPLE_BYTES]:
        wide = charset_normalizer.from_bytes(data[:_SAMPLE_BYTES], cp_isolation=_WIDE_ENCODINGS).best()
        if wide is None:
            raise TernError(f"{file} is not a text file. Save it as CSV, JSON or plain text, in UTF-8.")
        encoding = wide.encoding
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    guess = None if encoding or _is_mostly_utf8(data) else _guess_encoding(data)
    if guess is None:
        raise TernError(f"{file}, line {line}: the text is damaged or mixes encodings. Save it as UTF-8.")
    text = data.decode(guess)
    example = text.split("\n", line)[line - 1].strip()
    log.warning("Read %s as %s. If line %d is not %.200r, save it as UTF-8.", file, guess, line, example)
    return text


def _is_mostly_utf8(data: bytes) -> bool:
    """Whether this is UTF-8 with some bad bytes, which another encoding would garble without complaint."""
    text = data.decode("utf-8", errors="replace")
    bad = text.count("\ufffd")
    return len(text) - len(text.encode("ascii", errors="ignore")) - bad >= bad


def _guess_encoding(data: bytes) -> str | None:
    """A legacy encoding, such as cp1252, that decodes all of `data`; None if none is found."""
    # The detector samples its input, so it is given only the lines that tell encodings apart.
    telling = b"\n".join(line for line in data.splitlines() if not line.isascii())
    matches = charset_normalizer.from_bytes(telling, preemptive_behaviour=False)
    # The detector also offers UTF-16 and EBCDIC, in which the lines that it was given are no lines.
    guesses = [match.encoding for match in matches if "\n".encode(match.encoding) == b"\n"]
    # A few accents fit many code pages, and the detector's pick among them is chance. Other scripts come in
    # whole words of high bytes.
    if len(re.findall(rb"[\x80-\xff]{4}", telling)) * 40 < len(telling.translate(None, bytes(range(128)))):
        guesses.insert(0, _WESTERN)
    for guess in guesses:
        with suppress(UnicodeError):
            data.decode(guess)
            return guess
    return None
