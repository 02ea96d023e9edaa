"""Loads a photo as a viewer shows it: upright, in 8-bit sRGB, and over white where it is transparent.

Every photo that tern decodes comes through here, so a damaged or oversized one always gets the same clear error.
"""

import io
import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin
from pillow_heif import register_heif_opener

from tern.errors import TernError
from tern.io.colour_profiles import transform_to_srgb
from tern.io.packed import open_bytes

register_heif_opener()

Photo = str | os.PathLike[str] | Image.Image | bytes | np.ndarray

DECODER_VERSION = 2  # raise it when a file would give other pixels, so that what was cached of photos is not used
PHOTO_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".hif", ".bmp", ".gif", ".tif", ".tiff"}
)
# Left to itself, Pillow would try every decoder that it has, and hand PostScript to another program.
PHOTO_FORMATS = sorted({name for suffix, name in Image.registered_extensions().items() if suffix in PHOTO_SUFFIXES})
# Pillow's decoders report damage with all of these.
DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, struct.error)
MAX_PIXELS = 250_000_000
MAX_WHOLE_PIXELS = 120_000_000  # in any format but JPEG, which alone can be decoded at a fraction of its size
MAX_ASPECT = 200  # models that scale the short side up would blow a sliver up to gigabytes
# no model looks at a tenth of this, and a batch of larger photos would fill the memory
_SHRINK_ABOVE_PIXELS = 25_000_000
_STRIP_PIXELS = 2_000_000
_PILLOW_DEFAULT_MAX_PIXELS = 2**30 // 12
_END_OF_JPEG = b"\xff\xd9"
_TURNS = {  # what makes a photo upright, by its EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow refuses what a 200-megapixel phone takes. Its limit is global, so one that the program has set is left alone.
if Image.MAX_IMAGE_PIXELS == _PILLOW_DEFAULT_MAX_PIXELS:
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
# Image generators keep megabytes of settings in one text chunk. The limit on all chunks together stays.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


def open_photo(photo: Photo) -> Image.Image:
    """A file, its bytes, a Pillow image or a uint8 array as an upright RGB image; see `as_shown`."""
    if isinstance(photo, str | os.PathLike):
        return load_photo(Path(os.fsdecode(photo)))
    if isinstance(photo, bytes | bytearray | memoryview):
        with reporting_damage("The data"):
            return decode_photo(io.BytesIO(photo))
    image = _from_array(photo) if isinstance(photo, np.ndarray) else photo
    if not isinstance(image, Image.Image):
        raise TernError(
            f"A photo is a path, a file's bytes, a Pillow image or a uint8 NumPy array; got {type(photo).__name__}."
        )
    if not all(image.size):
        raise TernError(f"The image is empty: it has {image.width} by {image.height} pixels.")
    if getattr(image, "tile", None) and getattr(image, "fp", None) is None:
        raise TernError("The image's file was closed before its pixels were read. Give its path instead.")
    with reporting_damage(getattr(image, "filename", None) or "The image"):
        return as_shown(image)


def load_photo(path: Path, side: int | None = None) -> Image.Image:
    """Decode a file into an upright RGB image. Raises TernError if it is damaged or beyond the size limits.

    With `side`, a JPEG is decoded at the smallest scale that leaves its longer side at least that long.
    """
    with reporting_damage(path), open_bytes(path) as stream:
        return decode_photo(stream, side=side)


def decode_photo(
    stream: IO[bytes], most_pixels: int = MAX_PIXELS, side: int | None = None, short_side: int | None = None
) -> Image.Image:
    """Decode an open file into an upright RGB image.

    Raises DecompressionBombError before it decodes too many pixels, and one of DECODING_ERRORS for damage.
    `side` is as for `load_photo`, and `short_side` is the same for the photo's shorter side.
    """
    try:
        return _decode(stream, most_pixels, side, short_side)
    except OSError as error:
        stream.seek(0)
        if "truncated" not in str(error) or stream.read(2) != b"\xff\xd8":
            raise
        # A JPEG that lacks only its end marker has all its pixels, so padding before the marker changes none.
        stream.seek(0)
        data = stream.read().removesuffix(b"\xff")
        ended = _decode(io.BytesIO(data + _END_OF_JPEG), most_pixels, side, short_side)
        padded = _decode(io.BytesIO(data + b"\xa5" * 4096 + _END_OF_JPEG), most_pixels, side, short_side)
        if ended.tobytes() != padded.tobytes():
            raise
        return ended


def format_of(path: Path) -> str | None:
    """Pillow's name for the format that a file's first bytes show, if tern reads it."""
    with suppress(*DECODING_ERRORS, Image.DecompressionBombError):
        if path.is_file():  # a pipe would never answer
            with Image.open(path, formats=PHOTO_FORMATS) as photo:
                return photo.format
    return None


def shown_size(path: Path) -> tuple[int, int] | None:
    """Width and height as a viewer shows the photo, from its header."""
    with suppress(*DECODING_ERRORS, Image.DecompressionBombError), open_bytes(path) as stream:
        photo = Image.open(stream, formats=PHOTO_FORMATS)
        return (photo.height, photo.width) if _orientation(photo) in (5, 6, 7, 8) else photo.size
    return None


def as_shown(photo: Image.Image, side: int | None = None) -> Image.Image:
    """The photo as a viewer shows it: upright, in 8-bit sRGB, over white where transparent, and shrunk if huge.

    Converting colours is slow, so a photo that needs it is first shrunk as far as leaves its longer side `side` long.
    """
    if max(photo.size) > MAX_ASPECT * min(photo.size):
        raise TernError(f"A photo of {photo.width} by {photo.height} pixels is beyond the limit of {MAX_ASPECT} to 1")
    photo.load()  # which already turns a TIFF
    turn = _TURNS.get(_orientation(photo))
    to_srgb = transform_to_srgb(photo)
    photo = _in_eight_bits(photo)
    factor = _shrink_factor(photo)
    if to_srgb and side:
        factor = max(factor, max(photo.size) // side)
    mode = to_srgb.input_mode if to_srgb else "RGB"
    photo = _shrunk(photo, factor, mode) if factor > 1 else _opaque(photo, mode)
    if to_srgb:
        photo = to_srgb.apply(photo)
    if turn is not None:
        photo = photo.transpose(turn)
    photo.info = {}  # or it would be turned, and its colours converted, a second time
    return photo


@contextmanager
def reporting_damage(name: object) -> Iterator[None]:
    """Report the many errors of a photo that cannot be read as one."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise TernError(f"{name} does not exist.") from None
    except Image.DecompressionBombError:
        limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        raise TernError(f"{name} has over {limit:,} pixels. Scale it down.") from None
    except Image.UnidentifiedImageError:
        raise TernError(
            f"{name} is not a readable photo (it is empty, or Pillow cannot identify its format)."
        ) from None
    except DECODING_ERRORS as error:
        raise TernError(f"{name} is not a readable photo ({str(error).strip()}).") from error


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)) or not pixels.size:
        raise TernError(
            "A photo's array must be uint8, of [height, width] or [height, width, 3 or 4]; "
            f"got {pixels.dtype} of {list(pixels.shape)}."
        )
    return Image.fromarray(pixels)


def _decode(stream: IO[bytes], most_pixels: int, side: int | None, short_side: int | None) -> Image.Image:
    photo = Image.open(stream, formats=PHOTO_FORMATS)
    if photo.width * photo.height > most_pixels:
        raise Image.DecompressionBombError
    if short_side:
        side = math.ceil(short_side * max(photo.size) / min(photo.size))
    photo.draft(None, _shrunk_size(photo, side))  # a JPEG can be decoded at a fraction of its size
    if photo.width * photo.height > MAX_WHOLE_PIXELS:
        raise TernError(
            f"A {photo.format} of {photo.width} by {photo.height} is beyond the limit of {MAX_WHOLE_PIXELS:,} pixels "
            "for any format but JPEG"
        )
    return as_shown(photo, side)


def _opaque(photo: Image.Image, mode: str) -> Image.Image:
    """A copy in that mode, over white where it is transparent."""
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo.convert(mode)


def _shrunk(photo: Image.Image, factor: int, mode: str) -> Image.Image:
    """`_opaque`, at a fraction of the size. Strip by strip, so that a huge photo is never held twice."""
    shrunk = Image.new(mode, (math.ceil(photo.width / factor), math.ceil(photo.height / factor)))
    rows = factor * math.ceil(_STRIP_PIXELS / (factor * photo.width))
    for top in range(0, photo.height, rows):
        strip = photo.crop((0, top, photo.width, min(top + rows, photo.height)))
        shrunk.paste(_opaque(strip, mode).reduce(factor), (0, top // factor))
    return shrunk


def _orientation(photo: Image.Image) -> int:
    """The EXIF tag, from 1 to 8. Pillow's `exif_transpose` writes all tags back, and fails on any of the wrong type."""
    with suppress(*DECODING_ERRORS):  # a viewer shows a photo with damaged tags as it lies
        return int(photo.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _in_eight_bits(photo: Image.Image) -> Image.Image:
    """Scale deeper values, which `convert` would clip. A TIFF seldom says how much of its range it uses."""
    is_tiff = photo.format == "TIFF"
    if not photo.mode.startswith(("I", "F")):
        # Of deep colour, Pillow keeps the high byte: for 12 bits stored as 16, that is their top four.
        is_deep = is_tiff and photo.mode == "RGB" and 16 in photo.tag_v2.get(ExifTags.Base.BitsPerSample, ())  # type: ignore[attr-defined]
        return photo.point(lambda value: 17 * value) if is_deep and np.asarray(photo).max() < 16 else photo
    values = np.asarray(photo)
    if photo.mode != "F" and not is_tiff:
        return Image.fromarray((values.clip(0, 65535) >> 8).astype(np.uint8))
    known = values[np.abs(values, dtype=np.float32) < 1e30]  # maps mark "no data" with the largest float
    low = float(known.min()) if known.size else 0.0
    high = float(known.max()) if known.size else 0.0
    if photo.mode != "F" and low >= 0 and high < 2**16:
        depth = next(bits for bits in (8, 12, 16) if high < 2**bits)
        return Image.fromarray((values >> (depth - 8)).astype(np.uint8))
    # Floats run to 1 or to 255, and filters overshoot a little. Any other range is stretched.
    white = next((white for white in (1, 255) if low >= -0.1 * white and high <= 1.1 * white), None)
    brightness = values / white if white else (values.astype(np.float64) - low) / (high - low or 1)
    return Image.fromarray((np.nan_to_num(brightness).clip(0, 1) * 255).round().astype(np.uint8))


def _shrink_factor(photo: Image.Image) -> int:
    return math.ceil(math.sqrt(photo.width * photo.height / _SHRINK_ABOVE_PIXELS))


def _shrunk_size(photo: Image.Image, side: int | None) -> tuple[int, int]:
    """The size at which to decode a JPEG: halved until within `_SHRINK_ABOVE_PIXELS`, and as far as `side` allows."""
    factor = 2 ** math.ceil(math.log2(_shrink_factor(photo)))
    while side and factor < 8 and math.ceil(max(photo.size) / (2 * factor)) >= side:
        factor *= 2
    return max(photo.width // factor, 1), max(photo.height // factor, 1)
