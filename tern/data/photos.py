"""Finds and reads the photo file of an image in a collection."""

from pathlib import Path

from PIL import Image

from tern.data.collection import CaptionedImage, Collection
from tern.data.layout.field_names import is_url
from tern.errors import TernError, abridge
from tern.io.packed import file_on_disk, is_present
from tern.io.photo_files import stamp_of, strict_stamp_of
from tern.io.photos import load_photo

MISSING = "images whose photo is missing"


def photo_path(collection: Collection, image: CaptionedImage) -> Path:
    """The path of the image's photo. Raises TernError if no path is known."""
    path = collection.photo(image)
    if path is None:
        raise TernError(f"No photo of {image.id} was found.")
    return path


def read_photo(collection: Collection, image: CaptionedImage) -> Image.Image:
    return load_photo(photo_path(collection, image))


def photo_stamp(collection: Collection, image: CaptionedImage, *, strict: bool = False) -> str:
    """A fingerprint that changes when the photo's file does: its `stamp_of`, or its `strict_stamp_of`."""
    path = collection.photo(image)
    if path is None or not is_present(path):
        return "missing"
    status = file_on_disk(path).stat()
    return strict_stamp_of(status) if strict else stamp_of(status)


def missing_photos(source: object, collection: Collection) -> dict[str, str]:
    """The names of the missing photos, by image id. Refuses a collection that has no photo at all."""
    missing = {}
    for image in collection.images:
        photo = collection.photo(image)
        if photo is None or not is_present(photo):
            missing[image.id] = image.file or image.id
    if len(missing) < len(collection):
        return missing
    names = list(missing.values())
    if is_url(names[0]):
        raise TernError(
            f"{source} gives URLs, such as {names[0]:.200}, and tern downloads no photos. Fetch them with "
            "img2dataset and give its output folder; or point `images` at them."
        )
    raise TernError(
        f"None of the {len(collection):,} images could be read: found no photo of {abridge(names, 3)}. "
        "Point `images` at them, or choose the field that names them with `image_field`. "
        "Ready features in their place go through `tern prepare`, with `features`."
    )
