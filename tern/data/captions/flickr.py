"""Flickr8k's and Flickr30k's token files, with the lists of each split's images beside them."""

import re
from pathlib import Path

from tern.data.captions.builder import CollectionBuilder
from tern.errors import TernError
from tern.io.text import read_lines

# A key is name.jpg#0, perhaps with a language as in name.jpg#zhc#0, and perhaps without the suffix.
_LINE = re.compile(r"([^\t,;|]{1,1000}?\.[\w.]{1,12}|[\w-]{1,1000})#((?:[A-Za-z_-]{1,12}#)?\d+)(?:\s++([^\t]*))?")
# Spreadsheets quote a field and double the marks in it. Flickr's own marks stand alone between spaces.
_QUOTED = re.compile(r'"(?=\S|.*"")((?:[^"]|"")*)"')
_SPLIT_LIST = re.compile(r".*\.(train|dev|test)Images\.txt", re.IGNORECASE)
_OPENING_LINES = 20


def is_token_text(text: str) -> bool:
    """Whether the text opens with lines such as "name.jpg#0<tab>A dog runs ."."""
    lines = [
        _LINE.fullmatch(line.strip()) for line in text.split("\n", _OPENING_LINES)[:_OPENING_LINES] if line.strip()
    ]
    return any(line and "." in line[1] for line in lines) or (bool(lines) and all(lines))


def read_tokens(file: Path, builder: CollectionBuilder) -> None:
    for number, line in enumerate(read_lines(file), start=1):
        if not line:
            continue
        where, parts = f"{file}, line {number}", _LINE.fullmatch(line)
        if not parts:
            raise TernError(f"{where}: {line[:60]!r} is not name.jpg#0, one tab and a caption. Mend it.")
        name, index, caption = parts.groups("")
        if quoted := _QUOTED.fullmatch(caption):
            caption = quoted[1].replace('""', '"')
        builder.add_image(where, name, file=name)
        builder.add_caption(where, name, caption, f"{name}#{index}")
    for split_list in sorted(file.parent.glob("[!.]*")):
        if listed := _SPLIT_LIST.fullmatch(split_list.name):
            for number, name in enumerate(read_lines(split_list), start=1):
                if name:
                    builder.add_image(f"{split_list}, line {number}", name, split=listed[1])
