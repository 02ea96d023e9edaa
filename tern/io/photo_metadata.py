"""Reads a photo's dimensions and EXIF date from its header, without decoding its pixels. Searches filter by them."""

import os
import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from tern.io.packed import is_present, open_bytes
from tern.io.photos import DECODING_ERRORS, PHOTO_FORMATS

_TAGS = ExifTags.Base

# The fields that a photo has of itself: its folder, and what `read_photo_metadata` gives.
PHOTO_KINDS = {"folder": "text", "size": "number", "width": "number", "height": "number", "taken": "date"}


def read_photo_metadata(path: Path) -> dict[str, Any]:
    """`size` in bytes, `width` and `height` as shown, and `taken` as ISO text. What cannot be read is left out."""
    metadata: dict[str, Any] = {}
    if not is_present(path):  # a pipe would never answer
        return metadata
    with suppress(*DECODING_ERRORS, Image.DecompressionBombError), open_bytes(path) as stream:
        metadata["size"] = stream.seek(0, os.SEEK_END)
        photo = Image.open(stream, formats=PHOTO_FORMATS)
        metadata["width"], metadata["height"] = photo.size
        exif = Image.Image.getexif(photo)  # a PNG's own method decodes it, to look for tags after the pixels
        if exif.get(_TAGS.Orientation) in (5, 6, 7, 8) and photo.format != "TIFF":  # whose size is already turned
            metadata["height"], metadata["width"] = photo.size
        tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
        for tag in (_TAGS.DateTimeOriginal, _TAGS.DateTimeDigitized, _TAGS.DateTime):
            taken = _iso_time(tags.get(tag))
            if taken:
                metadata["taken"] = taken
                break
    return metadata


def _iso_time(tag: object) -> str | None:
    """EXIF's `2024:05:01 12:00:00` in ISO 8601. None for the zeros or blanks of a camera whose clock was never set."""
    with suppress(ValueError):
        return datetime.fromisoformat(re.sub(r"^(\d{4}):(\d\d):", r"\1-\2-", str(tag)[:19].strip("\0 "))).isoformat()
    return None
