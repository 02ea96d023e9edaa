"""What all extractors share, and choosing one by name."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import torch
from PIL import Image

from tern.data.collection import CaptionedImage, Collection
from tern.data.photos import load_photo
from tern.data.regions import Regions, Unreadable
from tern.errors import TernError

DEFAULT_EXTRACTOR = "siglip2"
_ALIASES = {"siglip2": "google/siglip2-base-patch16-224", "detr": "facebook/detr-resnet-50"}


class Extractor(Protocol):
    def __call__(self, photos: Sequence[Image.Image]) -> list[Regions]:
        """The regions of each RGB photo."""


def canonical_name(name: str) -> str:
    """The name that is recorded, so that `siglip2` and its full name are one extractor."""
    return _ALIASES.get(name, name)


def load_extractor(name: str, device: torch.device) -> Extractor:
    """`siglip2`, `detr`, or any Hugging Face vision backbone by name or folder."""
    # transformers takes seconds to import, which ready features should not pay.
    from transformers import AutoConfig

    from tern.pretrained import load_pretrained
    from tern.regions.detr import DetectedRegions
    from tern.regions.grid import GridRegions
    from tern.regions.siglip import WindowRegions

    name = canonical_name(name)
    family = load_pretrained(AutoConfig, name).model_type
    if family in ("siglip", "siglip_vision_model"):
        return WindowRegions(name, device)
    return DetectedRegions(name, device) if family == "detr" else GridRegions(name, device)


class PhotoSource:
    """The regions of a collection's photos, for the store."""

    def __init__(self, collection: Collection, extractor: str, device: torch.device) -> None:
        self.collection, self.extractor, self.device = collection, canonical_name(extractor), device

    @cached_property
    def _extract(self) -> Extractor:
        return load_extractor(self.extractor, self.device)

    def stamp(self, image: CaptionedImage) -> str:
        path = self.collection.photo(image)
        if path is None or not path.is_file():
            return "missing"
        status = path.stat()
        return f"{status.st_size} {status.st_mtime_ns}"

    def read(self, images: Sequence[CaptionedImage]) -> list[Regions | Unreadable]:
        loaded = [self._load(image) for image in images]
        photos = [photo for photo in loaded if not isinstance(photo, Unreadable)]
        regions = iter(self._extract(photos) if photos else [])
        return [photo if isinstance(photo, Unreadable) else next(regions) for photo in loaded]

    def _load(self, image: CaptionedImage) -> Image.Image | Unreadable:
        path = self.collection.photo(image)
        try:
            return load_photo(path) if path else Unreadable(f"No photo of {image.id} was found.")
        except TernError as error:
            return Unreadable(str(error))
