"""The record that every container yields, and the checks that its values pass."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from tern.data.columns import NOT_TEXT, FieldValues
from tern.data.layout.splits import is_split, parse_split, split_among
from tern.errors import TernError

MAX_CAPTION_CHARACTERS = 100_000
MAX_NAME_CHARACTERS = 1_000
DAMAGED = "damaged samples"  # why a sample of a shard is skipped. Unlike a table's row, it cannot easily be corrected

_PIXELS = re.compile(r"\s*0*([1-9]\d{0,8})(?:\.0*)?\s*")

T = TypeVar("T")


class Record(NamedTuple):
    """What one row, line or object of a source says of one image. Several records may name the same image."""

    where: str  # its file and line, for messages
    image_id: str  # empty if it names no image
    file: str | None = None  # the photo as the source names it, with forward slashes
    split: str | None = None  # train, val or test
    size: tuple[int, int] | None = None  # the photo's width and height in pixels
    captions: tuple[str, ...] = ()  # an empty cell is an empty caption
    caption_ids: tuple[str, ...] = ()  # one for each caption, or none at all
    negatives: tuple[str, ...] = ()  # texts that were judged wrong for the image
    fields: FieldValues | None = None  # its columns without a role
    lists_image: bool = True  # False if it only refers to an image that another record lists, as COCO's captions do
    is_packed: bool = False  # the photo is inside a shard. If it has no name there, `image_id` equals `file`


class Skipped(NamedTuple):
    """Something in a source that is not read, to be counted and listed for the user."""

    reason: str
    name: str


class BadCaption(TernError):
    """A caption is too long, or is not text."""


def skipped_for(reason: str, names: Iterable[str]) -> list[Skipped]:
    return [Skipped(reason, name) for name in names]


def line_span(file: Path, first: int, last: int) -> str:
    """The `where` of a record that was made of several lines."""
    return f"{file}, line {first}" if first == last else f"{file}, lines {first} to {last}"


def checked_text(where: str, role: str, value: object, limit: int = MAX_NAME_CHARACTERS) -> str:
    """Validate a text and strip its white space; None becomes "". `role` names the value in error messages."""
    if isinstance(value, str) and len(value) <= limit and value.isprintable():  # the fast path
        return value.strip()
    if value is None:
        return ""
    if not isinstance(value, str):
        raise TernError(f"{where}: the {role} is a {type(value).__name__}. Write it as text.")
    if len(value) > limit:
        raise TernError(f"{where}: the {role} has {len(value):,} characters. Shorten it to {limit:,}.")
    if stray := NOT_TEXT.search(value):
        raise TernError(f"{where}: the {role} holds {stray[0]!a}, which is not text. Remove it.")
    return value.strip()


def checked_id(where: str, value: object) -> str:
    image_id = checked_text(where, "image id", value)
    if not image_id:
        raise TernError(f"{where}: an image has no id. Give it one, or remove it.")
    return image_id


def checked_file(where: str, value: object) -> str | None:
    return checked_text(where, "file name", value).replace("\\", "/") or None


def checked_split(where: str, value: object) -> str | None:
    """The split that a value names. Among tags, in a list or in one text, it is the one that is a split."""
    if isinstance(value, list):
        return split_among(where, [tag for tag in value if isinstance(tag, str)])
    text = checked_text(where, "split", value)
    if is_split(text):
        return parse_split(where, text)
    return split_among(where, re.split("[,;|]", text)) or parse_split(where, text)


def checked_caption(where: str, value: object) -> str:
    try:
        return checked_text(where, "caption", value, MAX_CAPTION_CHARACTERS)
    except TernError as error:
        raise BadCaption(str(error)) from None


def checked_negatives(where: str, values: Iterable[object]) -> tuple[str, ...]:
    """Validate the negatives, and drop the empty ones."""
    texts = [checked_text(where, "negative", value, MAX_CAPTION_CHARACTERS) for value in values]
    return tuple(text for text in texts if text)


def pixel_size(width: object, height: object) -> tuple[int, int] | None:
    """(width, height), or None unless both are positive integers: exporters write 0 or N/A, and shops centimetres."""
    across, down = _PIXELS.fullmatch(str(width)), _PIXELS.fullmatch(str(height))
    return (int(across[1]), int(down[1])) if across and down else None


def drain(items: list[T]) -> Iterator[T]:
    """Yield the items in order and empty the list, so that each can be freed once it has been used."""
    items.reverse()
    while items:
        yield items.pop()
