"""A batch of photos that several backbones may read, each of which runs on it only once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from tern.backbones.image import ImageBackbone
from tern.backbones.precision import run_in
from tern.backbones.stored import StoredBackbone
from tern.data.batches import ImageBatch, PixelBatch


class PreprocessedPhoto(NamedTuple):
    """Each backbone's input for one photo. The decoded photo itself, which may be large, is no longer held."""

    width: int
    height: int
    inputs: dict[ImageBackbone, dict[str, Tensor]]
    sha256: str | None = None  # of its file


class Photos:
    """A batch of photos that memoises each backbone's output, since a model and a reranker may both need it.

    `images` are either preprocessed by a `PhotoFeed`, or decoded Pillow images, such as a query's photo.
    """

    def __init__(self, images: Sequence[Image.Image | PreprocessedPhoto], precision: str = "fp32") -> None:
        self.images = images
        self.precision = precision
        self._outputs: dict[ImageBackbone, ImageBatch] = {}

    def pixels(self, backbone: ImageBackbone) -> PixelBatch:
        """The backbone's input, on the CPU."""
        inputs = []
        for image in self.images:
            if isinstance(image, PreprocessedPhoto):
                inputs.append(image.inputs[backbone])
            else:
                fitted = backbone.input_size.fit(image) if backbone.input_size else image
                inputs.append(backbone.preprocess(fitted))
        return PixelBatch.of(inputs)

    @torch.no_grad()
    def through(self, backbone: ImageBackbone) -> ImageBatch:
        """The backbone's output, on its device."""
        network = backbone.network
        if network not in self._outputs:
            precision = "fp32" if network.needs_fp32 else self.precision
            self._outputs[network] = run_in(precision, network, self.pixels(network))
        if isinstance(backbone, StoredBackbone):
            return backbone.as_stored(self._outputs[network])
        return self._outputs[network]
