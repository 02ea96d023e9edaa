"""Reads the input of each tower in its cheapest form, and encodes a batch of any of those forms.

Where possible, the output of a frozen network is computed only once:

| the backbone | image input | text input |
|---|---|---|
| is frozen | its regions, from the store or else the disk cache | its token states, from the disk cache |
| trains its last blocks | the frozen blocks' output, from the disk cache | likewise |
| trains all its blocks, or on augmented input | pixels | token ids |
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from torch import Tensor

from tern.backbones.deferred import full_network
from tern.backbones.image_cache import CachedImageActivations, CachedPhotos, CachedRegions
from tern.backbones.preprocessor import Preprocessor
from tern.backbones.stored import StoredBackbone
from tern.backbones.text import HiddenStates
from tern.backbones.text_cache import CachedStates, CachedTextActivations
from tern.backbones.tunable_image import TunableImageBackbone
from tern.backbones.tunable_text import TunableTextBackbone
from tern.data.batches import ActivationBatch, ImageBatch, PixelBatch
from tern.data.image_set import ImageSet
from tern.data.ragged import Ragged
from tern.data.relation import first_occurrences
from tern.data.store import Store
from tern.errors import TernError
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding


@dataclass(frozen=True)
class RepeatedTexts:
    """A batch in which some texts are equal, so that the backbone need read only the distinct ones."""

    distinct: Ragged | HiddenStates
    places: np.ndarray  # [texts]: each text's index in `distinct`

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: slice) -> "RepeatedTexts":
        needed, places = np.unique(self.places[rows], return_inverse=True)
        return RepeatedTexts(self.distinct[needed], places)

    def map(self, change: Callable[[Tensor], Tensor]) -> "RepeatedTexts":
        return RepeatedTexts(self.distinct.map(change), self.places)


ImageInput = ImageBatch | PixelBatch  # the latter includes `ActivationBatch`
TextInput = Ragged | HiddenStates | RepeatedTexts  # a `Ragged` holds integer token ids, or floating-point token states


def encode_images(model: DualEncoder, batch: ImageInput) -> Encoding:
    """Move the batch to the model's device, and run the remaining stages of the image tower on it."""
    batch = batch.map(lambda tensor: tensor.to(model.device, non_blocking=True))
    if isinstance(batch, ImageBatch):
        return model.encode_regions(batch)
    if isinstance(batch, ActivationBatch):
        # Here `batch.photos` hold the frozen blocks' activations. `drop_regions` applies the batch's region dropout.
        regions = cast(TunableImageBackbone, model.image.backbone.network).trained_part(batch.photos)
        return model.encode_regions(batch.drop_regions(regions))
    return model.encode_pixels(batch)


def encode_texts(model: DualEncoder, batch: TextInput) -> Encoding:
    """Move the batch to the model's device, and run the remaining stages of the text tower on it."""
    batch = batch.map(lambda tensor: tensor.to(model.device, non_blocking=True))
    return model.encode_states(_backbone_states(model, batch))


def _backbone_states(model: DualEncoder, batch: TextInput) -> Ragged:
    if isinstance(batch, RepeatedTexts):
        return _backbone_states(model, batch.distinct)[batch.places]
    if isinstance(batch, HiddenStates):
        return cast(TunableTextBackbone, full_network(model.text.backbone)).trained_part(batch)
    if batch.values.is_floating_point():
        return batch
    return full_network(model.text.backbone)(batch)


class ImageInputs:
    """Reads the images of a set for a model. Photos that will be augmented differ each time, so are not to be `cached`.

    Attributes:
        store: the images' store, if the model reads its features. Otherwise the model reads the photos.
        cache: what the frozen part of the backbone gives for those photos, unless it is computed each time.
    """

    def __init__(self, model: DualEncoder, images: ImageSet, *, cached: bool = True) -> None:
        self.model = model
        self.images = images
        self.store = images if isinstance(images, Store) and model.reads_stored_regions else None
        self.cache: CachedPhotos[Any] | None = None
        if self.store is not None:
            model.check_accepts(self.store.spec, self.store.folder)
            return
        model.check_reads_photos()
        backbone = model.image.backbone
        if cached and isinstance(backbone, StoredBackbone):
            self.cache = CachedRegions(backbone, images)
        elif cached and isinstance(backbone.network, TunableImageBackbone) and backbone.network.has_cacheable_part:
            self.cache = CachedImageActivations(backbone.network, images)

    @cached_property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(self.model.image.backbone)

    def fill_cache(self, rows: np.ndarray) -> None:
        """Run the frozen part on these rows now, so that `read` need not. If they do not fit, nothing is cached."""
        if self.store is None:
            self.images.check_photos(rows)
        if self.cache is not None and not self.cache.fits(rows):
            self.cache = None
        if self.cache is not None:
            self.cache.fill(rows)

    def read(self, rows: np.ndarray, keep: np.ndarray | None = None, crops: np.ndarray | None = None) -> ImageInput:
        """The images in these rows, on the CPU.

        `keep`, [regions], marks which stored regions to read. `crops`, [images, 4], gives the box of each photo to
        read, as fractions.
        """
        if self.store is not None:
            return ImageBatch.read(self.store, rows, keep)
        self.images.check_photos(rows)
        if self.cache is not None:
            return self.cache[rows]
        try:
            return self.preprocessor.batch([self.images.photo(row) for row in rows], crops)
        except TernError as error:
            raise self.images.photo_error(error) from error


class TextInputs:
    """Tokenizes captions, and reads them in the form that the model's text backbone needs.

    Unless they are to be `cached`, a trainable backbone gets token ids, which can be augmented.

    Attributes:
        cache: what the frozen part of the backbone gives for the captions, unless it is computed each time.
    """

    def __init__(self, model: DualEncoder, captions: list[str], *, cached: bool = True) -> None:
        backbone = model.text.backbone
        self.model = model
        self.ids = backbone.tokenizer(captions)
        self.is_frozen = backbone.frozen
        self.cache: CachedStates | CachedTextActivations | None = None
        if backbone.frozen:
            self.cache = CachedStates(backbone, self.ids)
            return
        network = full_network(backbone)
        if cached and isinstance(network, TunableTextBackbone) and network.has_cacheable_part:
            self.cache = CachedTextActivations(network, self.ids)

    @cached_property
    def originals(self) -> np.ndarray:
        """[captions]: for each caption, the first one that has the same token ids."""
        return first_occurrences(self.ids.to_bytes())

    def limit_cache(self, rows: np.ndarray) -> None:
        """Give up caching activations if those of these rows would not fit."""
        if isinstance(self.cache, CachedTextActivations) and not self.cache.fits(rows):
            self.cache = None

    def fill_cache(self, rows: np.ndarray) -> None:
        """Run the frozen backbone or blocks on these rows now, so that `read` will not have to."""
        self.limit_cache(rows)
        if self.cache is not None:
            self.cache.fill(rows)

    def read(self, rows: np.ndarray) -> Ragged | HiddenStates:
        """These captions, on the CPU."""
        return self.ids[rows] if self.cache is None else self.cache[rows]
