"""Reads a Hugging Face or PyTorch data set as an image set. The photos stay in the data set, and are not copied."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tern.data.captions import load_layout
from tern.data.columns import Notation
from tern.data.digests import short_digest
from tern.data.image_set import ImagesInMemory, content_sha256
from tern.data.layout import Layout, Overrides, Record
from tern.data.layout.containers import Container
from tern.data.layout.containers.parquet import as_text
from tern.data.layout.field_types import detect_field_types
from tern.data.layout.photo_root import PhotoRoot, PhotoSearch
from tern.data.layout.records import Skipped
from tern.data.layout.role_detection import detect_roles
from tern.data.layout.roles import RawRecord, Roles, Subset
from tern.data.layout.splits import parse_split
from tern.data.loaded_source import log_summary
from tern.errors import TernError, abridge
from tern.io.photo_files import is_photo_name
from tern.io.photos import Photo
from tern.runtime.progress import progress

_NAME = "the data set"
_UNREADABLE = "images whose photo is unreadable"
_ROWS_READ_TWICE = 16  # to find out whether the data set augments its photos at random


def is_dataset(data: object) -> bool:
    """Whether `data` is anything other than a path or a list of paths."""
    items = data if isinstance(data, list | tuple) else [data]
    return not all(isinstance(item, str | os.PathLike) for item in items)


def open_dataset(dataset: Any, overrides: Overrides) -> ImagesInMemory:
    """`dataset` has a length, and each item is an (image, text) pair or a dict. Or it maps splits to such data sets.

    Its fields get their roles as a table's do. Rows with the same photo become one image.
    """
    return read_dataset(dataset, overrides)[0]


def read_dataset(dataset: Any, overrides: Overrides) -> tuple[ImagesInMemory, Layout]:
    """`open_dataset`, with the layout from which its rows can be read as records."""
    by_split = dict(dataset) if isinstance(dataset, Mapping) else {"": dataset}
    parts = {name: _Part(name, part, overrides) for name, part in by_split.items()}
    if not parts:
        raise TernError("The data set has no splits.")
    listing = _Listing(overrides)
    with progress("Reading the data set", sum(map(len, parts.values()))) as advance:
        for part in parts.values():
            for row in range(len(part)):
                listing.add(part, row)
                advance(1)

    overrides = replace(overrides, image_field=next(iter(parts.values())).image_field)
    roles, records = detect_roles(_NAME, listing.records, overrides, PhotoSearch(Path(), None))
    container = _Rows(type(dataset).__name__, roles, records)
    loaded = load_layout(
        Layout(Path(_NAME), overrides, (container,), PhotoRoot(), detect_field_types(records, overrides))
    )
    log_summary(loaded)
    ids = loaded.collection.image_ids
    photos = _Photos([listing.places[image_id] for image_id in ids])
    digests = np.array([listing.digests[image_id] for image_id in ids], np.uint64)
    images = ImagesInMemory(_NAME, loaded.collection, photos, digests)
    images.hashes_files = not listing.has_decoded_photos
    return images, loaded.layout


class _Part:
    """One split of a data set, whose items it gives as dicts."""

    def __init__(self, name: str, dataset: Any, overrides: Overrides) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TernError(
                f"A data set must have a length and an item for each index, which a {type(dataset).__name__} lacks. "
                "To stream, give the path of its Parquet files or WebDataset shards."
            )
        self.name = name
        self.split = parse_split("The data set", name)
        self.dataset = _without_decoding(dataset)
        self.folder = overrides.images or Path()
        if not len(self):
            raise TernError(f"{f'The split {name}' if name else 'The data set'} is empty.")
        self.image_field = overrides.image_field or _find_image_field(self.values(0))
        self._check_not_random()

    def __len__(self) -> int:
        return len(self.dataset)

    def values(self, row: int) -> dict[str, Any]:
        item = self.dataset[row]
        if isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[1], str | list | tuple):
            return {"image": item[0], "caption": item[1] if isinstance(item[1], str) else list(item[1])}
        raise TernError(
            f"Each item of a data set must be an (image, text) pair or a dict; item {row} is {item!r:.100}."
        )

    def photo_in(self, values: Mapping[str, Any]) -> Photo | None:
        """None for an empty cell."""
        if self.image_field not in values:
            raise TernError(f"The data set has no field {self.image_field!r}. Its fields are {abridge(list(values))}.")
        photo = values[self.image_field]
        if isinstance(photo, Mapping):  # Hugging Face's image, not decoded
            photo = photo.get("bytes") or photo.get("path")
        if isinstance(photo, str | os.PathLike):
            return self.folder / photo
        if photo is None or isinstance(photo, bytes | Image.Image | np.ndarray):
            return photo
        raise TernError(
            f"The data set gives each image as a {type(photo).__name__}. Leave out its transform, and give Pillow "
            "images, paths or files' bytes: the pretrained model has its own preprocessing."
        )

    def _check_not_random(self) -> None:
        """A photo that differs each time could not be cached, nor recognised when the run is resumed or evaluated."""
        for row in range(min(len(self), _ROWS_READ_TWICE)):
            first, second = (self.photo_in(self.values(row)) for _ in range(2))
            if _is_decoded(first) and not np.array_equal(np.asarray(first), np.asarray(second)):
                raise TernError(
                    f"Item {row} of the data set has another photo each time that it is read. Leave out its random "
                    "transform; `crop` gives random crops."
                )


class _Listing:
    """The data set's rows as raw records, in which each photo is replaced by the id of its image."""

    def __init__(self, overrides: Overrides) -> None:
        self.split_field = overrides.split_field or "split"
        self.records: list[RawRecord | Skipped] = []
        self.places: dict[str, tuple[_Part, int]] = {}  # by image id: the first row that has its photo
        self.digests: dict[str, int] = {}  # by image id
        self.has_decoded_photos = False
        self._ids: dict[tuple[str, str, int], str] = {}

    def add(self, part: _Part, row: int) -> None:
        name = f"{part.name}/{row}".lstrip("/")
        try:
            values = part.values(row)
        except OSError as error:  # a data set that decodes its photos has met a missing or damaged one
            self.records.append(Skipped(_UNREADABLE, f"{name} ({error})"))
            return
        photo = part.photo_in(values)
        try:
            digest = short_digest(content_sha256(b"" if photo is None else photo))
        except TernError as error:
            self.records.append(Skipped(_UNREADABLE, f"{name} ({str(error).rstrip('.')})"))
            return
        self.has_decoded_photos |= _is_decoded(photo)
        # Copies in two splits stay two images, so that the training one is left out as a leak.
        image_id = self._ids.setdefault((part.name, str(values.get(self.split_field)), digest), name)
        self.places.setdefault(image_id, (part, row))
        self.digests[image_id] = digest
        fields = {field: as_text(value) for field, value in values.items() if not _holds_photo(value)}
        fields[part.image_field] = image_id
        self.records.append(RawRecord(f"{_NAME}, item {name}", fields, Notation.TYPED, Subset(part.split)))


