"""Flickr8k's and Flickr30k's token files, whose lines read "name.jpg#0<tab>A dog runs ."."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from tern.data.layout.containers import Container, Detected
from tern.data.layout.records import (
    Record,
    Skipped,
    checked_caption,
    checked_file,
    checked_id,
    checked_text,
    drain,
    line_span,
)
from tern.data.layout.roles import NO_ROLES
from tern.data.layout.splits import parse_split
from tern.errors import TernError
from tern.io.text import lines_of, read_lines, read_text, read_text_file

# A key is name.jpg#0, perhaps with a language as in name.jpg#zhc#0, and perhaps without the suffix.
_LINE = re.compile(r"([^\t,;|]{1,1000}?\.[\w.]{1,12}|[\w-]{1,1000})#((?:[A-Za-z_-]{1,12}#)?\d+)(?:\s++([^\t]*))?")
# Spreadsheets quote a field and double its quotation marks. Flickr's own quotation marks stand between spaces.
_QUOTED = re.compile(r'"(?=\S|.*"")((?:[^"]|"")*)"')
_SPLIT_LIST = re.compile(r".*\.(train|dev|test)Images\.txt", re.IGNORECASE)
_OPENING_LINES = 20


class _TokenLine(NamedTuple):
    number: int
    name: str  # the photo's
    key: str  # name.jpg#0
    caption: str


@dataclass(frozen=True)
class TokenFile(Container):
    """A token file, with the lists of each split's images that lie beside it."""

    path: Path
    encoding: str
    split_lists: tuple[tuple[Path, str | None], ...]  # each with its split

    name = "a token file"
    roles = NO_ROLES

    @property
    def paths(self) -> list[Path]:
        return [self.path]

    def records(self) -> Iterator[Record | Skipped]:
        return self.records_in(read_text(self.path, self.encoding))

    def records_in(self, text: str) -> Iterator[Record | Skipped]:
        # An image's lines make one record, to save memory. An empty caption gets its own, so its line is reported.
        runs = groupby(self._parsed_lines(text), key=lambda line: (line.name, None if line.caption else line.number))
        for (name, _), run in runs:
            lines = list(run)
            where = line_span(self.path, lines[0].number, lines[-1].number)
            yield Record(
                where,
                checked_id(where, name),
                file=checked_file(where, name),
                captions=tuple(checked_caption(where, line.caption) for line in lines),
                caption_ids=tuple(checked_text(where, "caption id", line.key) for line in lines),
            )
        for split_list, split in self.split_lists:
            for number, name in enumerate(read_lines(split_list), start=1):
                if name:
                    where = f"{split_list}, line {number}"
                    yield Record(where, checked_id(where, name), split=split)

    def _parsed_lines(self, text: str) -> Iterator[_TokenLine]:
        for number, line in enumerate(drain(lines_of(text)), start=1):
            if not line:
                continue
            parts = _LINE.fullmatch(line)
            if not parts:
                raise TernError(
                    f"{self.path}, line {number}: {line[:60]!r} is not name.jpg#0, one tab and a caption. Mend it."
                )
            name, index, caption = parts.groups("")
            if quoted := _QUOTED.fullmatch(caption):
                caption = quoted[1].replace('""', '"')
            yield _TokenLine(number, name, f"{name}#{index}", caption)


# Detection


def is_token_text(text: str) -> bool:
    """Whether one of the opening lines has a key with a suffix, or all of them have keys."""
    lines = [line.strip() for line in text.split("\n", _OPENING_LINES)[:_OPENING_LINES]]
    matches = [_LINE.fullmatch(line) for line in lines if line]
    return any(match and "." in match[1] for match in matches) or (bool(matches) and all(matches))


def detect_token_file(file: Path, code_page: str | None) -> Detected:
    split_lists = []
    for path in sorted(file.parent.glob("[!.]*")):
        if match := _SPLIT_LIST.fullmatch(path.name):
            split_lists.append((path, parse_split(str(path), match[1])))
    _, encoding, text = read_text_file(file, code_page)
    container = TokenFile(file, encoding, tuple(split_lists))
    return Detected(container, list(container.records_in(text)))
