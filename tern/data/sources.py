"""Captions from wherever a command is pointed: a store, a caption file or a data set's folder."""

from dataclasses import replace
from pathlib import Path

from tern.data.captions import read_captions
from tern.data.collection import Collection
from tern.data.store import STORE, Store


def open_collection(source: Path, photo_folder: Path | None = None) -> Collection:
    if not STORE.holds(source):
        return read_captions(source, photo_folder)
    collection = Store(source).collection
    return replace(collection, photo_folder=photo_folder or collection.photo_folder)
