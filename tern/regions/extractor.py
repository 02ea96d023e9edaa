"""What all extractors share, and choosing one by name."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol
from weakref import WeakValueDictionary

import torch
from PIL import Image

from tern.data.collection import CaptionedImage, Collection
from tern.data.photos import load_photo
from tern.data.regions import Regions, Unreadable
from tern.errors import TernError
from tern.pretrained import canonical_name, pretrained_config


class Extractor(Protocol):
    def __call__(self, photos: Sequence[Image.Image]) -> list[Regions]:
        """The regions of each RGB photo."""


_in_use: WeakValueDictionary[tuple[str, torch.device], Extractor] = WeakValueDictionary()


def load_extractor(name: str, device: torch.device) -> Extractor:
    """`siglip2`, `detr`, or any Hugging Face vision backbone by name or folder. Its users share one copy."""
    key = canonical_name(name), device
    return _in_use.get(key) or _in_use.setdefault(key, _new_extractor(*key))


def _new_extractor(name: str, device: torch.device) -> Extractor:
    # These import transformers, which ready features should not wait for.
    from tern.regions.clip import ClipRegions
    from tern.regions.detr import DetectedRegions
    from tern.regions.grid import GridRegions
    from tern.regions.siglip import WindowRegions

    match family := pretrained_config(name).model_type.removesuffix("_vision_model"):
        case "siglip" | "siglip2":
            return WindowRegions(name, device, keeps_shape=family == "siglip2")
        case "clip" if hasattr(pretrained_config(name), "text_config"):
            return ClipRegions(name, device)
        case "detr":
            return DetectedRegions(name, device)
    return GridRegions(name, device)


def read_photo(collection: Collection, image: CaptionedImage) -> Image.Image | Unreadable:
    path = collection.photo(image)
    try:
        return load_photo(path) if path else Unreadable(f"No photo of {image.id} was found.")
    except TernError as error:
        return Unreadable(str(error))


def photo_stamp(collection: Collection, image: CaptionedImage) -> str:
    path = collection.photo(image)
    if path is None or not path.is_file():
        return "missing"
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


class PhotoSource:
    """The regions of a collection's photos, for the store. `tuned` takes the named extractor's place."""

    def __init__(
        self, collection: Collection, extractor: str, device: torch.device, tuned: Extractor | None = None
    ) -> None:
        self.collection, self.extractor, self.device = collection, canonical_name(extractor), device
        self._tuned = tuned

    @cached_property
    def _extract(self) -> Extractor:
        return self._tuned or load_extractor(self.extractor, self.device)

    def stamp(self, image: CaptionedImage) -> str:
        return photo_stamp(self.collection, image)

    def read(self, images: Sequence[CaptionedImage]) -> list[Regions | Unreadable]:
        loaded = [read_photo(self.collection, image) for image in images]
        photos = [photo for photo in loaded if not isinstance(photo, Unreadable)]
        regions = iter(self._extract(photos) if photos else [])
        return [photo if isinstance(photo, Unreadable) else next(regions) for photo in loaded]
