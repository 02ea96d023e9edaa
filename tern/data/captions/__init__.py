"""Caption files and data set folders, in the layouts of docs/data.md."""

from pathlib import Path

from tern.data.captions.builder import CollectionBuilder
from tern.data.captions.layouts import read_source
from tern.data.captions.photo_search import attach_photos
from tern.data.collection import Collection
from tern.errors import TernError

__all__ = ["read_captions"]


def read_captions(source: Path, photo_folder: Path | None = None) -> Collection:
    """Read a caption file or a data set's folder, whatever its layout. The photos need not be there."""
    builder = CollectionBuilder(source)
    try:
        if not (source.is_file() or source.is_dir()):
            problem = "is not a regular file" if source.exists() else "does not exist"
            raise TernError(f"{source} {problem}. Give a caption file or a data set's folder.")
        if photo_folder and not photo_folder.is_dir():
            raise TernError(f"{photo_folder} is not a folder. Give --images the folder of the photos.")
        home = read_source(source, builder)
        return attach_photos(builder.build(), home, photo_folder)
    except OSError as error:
        raise TernError(f"Cannot read {error.filename or source}: {error.strerror}.") from error
