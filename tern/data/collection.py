"""`Collection`, a data set in memory: images with their captions, splits and fields, but without pixels or features."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tern.errors import TernError, check_choice

SPLITS = ("train", "val", "test")


@dataclass(frozen=True, kw_only=True, slots=True)
class CaptionedImage:
    """One image, with all that the source says of it."""

    id: str
    captions: tuple[str, ...] = ()
    caption_ids: tuple[str, ...] = ()  # as the source gives them, else "<image id>#<n>"
    split: str | None = None  # one of SPLITS
    file: str | None = None  # relative to the collection's `photo_folder`, with forward slashes
    size: tuple[int, int] | None = None  # width and height in pixels, where the source gives them
    weights: tuple[float, ...] = ()  # of each caption, above 0; empty where all are 1
    negatives: tuple[str, ...] = ()  # texts that were judged wrong for it
    group: str | None = None  # images of one group are right for each other's captions
    # The source's other columns. Those that vary between an image's rows are in `caption_fields`, one per caption.
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)
    caption_fields: tuple[Mapping[str, Any], ...] = field(default=(), hash=False)

    @property
    def fields_with_split(self) -> dict[str, Any]:
        """The image's fields as an index or an export holds them, where its split is one more."""
        return {**self.fields, "split": self.split} if self.split else dict(self.fields)

    def fields_of(self, place: int) -> dict[str, Any]:
        """The image's fields, merged with those of its caption at index `place`."""
        return {**self.fields, **(self.caption_fields[place] if self.caption_fields else {})}

    def with_captions(self, places: Iterable[int]) -> "CaptionedImage":
        """The image with only the captions at these indices."""
        places = list(places)

        def chosen(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(values[place] for place in places) if values else ()

        return replace(
            self,
            captions=chosen(self.captions),
            caption_ids=chosen(self.caption_ids),
            weights=chosen(self.weights),
            caption_fields=chosen(self.caption_fields),
        )


@dataclass(frozen=True, kw_only=True)
class Collection:
    """Images in the source's order, each once. Captions are numbered image by image in that order."""

    images: tuple[CaptionedImage, ...]
    photo_folder: Path | None = None
    kinds: Mapping[str, str] = field(default_factory=dict)  # of its fields: text, number, date or boolean
    group_field: str | None = None  # the field that gave the images' groups
    weight_field: str | None = None  # the field that gave the captions' weights
    id_field: str | None = None  # the field with a catalogue's ids, where an id may have several images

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
    def negatives(self) -> list[str]:
        return [text for image in self.images for text in image.negatives]

    @cached_property
    def caption_fields(self) -> list[dict[str, Any]]:
        """For each caption, its fields and its image's."""
        return [image.fields_of(place) for image in self.images for place in range(len(image.captions))]

    @cached_property
    def digest(self) -> str:
        """A SHA-256 that changes when any image id, split, caption, weight, negative or group does."""
        digest = hashlib.sha256()
        for image in self.images:
            digest.update(json.dumps([image.id, image.split, image.captions]).encode())
            if image.weights or image.negatives or image.group:
                digest.update(json.dumps([image.weights, image.negatives, image.group]).encode())
        return digest.hexdigest()

    @cached_property
    def captions_digest(self) -> str:
        """A SHA-256 that is equal for two sources of the same data, whatever ids they give the captioned images."""
        captions = [image.captions or image.id for image in self.images]
        groups = [image.group for image in self.images] if self.group_field else []
        return hashlib.sha256(json.dumps([*captions, *groups]).encode()).hexdigest()

    @property
    def has_text(self) -> list[bool]:
        """[images]: whether each has a caption or a negative, or shares a group with an image that has a caption."""
        described = {image.group for image in self.images if image.captions and image.group}
        return [bool(image.captions or image.negatives or image.group in described) for image in self.images]

    @property
    def has_splits(self) -> bool:
        return any(image.split for image in self.images)

    def photo(self, image: CaptionedImage) -> Path | None:
        """Where the image's file should be, if the source says."""
        return self.photo_folder / image.file if self.photo_folder and image.file else None

    def split(self, name: str) -> "Collection":
        """The images of one split, or of `all`. A collection without splits counts as `test`.

        An image with neither a split nor a caption is in the gallery of both `val` and `test`.
        """
        check_choice("split", name, (*SPLITS, "all"))
        present = sorted({image.split for image in self.images if image.split}) or ["test"]
        if name not in (*present, "all"):
            raise TernError(f"The data has no {name} split. Choose from {', '.join(present)} or all.")
        if name == "all" or not self.has_splits:
            return self
        if name == "train":
            return self.where(image.split == name for image in self.images)
        return self.where(image.split == name or not (image.split or image.captions) for image in self.images)

    def where(self, mask: Iterable[object]) -> "Collection":
        """The images for which `mask`, [images], is true."""
        return replace(self, images=tuple(image for image, keep in zip(self.images, mask, strict=True) if keep))

    def head(self, count: int | None) -> "Collection":
        """The first `count` images."""
        return replace(self, images=self.images[:count])

    def first_captions(self, count: int) -> "Collection":
        """Keep each image's first `count` captions."""
        images = (image.with_captions(range(min(count, len(image.captions)))) for image in self.images)
        return replace(self, images=tuple(images))
