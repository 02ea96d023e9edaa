"""Reads the batch that a `BatchPlan` describes. Plan and reader hold no model, so a worker can take them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tern.backbones.cached_outputs import CacheLookup
from tern.backbones.preprocessor import Preprocessor
from tern.backbones.text import HiddenStates
from tern.data.batches import ImageBatch, PixelBatch, drop_regions
from tern.data.image_set import ImageSet
from tern.data.ragged import Ragged
from tern.data.store import Store
from tern.errors import TernError
from tern.io.photo_workers import PhotoFile
from tern.io.photos import Photo
from tern.models.inputs import ImageInput, RepeatedTexts, TextInput
from tern.training.batch import Batch, Pairs


@dataclass(frozen=True, kw_only=True)
class ImagePlan:
    """One rank's images for a step: from a store if there is a `keep`, else from any `cached`, else as pixels."""

    rows: np.ndarray  # [images], in the image set
    keep: np.ndarray | None = None  # [regions]: the stored regions that region dropout leaves
    cached: CacheLookup[Any] | None = None
    photos: Sequence[Photo | PhotoFile] | None = None  # by default, those in `rows` of the reader's image set
    crops: np.ndarray | None = None  # [images, 4]: the box of each photo to read, as fractions
    # Region dropout without a store, where the number of regions is not known beforehand.
    region_dropout: float = 0.0
    seeds: Sequence[int] = ()

    def augment(self, images: ImageInput) -> ImageInput:
        if isinstance(images, PixelBatch):  # its regions do not exist yet, so they are dropped after the backbone
            return replace(images, region_dropout=self.region_dropout, seeds=self.seeds)
        return drop_regions(images, self.region_dropout, self.seeds)


@dataclass(frozen=True, kw_only=True)
class TextPlan:
    """One rank's texts for a step."""

    rows: np.ndarray  # the texts that the backbone reads
    inputs: Ragged | CacheLookup[Any]  # their token ids, with any words masked; or where their states are cached
    keep: np.ndarray | None = None  # [tokens]: the cached states that word masking leaves
    places: np.ndarray | None = None  # [texts]: where some texts are equal, the index of each one in `rows`

    def augment(self, texts: Ragged | HiddenStates) -> TextInput:
        if self.keep is not None and isinstance(texts, Ragged):
            texts = texts.select(self.keep)
        return texts if self.places is None else RepeatedTexts(texts, self.places)


@dataclass(frozen=True)
class BatchPlan:
    """A batch with all its random choices made, but none of its images or states read."""

    step: int
    images: ImagePlan
    texts: TextPlan
    pairs: Pairs

    def batch(self, images: ImageInput, texts: Ragged | HiddenStates) -> Batch:
        """The batch, given what has been read for it."""
        return Batch(self.step, self.images.augment(images), self.texts.augment(texts), self.pairs)


@dataclass(frozen=True)
class BatchReader:
    """`preprocessor` is needed only where photos are read as pixels."""

    images: ImageSet
    preprocessor: Preprocessor | None = None

    def __call__(self, plan: BatchPlan) -> Batch | None:
        """None if the cache has lost an item. Only the training process has the model to compute it again."""
        images = self._read_images(plan.images)
        texts = plan.texts.inputs if isinstance(plan.texts.inputs, Ragged) else plan.texts.inputs.read()
        return None if images is None or texts is None else plan.batch(images, texts)

    def _read_images(self, plan: ImagePlan) -> ImageInput | None:
        if isinstance(self.images, Store) and plan.keep is not None:
            return ImageBatch.read(self.images, plan.rows, plan.keep)
        if plan.cached is not None:
            return plan.cached.read()
        assert self.preprocessor is not None
        try:
            return self.preprocessor.batch(plan.photos or [self.images.photo(row) for row in plan.rows], plan.crops)
        except TernError as error:
            raise self.images.photo_error(error) from error
