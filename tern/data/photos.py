"""The one way to find and load a photo."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tern.data.collection import CaptionedImage, Collection
from tern.errors import TernError

PHOTO_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"})


def find_photos(folder: Path) -> list[str]:
    """The photos in and below `folder`, as sorted relative paths, without hidden and system files."""
    relative = (path.relative_to(folder) for path in folder.rglob("*") if path.suffix.lower() in PHOTO_SUFFIXES)
    return sorted(
        path.as_posix()
        for path in relative
        if not any(part.startswith(".") or part == "__MACOSX" for part in path.parts)
    )


def photo_collection(folder: Path) -> Collection:
    """A folder's photos, without captions, each known by its relative path."""
    images = tuple(CaptionedImage(id=file, file=file) for file in find_photos(folder))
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
