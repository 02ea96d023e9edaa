"""Rows of named fields, from tables and JSON Lines alike: which field is which, and what a row adds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from tern.data.captions.builder import CollectionBuilder
from tern.errors import TernError, abridge
from tern.io.photos import PHOTO_SUFFIXES

# Names are compared in lower case without spaces or punctuation. The first that is present is taken.
_FILE = (
    *("filename", "imagefilename", "imagefile", "imagepath", "imgpath", "filepath", "path", "file"),
    *("imagename", "imgname", "image", "img", "photo", "picture"),
)
_IMAGE_ID = ("imageid", "cocoid", "imgid", "photoid")
_CAPTION = ("caption", "text", "sentence", "comment", "description", "raw")
_CAPTION_ID = ("captionid", "sentid")
_SUFFIXES = tuple(PHOTO_SUFFIXES)

FIELD_ADVICE = "Name one field image (or file_name, image_id) and one caption (or text, sentence)."


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The position of each field that matters."""

    image_id: int
    captions: tuple[int, ...]
    file: int | None = None
    caption_id: int | None = None
    split: int | None = None
    width: int | None = None
    height: int | None = None


@dataclass(frozen=True)
class Part:
    """The split and photo folder that a caption file's name or location implies for its rows."""

    split: str | None = None
    folder: str = ""  # "train/" for train/metadata.jsonl, whose names start from there


def find_columns(where: str, names: Sequence[str]) -> Columns | None:
    """The positions of the known fields among `names`; None unless they include an image and a caption."""
    try:
        return _find_columns(tuple(names))
    except TernError as error:
        raise TernError(f"{where}: {error}") from None


@lru_cache(maxsize=16)  # JSON Lines repeats its names on every line
def _find_columns(names: tuple[str, ...]) -> Columns | None:
    keys = [re.sub(r"[\W_]+", "", name.lower()) for name in names]

    def first(*wanted: str) -> int | None:
        key = next((key for key in wanted if key in keys), None)
        if key and keys.count(key) > 1:
            raise TernError(f"two fields are named {names[keys.index(key)]!r}. Rename or remove one.")
        return keys.index(key) if key else None

    # "captions" and "caption_2" count as "caption".
    kinds = [re.sub(r"s?\d*$", "", key[:40]) for key in keys]
    present = [kind for kind in _CAPTION if kind in kinds]
    image_id = first(*_IMAGE_ID, *_FILE, "id") if present else None
    if image_id is None:
        return None
    if len(present) > 1 and present[0] != "caption":
        raise TernError(f"any of {abridge(present)} could be the caption. Rename the right one to caption.")
    return Columns(
        image_id=image_id,
        captions=tuple(position for position, kind in enumerate(kinds) if kind == present[0]),
        file=first(*_FILE),
        caption_id=first(*_CAPTION_ID),
        split=first("split"),
        width=first("width"),
        height=first("height"),
    )


def add_record(where: str, values: Sequence[object], columns: Columns, part: Part, builder: CollectionBuilder) -> None:
    def value(position: int | None) -> object:
        return None if position is None else values[position]

    image_id, file = value(columns.image_id), value(columns.file)
    if file is None and is_photo_name(image_id):
        file = image_id
    if isinstance(file, str) and file.strip():
        placed = part.folder + file.strip()
        image_id, file = placed if image_id == file else image_id, placed
    if image_id:
        split, size = value(columns.split) or part.split, (value(columns.width), value(columns.height))
        builder.add_image(where, image_id, split=split, file=file, size=size)
    cells = [values[position] for position in columns.captions]
    captions = [caption for cell in cells for caption in (cell if isinstance(cell, list) else [cell])]
    if len(cells) > 1:  # in a wide table, images with fewer captions leave cells empty
        captions = [caption for caption in captions if caption]
    caption_id = value(columns.caption_id) if len(captions) == 1 else None
    for caption in captions:
        builder.add_caption(where, image_id, caption, caption_id)


def is_photo_name(value: object) -> bool:
    return isinstance(value, str) and value.rstrip().lower().endswith(_SUFFIXES)
