"""The one way to find and load a photo."""

import logging
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tern.data.collection import CaptionedImage, Collection
from tern.errors import TernError, abridge

log = logging.getLogger(__name__)

PHOTO_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"})
_UNREADABLE_SUFFIXES = frozenset({".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf"})
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def find_photos(folder: Path) -> list[str]:
    """The photos in and below `folder`, as sorted relative paths, without hidden and system files."""
    return [file for file in _visible_files(folder) if _suffix(file) in PHOTO_SUFFIXES]


def _visible_files(folder: Path) -> list[str]:
    """Links to folders are followed, but no folder is entered twice."""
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


def photo_collection(folder: Path) -> Collection:
    """A folder's photos, without captions, each known by its relative path."""
    files = _visible_files(folder)
    if others := [file for file in files if _suffix(file) in _UNREADABLE_SUFFIXES]:
        log.warning("Skipped %d photos in formats that need converting to JPEG: %s.", len(others), abridge(others))
    images = tuple(CaptionedImage(id=file, file=file) for file in files if _suffix(file) in PHOTO_SUFFIXES)
    if not images:
        raise TernError(f"{folder} holds no photos ({', '.join(sorted(PHOTO_SUFFIXES))}).")
    return Collection(images=images, photo_folder=folder)


def load_photo(path: Path) -> Image.Image:
    """Decode a photo as a viewer shows it."""
    try:
        with Image.open(path) as photo:
            return as_shown(photo)
    except FileNotFoundError:
        raise TernError(f"{path} does not exist.") from None
    # Pillow's decoders report damage with all of these.
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise TernError(f"{path} is not a readable photo ({error}).") from error


def as_shown(photo: Image.Image) -> Image.Image:
    """Upright, in 8-bit RGB, and over white where it is transparent."""
    photo = ImageOps.exif_transpose(photo)
    if photo.mode.startswith("I"):  # 16-bit grey, which `convert` would clip rather than scale
        photo = Image.fromarray((np.asarray(photo).clip(0, 65535) >> 8).astype(np.uint8))
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo.convert("RGB")