@dataclass(frozen=True)
class _Rows(Container):
    name: str
    roles: Roles
    parsed: list[Record | Skipped]

    @property
    def paths(self) -> list[Path]:
        return [Path(_NAME)]

    def records(self) -> Iterator[Record | Skipped]:
        return iter(self.parsed)


@dataclass(frozen=True)
class _Photos(Sequence[Photo]):
    """Each image's photo, which is taken from the data set when it is asked for."""

    places: list[tuple[_Part, int]]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        part, row = self.places[index]
        photo = part.photo_in(part.values(row))
        return b"" if photo is None else photo


def _without_decoding(dataset: Any) -> Any:
    """A Hugging Face data set that gives its photos' files, so that they have the digests that they have on disk."""
    datasets = sys.modules.get("datasets")  # it has been imported if this is one of its data sets
    if datasets is None or not isinstance(dataset, datasets.Dataset):
        return dataset
    dataset = dataset.with_format(None)
    for name, feature in dataset.features.items():
        if isinstance(feature, datasets.Image):
            dataset = dataset.cast_column(name, replace(feature, decode=False))
    return dataset


def _find_image_field(values: Mapping[str, Any]) -> str:
    """The one field that holds a photo, or else the one that names a photo's file."""
    fields = [name for name, value in values.items() if _holds_photo(value)]
    fields = fields or [name for name, value in values.items() if is_photo_name(str(value)) or name == "image"]
    if len(fields) != 1:
        cause = f"any of {abridge(fields)}" if fields else f"none of {abridge(list(values))}"
        raise TernError(f"In the data set, {cause} could be the photo. Choose one with `image_field`.")
    return fields[0]


def _holds_photo(value: object) -> bool:
    if isinstance(value, Mapping):
        return value.keys() == {"bytes", "path"}
    return isinstance(value, bytes) or _is_decoded(value)


def _is_decoded(value: object) -> bool:
    return isinstance(value, Image.Image) or (isinstance(value, np.ndarray) and value.ndim > 1)
