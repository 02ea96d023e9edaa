"""Caption files and data set folders, in the layouts of docs/data.md."""

from pathlib import Path

from tern.data.captions.builder import CollectionBuilder
from tern.data.captions.fields import BY_NAME, FieldNames
from tern.data.captions.layouts import read_source
from tern.data.captions.photo_search import PhotoSearch
from tern.data.collection import Collection
from tern.data.reading import Reading
from tern.errors import TernError

__all__ = ["FieldNames", "read_captions", "survey"]


def read_captions(source: Path, photo_folder: Path | None = None, chosen: FieldNames = BY_NAME) -> Collection:
    """`survey`'s collection, after a warning for whatever was left out."""
    return survey(source, photo_folder, chosen).after_warnings()


def survey(source: Path, photo_folder: Path | None = None, chosen: FieldNames = BY_NAME) -> Reading:
    """Read a caption file or a data set's folder, whatever its layout. The photos need not be there."""
    try:
        if not (source.is_file() or source.is_dir()):
            problem = "is not a regular file" if source.exists() else "does not exist"
            raise TernError(f"{source} {problem}. Give a caption file or a data set's folder.")
        if photo_folder and not photo_folder.is_dir():
            raise TernError(f"{photo_folder} is not a folder. Give --images the folder of the photos.")
        builder = CollectionBuilder(
            source, chosen, PhotoSearch(source if source.is_dir() else source.parent, photo_folder)
        )
        read_source(source, builder)
        return builder.build()
    except OSError as error:
        raise TernError(f"Cannot read {error.filename or source}: {error.strerror}.") from error
