"""Images with their captions: what every reader returns and every later stage consumes."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tern.errors import TernError, check_choice

SPLITS = ("train", "val", "test")


@dataclass(frozen=True, kw_only=True, slots=True)
class CaptionedImage:
    id: str
    captions: tuple[str, ...] = ()
    caption_ids: tuple[str, ...] = ()  # the source's own, else "<image id>#<n>"
    split: str | None = None  # one of SPLITS
    file: str | None = None  # relative to the collection's `photo_folder`, with forward slashes
    size: tuple[int, int] | None = None  # width and height in pixels, where the source gives them


@dataclass(frozen=True, kw_only=True)
class Collection:
    """Images in the source's order, each once. Captions are numbered image by image in that order."""

    images: tuple[CaptionedImage, ...]
    photo_folder: Path | None = None

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def image_ids(self) -> list[str]:
        return [image.id for image in self.images]

    @cached_property
    def captions(self) -> list[str]:
        return [caption for image in self.images for caption in image.captions]

    @cached_property
    def caption_ids(self) -> list[str]:
        return [caption_id for image in self.images for caption_id in image.caption_ids]

    @cached_property
    def caption_images(self) -> np.ndarray:
        """[captions]: the position of each caption's image."""
        return np.repeat(np.arange(len(self)), [len(image.captions) for image in self.images])

    @cached_property
    def digest(self) -> str:
        """A SHA-256 that changes when any image id, split or caption does."""
        digest = hashlib.sha256()
        for image in self.images:
            digest.update(json.dumps([image.id, image.split, image.captions]).encode())
        return digest.hexdigest()

    @cached_property
    def captions_digest(self) -> str:
        """A SHA-256 of each image's captions, or of its id if it has none: equal for two sources of the same data."""
        return hashlib.sha256(json.dumps([image.captions or image.id for image in self.images]).encode()).hexdigest()

    @property
    def has_splits(self) -> bool:
        return any(image.split for image in self.images)

    def photo(self, image: CaptionedImage) -> Path | None:
        """Where the image's file should be, if the source says."""
        return self.photo_folder / image.file if self.photo_folder and image.file else None

    def split(self, name: str) -> "Collection":
        """The images of one split, or of `all`. A collection without splits is all `test`."""
        check_choice("split", name, (*SPLITS, "all"))
        unlabelled = None if self.has_splits else "test"
        images = tuple(image for image in self.images if name in ("all", image.split or unlabelled))
        if not images:
            present = sorted({image.split for image in self.images if image.split}) or ["test"]
            raise TernError(f"The data has no {name} split. Choose from {', '.join(present)} or all.")
        return replace(self, images=images)

    def hold_out(self, share: float, seed: int) -> tuple["Collection", "Collection"]:
        """Divide the images in two by a seeded hash of their ids; the second part is about `share` of them.

        An image keeps its side when others are added or removed, unless that would leave the first part fewer
        than two images, or the second none.
        """
        draws = np.array([_draw(f"{seed}:{image.id}") for image in self.images])
        held = draws < share
        held[draws.argmin()], held[draws.argsort()[-2:]] = True, False
        kept, held_out = (tuple(self.images[row] for row in np.flatnonzero(side)) for side in (~held, held))
        return replace(self, images=kept), replace(self, images=held_out)

    def head(self, count: int | None) -> "Collection":
        """The first `count` images."""
        return replace(self, images=self.images[:count])

    def first_captions(self, count: int) -> "Collection":
        """Keep each image's first `count` captions."""
        images = (
            replace(image, captions=image.captions[:count], caption_ids=image.caption_ids[:count])
            for image in self.images
        )
        return replace(self, images=tuple(images))


def _draw(key: str) -> float:
    """A number in [0, 1) that depends on `key` alone."""
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:6]) / 2**48
