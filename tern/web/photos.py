"""Decoding uploaded photos, and encoding indexed ones for the browser."""

import io
from pathlib import Path
from typing import BinaryIO

from fastapi import HTTPException
from PIL import Image

from tern.errors import TernError
from tern.io.photos import DECODING_ERRORS, PHOTO_FORMATS, decode_photo, load_photo
from tern.web.schema import MAX_UPLOAD_PIXELS


def read_upload(file: BinaryIO) -> Image.Image:
    """Decode an uploaded photo, unless its header shows that it is too large."""
    try:
        return decode_photo(file, MAX_UPLOAD_PIXELS)
    except Image.DecompressionBombError:
        raise HTTPException(413, f"The photo has over {MAX_UPLOAD_PIXELS:,} pixels. Scale it down.") from None
    except TernError as error:
        raise HTTPException(413, f"{error}. Crop it.") from None
    except DECODING_ERRORS:
        raise HTTPException(415, f"The file is not a readable photo ({', '.join(PHOTO_FORMATS)}).") from None


def as_jpeg(path: Path, side: int) -> bytes:
    """The photo as the model saw it, at most `side` pixels wide and high, and without its metadata."""
    photo, encoded = load_photo(path), io.BytesIO()
    photo.thumbnail((side, side))
    photo.save(encoded, "JPEG", quality=85)
    return encoded.getvalue()
