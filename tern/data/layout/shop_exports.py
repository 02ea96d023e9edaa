"""The two ways in which shops list a product's further photos: in the same cell, or in rows under its handle."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tern.data.columns import plain_name
from tern.data.layout.field_names import HANDLE_NAMES, PRODUCT_TITLE_NAMES
from tern.io.photo_files import is_photo_name

_SEPARATORS = ",;| \n"
_SEPARATOR = re.compile(r"([,;|\n])")
_BEFORE_URL = re.compile(r"(?<=[,;|\s])(?=https?://)")
_OTHER_MEDIA = (".mp4", ".mov", ".webm", ".svg", ".pdf", ".glb")  # which a product's gallery may hold too
_IN_BRACKETS = re.compile(r"\{.*\}|\[.*\]", re.DOTALL)  # an array as PostgreSQL or Java prints it
_LINK_AFTER_NAME = re.compile(r" \(https?://[^\s)]+\)")  # as Airtable writes an attachment
_OF_THE_PHOTO = re.compile(r"image|img|photo|picture|thumbnail|^alt(text)?$|^(position|width|height)$")
_OF_THE_VARIANT = re.compile(r"variant|option\d*value")


def photos_in_cell(cell: Any) -> Any:
    """The list of the photos that a text names, if they are several; likewise for each text in a list.

    >>> photos_in_cell("Mug, red.jpg|Mug, blue.jpg"), photos_in_cell("Mug, red.jpg")
    (['Mug, red.jpg', 'Mug, blue.jpg'], 'Mug, red.jpg')
    """
    if isinstance(cell, list):
        return [photo for item in map(photos_in_cell, cell) for photo in (item if isinstance(item, list) else [item])]
    if not isinstance(cell, str):
        return cell
    text = cell[1:-1] if _IN_BRACKETS.fullmatch(cell) else cell
    if text.startswith(("http://", "https://")):  # a URL may hold separators, and need not have a suffix
        urls = [url.strip(_SEPARATORS) for url in _BEFORE_URL.split(text)]
        names = [name for url in urls for name in _names_up_to_suffixes(url) or [url]]
    else:
        names = _names_up_to_suffixes(_LINK_AFTER_NAME.sub("", text))
    if len(names) > 1:
        return list(dict.fromkeys(names))
    return names[0] if names else cell


def _names_up_to_suffixes(cell: str) -> list[str]:
    """Split at each separator that follows the suffix of a photo or a video. Empty unless the cell ends with one."""
    names = []
    name = ""
    for piece in _SEPARATOR.split(cell):
        if name or piece.strip(_SEPARATORS):
            name += piece
        if is_photo_name(piece) or piece.lower().endswith(_OTHER_MEDIA):
            names.append(name.strip())
            name = ""
    return [] if name else names


@dataclass(frozen=True)
class ContinuedProducts:
    """A product has one row with its title. Its other rows repeat the handle, and leave the shared cells empty."""

    handle: str  # these three name columns
    title: str
    photo: str
    for_photos: tuple[str, ...]  # the columns that are shared with a row that only adds a photo
    for_variants: tuple[str, ...]  # and those that are shared with a row that has values too, such as a size's price

    def fill_in(self, rows: Sequence[dict[str, Any]]) -> None:
        """Copy the shared cells into each row that brings its product another photo."""
        with_title = [row for row in rows if row.get(self.handle) and row.get(self.title)]
        titled = {row[self.handle]: row for row in reversed(with_title)}
        seen = {(row[self.handle], str(row.get(self.photo))) for row in with_title}
        for row in rows:
            handle, photo = row.get(self.handle), row.get(self.photo)
            if handle not in titled or not photo or (handle, str(photo)) in seen:
                continue
            seen.add((handle, str(photo)))
            is_variant = not all(_is_empty(row.get(name)) for name in self.for_photos)
            for name in self.for_variants if is_variant else self.for_photos:
                if _is_empty(row.get(name)):
                    row[name] = titled[handle].get(name)


def detect_continued_products(
    names: Sequence[str], rows: Sequence[dict[str, Any]], photo: str, ids: Iterable[str]
) -> ContinuedProducts | None:
    """None unless some handle has rows without a title, and no handle has two titles. `ids` are never shared."""
    by_plain_name = {plain_name(name): name for name in reversed(names)}
    handle = next((by_plain_name[name] for name in HANDLE_NAMES if name in by_plain_name), None)
    # Beside a mere id, an empty caption is just that.
    titles = (*PRODUCT_TITLE_NAMES, "caption") if "handle" in str(handle).lower() else PRODUCT_TITLE_NAMES
    title = next((by_plain_name[name] for name in titles if name in by_plain_name), None)
    if not handle or not title or handle == photo or not all(isinstance(row.get(handle) or "", str) for row in rows):
        return None
    titled = {(row[handle], str(row[title])) for row in rows if row.get(handle) and row.get(title)}
    handles = {product for product, _ in titled}
    further = [row for row in rows if row.get(handle) in handles and not row.get(title)]
    if len(handles) < len(titled) or not any(row.get(photo) for row in further):
        return None
    unshared = {handle, photo, *ids}
    for_photos = [name for name in names if name not in unshared and not _OF_THE_PHOTO.search(plain_name(name))]
    # A variant's empty cell, such as a sale's price, is its own where other variants fill that column.
    filled = {name for row in further for name, value in row.items() if not _is_empty(value)}
    for_variants = [name for name in for_photos if name not in filled and not _OF_THE_VARIANT.match(plain_name(name))]
    return ContinuedProducts(handle, title, photo, tuple(for_photos), tuple(for_variants))


def _is_empty(value: object) -> bool:
    return value is None or value == ""
