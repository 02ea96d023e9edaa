"""The batch source of the default config `data`, which follows from what `data.path` holds."""

from dataclasses import replace
from pathlib import Path

from tern.data.datasets import open_dataset
from tern.data.layout import Layout, detect
from tern.data.sources import is_store, open_images
from tern.errors import TernError
from tern.training.settings import DataSettings, TrainSettings
from tern.training.sources.base import BatchSource
from tern.training.sources.collection import CollectionSource
from tern.training.sources.stream import StreamSource

_SAMPLE_SIZE = 1000  # the records from which the fields of shards are detected


def built_in_source(settings: TrainSettings) -> BatchSource:
    data = settings.data
    if data.dataset is not None:
        return CollectionSource(settings, [open_dataset(data.dataset, data.overrides)])
    paths = [Path(path) for path in data.path]
    layouts = [_layout_of(path, data) for path in paths]
    shard_sets = [layout for layout in layouts if layout and layout.photos.is_packed]
    if shard_sets and len(paths) == 1:
        return StreamSource(settings, shard_sets[0])
    if shard_sets:
        raise TernError(
            f"{shard_sets[0].source} holds shards, and a stream cannot be mixed with other paths. Give data.path one "
            "folder with all the shards, or make a store of each with `tern prepare`."
        )
    parts = [
        open_images(path, data.overrides, data.catalogue_table, layout)
        for path, layout in zip(paths, layouts, strict=True)
    ]
    return CollectionSource(settings, parts)


def _layout_of(path: Path, data: DataSettings) -> Layout | None:
    """None for a store, and for a table of pairs whose photos are in a catalogue."""
    if is_store(path) or data.catalogue:
        return None
    return detect(path, replace(data.overrides, sample_size=_SAMPLE_SIZE))
