"""The photos of a collection."""

from pathlib import Path

from PIL import Image

from tern.data.collection import CaptionedImage, Collection
from tern.data.reading import Reading
from tern.errors import TernError, abridge
from tern.io.packed import holder, is_present
from tern.io.photo_files import stamp_of, visible_files, walk_photos
from tern.io.photos import PHOTO_SUFFIXES, load_photo


def survey_photos(folder: Path) -> Reading:
    """A folder's photos, without captions, each known by its relative path."""
    walk = walk_photos(folder)
    unreachable = [f"{path} ({reason})" for path, reason in walk.unreachable.items()]
    if not walk.stamps:
        files = [file for file in visible_files(folder) if file not in walk.unreachable]
        found = f", only {abridge(files)}" if files else ""
        closed = f" Cannot reach {abridge(unreachable)}." if unreachable else ""
        raise TernError(f"{folder} holds no photos ({', '.join(sorted(PHOTO_SUFFIXES))}){found}.{closed}")
    skipped = walk.others | ({"folders and files that cannot be reached": unreachable} if unreachable else {})
    images = tuple(CaptionedImage(id=file, file=file) for file in walk.stamps)
    facts = {"source": [str(folder)], "layout": ["photos without captions"]}
    return Reading(Collection(images=images, photo_folder=folder), facts, skipped)


def photo_path(collection: Collection, image: CaptionedImage) -> Path:
    if (path := collection.photo(image)) is None:
        raise TernError(f"No photo of {image.id} was found.")
    return path


def read_photo(collection: Collection, image: CaptionedImage) -> Image.Image:
    return load_photo(photo_path(collection, image))


def photo_stamp(collection: Collection, image: CaptionedImage) -> str:
    """Text that changes when the photo's file does."""
    path = collection.photo(image)
    if path is None or not is_present(path):
        return "missing"
    return stamp_of(holder(path).stat())
