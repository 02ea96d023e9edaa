"""The batch source of the default config `data`, which follows from what `data.path` holds."""

from pathlib import Path

from tern.data.sources import open_images
from tern.training.settings import TrainSettings
from tern.training.sources.base import BatchSource
from tern.training.sources.collection import CollectionSource


def built_in_source(settings: TrainSettings) -> BatchSource:
    data = settings.data
    parts = [open_images(Path(path), data.overrides, data.catalogue_table) for path in data.path]
    return CollectionSource(settings, parts)
