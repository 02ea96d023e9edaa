"""Caption files and data set folders, in the layouts of docs/data.md."""

from dataclasses import replace
from pathlib import Path

from tern.data.captions.builder import CollectionBuilder
from tern.data.captions.catalogue_join import CatalogueTable, join_catalogue
from tern.data.captions.fields import BY_NAME, FieldNames
from tern.data.captions.layouts import read_source
from tern.data.captions.photo_search import PhotoSearch
from tern.data.collection import Collection
from tern.data.field_roles import with_roles
from tern.data.reading import Reading
from tern.errors import TernError

__all__ = ["CatalogueTable", "FieldNames", "read_captions", "survey"]


def read_captions(
    source: Path,
    photo_folder: Path | None = None,
    chosen: FieldNames = BY_NAME,
    catalogue: CatalogueTable | None = None,
) -> Collection:
    """`survey`'s collection, after a warning for whatever was left out."""
    return survey(source, photo_folder, chosen, catalogue).after_warnings()


def survey(
    source: Path,
    photo_folder: Path | None = None,
    chosen: FieldNames = BY_NAME,
    catalogue: CatalogueTable | None = None,
) -> Reading:
    """Read a caption file or a data set's folder, whatever its layout. The photos need not be there."""
    if catalogue is None:
        reading, _ = _read(source, photo_folder, chosen)
    else:
        pairs, pair_field = _read(source, photo_folder, replace(chosen, by_id=True))
        photos, _ = _read(catalogue.path, photo_folder, FieldNames(catalogue=True, group=chosen.group))
        reading = join_catalogue(pairs, pair_field, photos, catalogue, chosen.group)
    reading = replace(reading, collection=with_roles(reading.collection, chosen.group, chosen.weight))
    return _without_lone_images(reading) if chosen.group and catalogue is None else reading


def _read(source: Path, photo_folder: Path | None, chosen: FieldNames) -> tuple[Reading, str | None]:
    """Also returns the field that named the images."""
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
        return builder.build(), builder.image_field
    except OSError as error:
        raise TernError(f"Cannot read {error.filename or source}: {error.strerror}.") from error


def _without_lone_images(reading: Reading) -> Reading:
    """Skip the images that have no text, not even through their group."""
    each = zip(reading.collection.images, reading.collection.has_text, strict=True)
    lone = [image.id for image, has_text in each if not has_text]
    return reading.without("images without captions", dict(zip(lone, lone, strict=True)))
