"""Captions from wherever a command is pointed: a store, a caption file or a data set's folder."""

from dataclasses import replace
from pathlib import Path

from tern.data.captions import CatalogueTable, read_captions
from tern.data.captions.fields import BY_NAME, FieldNames
from tern.data.collection import Collection
from tern.data.store import STORE, Store
from tern.errors import TernError


def open_collection(
    source: Path,
    photo_folder: Path | None = None,
    chosen: FieldNames = BY_NAME,
    catalogue: CatalogueTable | None = None,
) -> Collection:
    if not STORE.holds(source):
        return read_captions(source, photo_folder, chosen, catalogue)
    if chosen or catalogue:
        raise TernError(f"{source} is a store, whose fields were chosen when it was prepared. Leave out their names.")
    collection = Store(source, chosen.group, chosen.weight).collection
    return replace(collection, photo_folder=photo_folder or collection.photo_folder)
