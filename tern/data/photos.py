"""The photos of a collection."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from tern.data.collection import CaptionedImage, Collection
from tern.data.reading import Reading
from tern.data.regions import Unreadable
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


def read_photo(collection: Collection, image: CaptionedImage) -> Image.Image:
    if (path := collection.photo(image)) is None:
        raise TernError(f"No photo of {image.id} was found.")
    return load_photo(path)


def read_photos(
    collection: Collection, images: Sequence[CaptionedImage]
) -> tuple[dict[CaptionedImage, Image.Image], dict[CaptionedImage, Unreadable]]:
    """The photos that could be read, and why the others could not."""
    photos, failures = {}, {}
    for image in images:
        try:
            photos[image] = read_photo(collection, image)
        except TernError as error:
            failures[image] = Unreadable(str(error))
    return photos, failures


def photo_stamp(collection: Collection, image: CaptionedImage) -> str:
    """Text that changes when the photo's file does."""
    path = collection.photo(image)
    if path is None or not is_present(path):
        return "missing"
    return stamp_of(holder(path).stat())
