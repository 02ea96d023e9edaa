"""Reads the input of each tower in its cheapest form, and encodes a batch of any of those forms.

Where possible, the output of a frozen network is computed only once:

| the backbone | image input | text input |
|---|---|---|
| is frozen | its regions, from the store | its token states, from the disk cache |
| trains its last blocks | the frozen blocks' output, from the disk cache | likewise |
| trains all its blocks, or on augmented input | pixels | token ids |
"""

import logging
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
import torch

from tern.backbones.cached_outputs import CachedOutputs
from tern.backbones.deferred import full_network
from tern.backbones.feed import PhotoFeed
from tern.backbones.image_cache import CachedImageActivations
from tern.backbones.preprocessor import Preprocessor
from tern.backbones.text import HiddenStates
from tern.backbones.text_cache import CachedStates, CachedTextActivations
from tern.backbones.tunable_image import TunableImageBackbone
from tern.backbones.tunable_text import TunableTextBackbone
from tern.data.batches import ActivationBatch, ImageBatch, PixelBatch
from tern.data.photos import photo_path
from tern.data.ragged import Ragged
from tern.data.store import Store
from tern.errors import TernError
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.runtime.batching import batches_of
from tern.runtime.cache_folder import cache_limit, format_size

log = logging.getLogger(__name__)

ImageInput = ImageBatch | PixelBatch  # the latter includes `ActivationBatch`
TextInput = Ragged | HiddenStates  # a `Ragged` holds integer token ids, or floating-point token states


def encode_images(model: DualEncoder, batch: ImageInput) -> Encoding:
    """Move the batch to the model's device, and run the remaining stages of the image tower on it."""
    batch = batch.map(lambda tensor: tensor.to(model.device, non_blocking=True))
    if isinstance(batch, ImageBatch):
        return model.encode_regions(batch)
    if isinstance(batch, ActivationBatch):
        # Here `batch.photos` hold the frozen blocks' activations. `drop_regions` applies the batch's region dropout.
        regions = cast(TunableImageBackbone, model.image.backbone).trained_part(batch.photos)
        return model.encode_regions(batch.drop_regions(regions))
    return model.encode_pixels(batch)


def encode_texts(model: DualEncoder, batch: TextInput) -> Encoding:
    """Move the batch to the model's device, and run the remaining stages of the text tower on it."""
    batch = batch.map(lambda tensor: tensor.to(model.device, non_blocking=True))
    if isinstance(batch, HiddenStates):
        states = cast(TunableTextBackbone, model.text.backbone).trained_part(batch)
    elif batch.values.is_floating_point():
        states = batch
    else:
        states = full_network(model.text.backbone)(batch)
    return model.encode_states(states)


class ImageInputs:
    """Reads a store's images for a model. Photos that will be `augmented` differ each time, so they are not cached."""

    def __init__(self, model: DualEncoder, store: Store, *, augmented: bool = False) -> None:
        model.check_accepts(store.spec, store.folder)
        self.model = model
        self.store = store
        self.are_stored = model.reads_stored_regions
        self.activations: CachedImageActivations | None = None
        backbone = model.image.backbone
        if isinstance(backbone, TunableImageBackbone) and backbone.has_cacheable_part and not augmented:
            activations = CachedImageActivations(backbone, store.collection, self._pixel_batches)
            if _fits_in_cache(activations, len(store.collection)):
                self.activations = activations

    def fill_cache(self, rows: np.ndarray) -> None:
        """Run the frozen blocks on these rows now, so that `read` will not have to."""
        if self.activations is not None:
            self.activations.fill(rows)

    def read(self, rows: np.ndarray, keep: np.ndarray | None = None, crops: np.ndarray | None = None) -> ImageInput:
        """The images in these rows of the store, on the CPU.

        `keep`, [regions], marks which stored regions to read. `crops`, [images, 4], gives the box of each photo to
        read, as fractions.
        """
        if self.are_stored:
            return ImageBatch.read(self.store, rows, keep)
        if self.activations is not None:
            return self.activations[rows]
        try:
            return Preprocessor(self.model.image.backbone).batch([self._photo(row) for row in rows], crops)
        except TernError as error:
            raise missing_photo(error) from error

    @cached_property
    def _feed(self) -> PhotoFeed:
        return PhotoFeed([self.model.image.backbone], torch.device("cpu"))

    def _photo(self, row: int) -> Path:
        return photo_path(self.store.collection, self.store.collection.images[row])

    def _pixel_batches(self, rows: np.ndarray, batch_size: int) -> Iterator[PixelBatch]:
        """These photos, decoded by the feed's workers ahead of the model."""
        with closing(self._feed.read(batches_of(rows.tolist(), batch_size), self._photo)) as batches:
            for batch in batches:
                for error in batch.failures.values():
                    raise missing_photo(error)
                yield batch.photos.pixels(self.model.image.backbone)


class TextInputs:
    """Tokenizes captions, and reads them in the form that the model's text backbone needs.

    If the captions will be `augmented`, a trainable backbone gets token ids, and not cached activations.
    """

    def __init__(self, model: DualEncoder, captions: list[str], *, augmented: bool = False) -> None:
        backbone = model.text.backbone
        self.model = model
        self.ids = backbone.tokenizer(captions)
        self.states = CachedStates(backbone, self.ids) if backbone.frozen else None
        self.activations: CachedTextActivations | None = None
        if isinstance(backbone, TunableTextBackbone) and backbone.has_cacheable_part and not augmented:
            activations = CachedTextActivations(backbone, self.ids)
            if _fits_in_cache(activations, len(self.ids)):
                self.activations = activations

    def fill_cache(self) -> None:
        """Run the frozen backbone or blocks on all captions now, so that `read` will not have to."""
        for cache in (self.states, self.activations):
            if cache is not None:
                cache.fill(np.arange(len(self.ids)))

    def read(self, rows: np.ndarray) -> TextInput:
        """These captions, on the CPU."""
        if self.states is not None:
            return self.states[rows]
        if self.activations is not None:
            return self.activations[rows]
        return self.ids[rows]


def missing_photo(cause: TernError) -> TernError:
    """The error for a photo of a store that cannot be read, when the model needs its pixels."""
    return TernError(f"This model's backbone must read each photo. {cause} Put it back, or prepare the store again.")


def _fits_in_cache(activations: CachedOutputs, count: int) -> bool:
    """Whether the activations of `count` items fit within the cache's size limit. Warns if not."""
    size = activations.size(np.arange(count))
    if size <= cache_limit():
        return True
    log.warning(
        "The activations of %s %s would take %s, more than TERN_CACHE_GB allows, so the frozen blocks run each time.",
        f"{count:,}",
        activations.noun,
        format_size(size),
    )
    return False
