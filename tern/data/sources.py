"""Opens the source that a command is given, which may be a store, a caption file or a data set's folder."""

from pathlib import Path

from tern.data.captions import CatalogueTable, load_source, read_captions
from tern.data.collection import Collection
from tern.data.image_set import ImageSet
from tern.data.layout import Layout
from tern.data.layout.overrides import NO_OVERRIDES, Overrides
from tern.data.loaded_source import log_summary
from tern.data.photos import MISSING, missing_photos
from tern.data.store import STORE, Store
from tern.errors import TernError
from tern.io.photo_files import find_photos


def open_source(
    source: Path, overrides: Overrides = NO_OVERRIDES, catalogue: CatalogueTable | None = None
) -> tuple[Collection, Store | None]:
    """The source's collection, and the open store if the source is a store. The photos need not be there."""
    if not is_store(source):
        return read_captions(source, overrides, catalogue), None
    store = _open_store(source, overrides, catalogue)
    return store.collection, store


def open_images(
    source: Path,
    overrides: Overrides = NO_OVERRIDES,
    catalogue: CatalogueTable | None = None,
    layout: Layout | None = None,
) -> ImageSet:
    """The source's images, for a model to read: a store, or else those whose photos are there.

    `layout` is the source's, if it has been detected already.
    """
    if is_store(source):
        return _open_store(source, overrides, catalogue)
    loaded = load_source(source, overrides, catalogue, layout)
    loaded = loaded.without_images(MISSING, missing_photos(source, loaded.collection))
    log_summary(loaded)
    return ImageSet(str(source), loaded.collection)


def is_store(source: Path) -> bool:
    """Judges by the manifest's name too, so that a damaged store is reported as that."""
    return STORE.holds(source) or (source / "store.json").is_file()


def is_photo_folder(source: Path) -> bool:
    """Whether it is a folder with photos' files in it, as opposed to a file or a folder of shards."""
    return source.is_dir() and bool(find_photos(source))


def _open_store(folder: Path, overrides: Overrides, catalogue: CatalogueTable | None) -> Store:
    if overrides.chooses_roles or catalogue:
        raise TernError(f"{folder} is a store, whose fields were chosen when it was prepared. Leave out their names.")
    if overrides.fields:
        raise TernError(f"{folder} is a store, whose fields have their kinds. For `fields`, prepare it again.")
    return Store(folder, overrides.group_field, overrides.weight_field, overrides.images)
