"""Splits a cell that lists several photos, as shops' exports have them."""

import re
from typing import Any

from tern.io.photo_files import is_photo_name

_SEPARATORS = ",;| \n"
_SEPARATOR = re.compile(r"([,;|\n])")
_BEFORE_URL = re.compile(r"(?<=[,;|\s])(?=https?://)")
_OTHER_MEDIA = (".mp4", ".mov", ".webm", ".svg", ".pdf", ".glb")  # which a product's gallery may hold too
_IN_BRACKETS = re.compile(r"\{.*\}|\[.*\]", re.DOTALL)  # an array as PostgreSQL or Java prints it
_LINK_AFTER_NAME = re.compile(r" \(https?://[^\s)]+\)")  # as Airtable writes an attachment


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
