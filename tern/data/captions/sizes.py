"""`images/sizes.pkl` of the authors' Flickr30k download: each photo's width and height, in the JSON's order."""

import logging
import pickle
from pathlib import Path
from typing import NoReturn

from tern.data.captions.builder import CollectionBuilder
from tern.errors import TernError

log = logging.getLogger(__name__)


class _PlainValues(pickle.Unpickler):
    """A pickle runs code only through what it imports, and a list of pairs needs nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def listed_sizes(captions: Path, count: int, builder: CollectionBuilder) -> list[tuple[str | None, str | None]]:
    """The sizes of the `count` images in Karpathy's file `captions`; all unknown if no list lies with it."""
    home = captions.absolute().parent
    folders = (builder.photos.given, home / "images", home.parent / "images" if home.name == "annotations" else None)
    file = next((own for folder in folders if folder and (own := folder / "sizes.pkl").is_file()), None)
    if file is None:
        return [(None, None)] * count
    try:
        with file.open("rb") as stream:
            sizes = [(width, height) for width, height in _PlainValues(stream).load()]
    except Exception as error:  # a torn pickle can raise nearly anything
        raise TernError(f"{file} is not a list of widths and heights: {error}. Download it again.") from error
    if not all(type(side) is int and side > 0 for size in sizes for side in size):
        raise TernError(f"{file} holds sizes that are not whole numbers of pixels. Download it again.")
    if len(sizes) != count:
        log.warning("%s is not used: it has %d sizes for the %d images of %s.", file, len(sizes), count, captions)
        return [(None, None)] * count
    builder.note("sizes", str(file))
    return [(str(width), str(height)) for width, height in sizes]
