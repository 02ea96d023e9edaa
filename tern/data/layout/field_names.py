"""The names that people give to the columns of photos, ids and captions, and tests for them.

Names are compared by their `plain_name`. Each list is in order of preference.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from tern.data.columns import plain_name
from tern.data.layout.overrides import Contents, Overrides
from tern.io.photo_files import is_photo_name

PHOTO_NAMES = (
    *("filename", "imagefilename", "imagefile", "imagepath", "imgpath", "filepath", "path", "file"),
    *("imagename", "imgname", "image", "img", "photo", "picture", "images", "imagepaths", "filenames", "photos"),
    "imagesrc",
)
IMAGE_ID_NAMES = ("imageid", "cocoid", "imgid", "photoid")
PRODUCT_ID_NAMES = ("sku", "productid", "itemid", "product", "item")
HANDLE_NAMES = (
    "handle",
    "urlhandle",
    "producthandle",
    "handleid",
    "slug",
    "urlkey",
    "productid",
    "itemid",
    "sku",
    "id",
)
PRODUCT_TITLE_NAMES = ("title", "producttitle", "productname", "name", "description")
CAPTION_NAMES = ("caption", "text", "sentence", "comment", "description", "raw")
CATALOGUE_CAPTION_NAMES = ("caption", "sentence")  # in a catalogue, the other names are ordinary fields
TITLE_NAMES = ("title", "txt", "alttext", "query", "searchterm", "searchquery")  # captions only if nothing else is
# Only in contrast items do these names mean a caption.
RIGHT_CAPTION_NAMES = ("rightcaption", "positivecaption", "poscaption", "truecaption", "right", "positive")
WRONG_CAPTION_NAMES = (
    *("negativecaption", "wrongcaption", "negcaption", "falsecaption", "negativetext", "hardnegative"),
    *("negative", "wrong", "foil"),
)


@lru_cache(maxsize=1024)
def singular_name(name: str) -> str:
    """The plain name without a plural's s or a number.

    >>> singular_name("Captions"), singular_name("caption_2")
    ('caption', 'caption')
    """
    return re.sub(r"s?\d*$", "", plain_name(name)[:40]) or plain_name(name)


def first_step(path: str) -> str:
    """The field at which a JMESPath starts: `turns` for `turns[1].value`."""
    return re.split(r"[.\[]", path)[0]


def has_caption(names: Iterable[str], caption_field: str | None = None, *, or_title: bool = True) -> bool:
    """Whether these fields include `caption_field`, or without one, a field that is named like a caption."""
    wanted: tuple[str, ...] = CAPTION_NAMES
    if caption_field:
        wanted = (singular_name(caption_field), singular_name(first_step(caption_field)))
    elif or_title:
        wanted += TITLE_NAMES
    return any(singular_name(name) in wanted for name in names)


def has_image(names: Iterable[str], overrides: Overrides) -> bool:
    """Whether these fields include the chosen image field, or without one, a field named like a photo or an id."""
    wanted: tuple[str, ...] = (*PHOTO_NAMES, *IMAGE_ID_NAMES, "id")
    if overrides.image_field:
        wanted = (plain_name(overrides.image_field),)
    elif overrides.contents is Contents.PAIRS_BY_ID:
        wanted += PRODUCT_ID_NAMES
    return any(plain_name(name) in wanted for name in names)


def id_names(names: Iterable[str]) -> list[str]:
    """Those of a catalogue's fields that are named like an id."""
    return [name for name in names if plain_name(name) in (*PRODUCT_ID_NAMES, *IMAGE_ID_NAMES, "id")]


def is_url(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"(https?|s3|gs)://\S+", value.strip()))


def is_photo_or_url(value: object) -> bool:
    return is_photo_name(value) or is_url(value)


def default_names(row: Sequence[Any], *, numbered: bool) -> list[str]:
    """Names for the cells of a row that has no header: 1, 2, 3 for the user to choose from.

    A row of two cells is taken for a photo and its caption, in either order, unless `numbered` is set.
    """
    width = max(place + 1 for place, value in enumerate(row) if value or place < 2)
    if width == 2 and not numbered:
        return ["image", "caption"] if is_photo_or_url(row[0]) else ["caption", "image"]
    return [str(number) for number in range(1, width + 1)]
