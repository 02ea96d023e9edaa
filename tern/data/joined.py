"""Concatenates several image sets, without copying their photos or features, for training on all at once."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tern.data.collection import CaptionedImage, Collection
from tern.data.image_set import ImageSet
from tern.data.store import Store
from tern.errors import TernError


def join_image_sets(parts: Sequence[ImageSet]) -> ImageSet:
    """The parts as one image set. It has stored features only if all of them do."""
    if len(parts) == 1:
        return parts[0]
    stores = [part for part in parts if isinstance(part, Store)]
    if len(stores) == len(parts):
        return JoinedStores(stores)
    return ImageSet(*_name_collection_and_digests(parts))


def join_collections(parts: Sequence[ImageSet], collections: Sequence[Collection]) -> Collection:
    """Concatenate `collections`, which hold some images of each part.

    Two parts may use the same id for different images, so each id then also names its part.
    """
    if len(parts) == 1:
        return collections[0]

    def moved(image: CaptionedImage, part: ImageSet) -> CaptionedImage:
        photo = part.collection.photo(image)
        return replace(image, id=f"{image.id} of {part.name}", file=str(photo.absolute()) if photo else None)

    images: list[CaptionedImage] = []
    kinds: dict[str, str] = {}
    for part, collection in zip(parts, collections, strict=True):
        images += [moved(image, part) for image in collection.images]
        kinds.update(collection.kinds)
    return Collection(images=tuple(images), photo_folder=Path(), kinds=kinds)


def check_same_features(stores: Sequence[Store]) -> None:
    """Refuse stores that were prepared in different ways."""
    for other in stores[1:]:
        first = stores[0]
        has_same_shapes = replace(other.spec, extractor=first.spec.extractor) == first.spec
        if not (has_same_shapes and other.spec.has_extractor_of(first.spec)):
            raise TernError(
                f"{first.folder} holds {first.spec}, but {other.folder} holds {other.spec}, or differs in having "
                "boxes. Prepare all stores the same way."
            )


def _name_collection_and_digests(parts: Sequence[ImageSet]) -> tuple[str, Collection, np.ndarray]:
    collection = join_collections(parts, [part.collection for part in parts])
    digests = np.concatenate([part.known_digests() for part in parts])
    return " and ".join(part.name for part in parts), collection, digests


class JoinedStores(Store):
    """Several stores, read as one."""

    def __init__(self, stores: Sequence[Store]) -> None:
        check_same_features(stores)
        ImageSet.__init__(self, *_name_collection_and_digests(stores))
        self._arguments = (stores,)
        self.stores = stores
        self.folder = stores[0].folder
        self.spec = stores[0].spec
        self.counts = np.concatenate([store.counts for store in stores])
        for name in ("features", "boxes", "whole"):
            arrays = [getattr(store, name) for store in stores]
            setattr(self, name, None if arrays[0] is None else _ConcatenatedArrays(arrays))

    def check_finite(self, rows: np.ndarray) -> None:
        for store in self.stores:
            store.check_finite(rows[(rows >= 0) & (rows < len(store.counts))])
            rows = rows - len(store.counts)

    def release(self) -> None:
        for store in self.stores:
            store.release()


class _ConcatenatedArrays:
    """Memory-mapped arrays, indexed by rows as if they were concatenated."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self.arrays = arrays
        self.starts = np.cumsum([0, *map(len, arrays)])

    def __getitem__(self, rows: np.ndarray) -> Any:
        found = np.empty((len(rows), self.arrays[0].shape[1]), self.arrays[0].dtype)
        for array, start in zip(self.arrays, self.starts, strict=False):
            inside = (rows >= start) & (rows < start + len(array))
            found[inside] = array[rows[inside] - start]
        return found
