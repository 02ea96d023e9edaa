"""Each photo's vector from the pretrained model, by which `data.similar_images` finds neighbours."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tern.backbones.halves import load_backbone, tuned_image_half
from tern.backbones.image import ImageBackbone
from tern.backbones.image_cache import CachedImageActivations, CachedPhotos, CachedRegions, network_key, read_pixels
from tern.backbones.tunable_image import TunableImageBackbone
from tern.backbones.tuning import Tuning
from tern.backbones.weights import extractor_source
from tern.data.store import Store
from tern.errors import TernError
from tern.models.inputs import ImageInputs
from tern.runtime.batching import batches_of
from tern.runtime.distributed import sharded_map

_BATCH_SIZE = 8
_ROWS_AT_ONCE = 256


class PretrainedVectors:
    """The whole-image vectors of a store. Without one, they are computed once and kept in the disk cache."""

    def __init__(self, inputs: ImageInputs) -> None:
        images = inputs.images
        self.inputs = inputs
        self.stored = images.whole if isinstance(images, Store) else None
        if self.stored is None and (isinstance(images, Store) or not inputs.model.features.has_whole):
            lacking = images.name if isinstance(images, Store) else inputs.model.features.extractor
            raise TernError(f"data.similar_images needs whole images' vectors, which {lacking} lacks. Leave it out.")
        self.cache = _CachedVectors(inputs)

    def fill_cache(self, rows: np.ndarray) -> None:
        if self.stored is None:
            self.inputs.fill_cache(rows)  # so that the frozen blocks' work serves training too
            self.cache.fill(rows)
            self.cache.unload()

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """[rows, width]. A collective operation: ranks with different caches must still get the very same vectors."""
        if self.stored is not None:
            return self.stored[rows]
        return np.concatenate(list(sharded_map(self.cache.__getitem__, batches_of(rows, _ROWS_AT_ONCE))))


class _CachedVectors(CachedPhotos[np.ndarray]):
    """The model in training may have left its pretrained weights, so a second image half computes the vectors."""

    noun = "photos' vectors"

    def __init__(self, inputs: ImageInputs) -> None:
        super().__init__(inputs.images)
        self.inputs = inputs
        self.features = inputs.model.features
        backbone = inputs.model.image.backbone
        self.tuned = backbone if isinstance(backbone, TunableImageBackbone) and backbone.is_being_trained else None

    @cached_property
    def _pretrained(self) -> ImageBackbone:
        """It is cut where the model's is, so that it can go on from the cached states of the frozen blocks."""
        name, device = extractor_source(self.features), self.inputs.model.device
        with torch.random.fork_rng(devices=[]):  # loading must not advance the run's random numbers
            if self.tuned is None or self.tuned.tuning is None:
                return load_backbone(name, device)
            pretrained = tuned_image_half(name, Tuning(self.tuned.tuning.layers), self.features)
        assert isinstance(pretrained, TunableImageBackbone)
        pretrained.start_training(dtype=self.tuned.autocast_dtype)
        pretrained.gives_tokens = False
        return pretrained.to(device)

    def unload(self) -> None:
        vars(self).pop("_pretrained", None)

    def _size(self, rows: np.ndarray) -> int:
        return 2 * len(rows) * self.features.width  # 2 bytes per fp16 value

    def _network_key(self) -> str:
        if self.tuned is not None and self.features.weights:
            return f"vectors {self.features.weights.sha256} {self.tuned.frozen_part_key}"
        return f"vectors {network_key(self._pretrained)}"

    def _compute(self, rows: np.ndarray) -> Iterator[list[bytes]]:
        for vectors in self._vectors(rows):
            assert vectors is not None
            yield [vector.tobytes() for vector in vectors.half().cpu().numpy()]

    def _vectors(self, rows: np.ndarray) -> Iterator[Tensor | None]:
        """[photos, width] for each batch, from as much of the pretrained model's work as is cached."""
        cache = self.inputs.cache
        if isinstance(cache, CachedRegions):
            for batch in batches_of(rows, _BATCH_SIZE):
                yield cache[batch].whole
        elif isinstance(cache, CachedImageActivations) and isinstance(self._pretrained, TunableImageBackbone):
            for batch in batches_of(rows, _BATCH_SIZE):
                states = cache[batch].map(lambda tensor: tensor.to(self.inputs.model.device))
                yield self._pretrained.trained_part(states.photos).whole
        else:
            for pixels in read_pixels(self._pretrained, self.images, rows):
                yield self._pretrained(pixels.photos).whole

    def _decoder(self, rows: np.ndarray) -> Callable[[list[bytes]], np.ndarray]:
        return lambda outputs: np.stack([np.frombuffer(output, np.float16) for output in outputs])
