"""The one way to find and load a photo."""

import logging
import math
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tern.errors import TernError, abridge

log = logging.getLogger(__name__)

Photo = str | os.PathLike[str] | Image.Image

PHOTO_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"})
_UNREADABLE_SUFFIXES = frozenset({".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf"})
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")

# Left to itself, Pillow would try every decoder that it has, and hand PostScript to another program.
PHOTO_FORMATS = sorted({name for suffix, name in Image.registered_extensions().items() if suffix in PHOTO_SUFFIXES})
DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError)  # Pillow's decoders report damage with all of these
MAX_PIXELS = 250_000_000
MAX_ASPECT = 200  # models that scale the short side up would blow a sliver up to gigabytes
_KEPT_PIXELS = 25_000_000  # no model looks at a tenth of this, and a batch of larger photos would fill the memory
_PILLOW_DEFAULT = 2**30 // 12

# Pillow refuses what a 200-megapixel phone takes. Its limit is global, so one that the program has set is left alone.
if Image.MAX_IMAGE_PIXELS == _PILLOW_DEFAULT:
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS


def find_photos(folder: Path) -> list[str]:
    """The photos in and below `folder`, as sorted relative paths, without hidden and system files."""
    return [file for file in _visible_files(folder) if _suffix(file) in PHOTO_SUFFIXES]


def _visible_files(folder: Path) -> list[str]:
    """The sorted relative paths of all but hidden and system files. Links are followed, each folder once."""
    files, entered = list[str](), {folder.resolve()}
    for parent, folders, names in os.walk(folder, followlinks=True):
        # A folder comes before a link to it.
        visible = sorted(filter(_is_visible, folders), key=lambda name: (Path(parent, name).is_symlink(), name))
        folders.clear()
        for name in visible:
            if (real := Path(parent, name).resolve()) not in entered:
                entered.add(real)
                folders.append(name)
        prefix = Path(parent).relative_to(folder).as_posix()
        files += (name if prefix == "." else f"{prefix}/{name}" for name in filter(_is_visible, names))
    return sorted(files)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS


def _suffix(file: str) -> str:
    return file[file.rfind(".") :].lower()


def require_photos(folder: Path) -> list[str]:
    """`find_photos`, with a warning for those in other formats and an error if there are none."""
    files = _visible_files(folder)
    if others := [file for file in files if _suffix(file) in _UNREADABLE_SUFFIXES]:
        log.warning("Skipped %d photos in formats that need converting to JPEG: %s.", len(others), abridge(others))
    if not (photos := [file for file in files if _suffix(file) in PHOTO_SUFFIXES]):
        raise TernError(f"{folder} holds no photos ({', '.join(sorted(PHOTO_SUFFIXES))}).")
    return photos


def open_photo(photo: Photo) -> Image.Image:
    """A file or a Pillow image as an upright RGB image; see `as_shown`."""
    return as_shown(photo) if isinstance(photo, Image.Image) else load_photo(Path(photo))


def load_photo(path: Path) -> Image.Image:
    """Decode a file into an upright RGB image. Raises TernError if it is damaged or beyond the size limits."""
    try:
        with Image.open(path, formats=PHOTO_FORMATS) as photo:
            if photo.width * photo.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            photo.draft(None, _shrunk_size(photo))  # a JPEG can be decoded at a fraction of its size
            return as_shown(photo)
    except FileNotFoundError:
        raise TernError(f"{path} does not exist.") from None
    except Image.DecompressionBombError:
        limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        raise TernError(f"{path} has over {limit:,} pixels. Scale it down.") from None
    except DECODING_ERRORS as error:
        raise TernError(f"{path} is not a readable photo ({error}).") from error


def as_shown(photo: Image.Image) -> Image.Image:
    """The photo as a viewer shows it: upright, in 8-bit RGB, over white where transparent, and shrunk if huge."""
    if max(photo.size) > MAX_ASPECT * min(photo.size):
        raise TernError(f"A photo of {photo.width} by {photo.height} pixels is beyond the limit of {MAX_ASPECT} to 1")
    photo = ImageOps.exif_transpose(photo)
    if photo.mode.startswith("I"):  # 16-bit grey, which `convert` would clip rather than scale
        photo = Image.fromarray((np.asarray(photo).clip(0, 65535) >> 8).astype(np.uint8))
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    photo = photo.convert("RGB")
    return photo.reduce(factor) if (factor := _shrinkage(photo)) > 1 else photo


def _shrinkage(photo: Image.Image) -> int:
    return math.ceil(math.sqrt(photo.width * photo.height / _KEPT_PIXELS))


def _shrunk_size(photo: Image.Image) -> tuple[int, int]:
    """The size at which to decode a JPEG: the photo halved as often as needed to come within `_KEPT_PIXELS`."""
    factor = 2 ** math.ceil(math.log2(_shrinkage(photo)))
    return max(photo.width // factor, 1), max(photo.height // factor, 1)
