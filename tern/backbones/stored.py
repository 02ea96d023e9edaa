"""The image backbone of a model that was trained on a store's precomputed region features."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from tern.backbones.halves import load_backbone
from tern.backbones.image import ImageBackbone
from tern.backbones.weights import extractor_source
from tern.data.batches import ImageBatch
from tern.data.regions import READY_FEATURES
from tern.data.store import FeatureSpec
from tern.errors import TernError
from tern.runtime.devices import device_of


class StoredBackbone(ImageBackbone):
    """A proxy for the frozen network that made `features`, which is loaded only if a new photo must be encoded."""

    def __init__(self, features: FeatureSpec) -> None:
        super().__init__()
        self.features = features
        self.width = features.width
        self.has_boxes = features.has_boxes
        self.has_whole = features.has_whole
        self.register_buffer("device_marker", torch.empty(0), persistent=False)

    @property
    def reads_photos(self) -> bool:
        """False for features that the user supplied, whose network tern does not have."""
        return self.features.extractor not in (None, READY_FEATURES)

    @cached_property
    def network(self) -> ImageBackbone:
        """The real network. It is not a submodule, since several models may share it and no run saves it."""
        return load_backbone(extractor_source(self.features), device_of(self))

    @torch.no_grad()
    def forward(self, photos: Sequence[dict[str, Tensor]]) -> ImageBatch:
        return self.as_stored(self.network(photos))

    def as_stored(self, images: ImageBatch) -> ImageBatch:
        """Round the network's output to fp16 as a store does, so that a new photo scores the same as a stored one."""
        width = images.features.values.shape[1]
        if width != self.width:
            raise TernError(f"The model was trained on {self.features}, which now has width {width}. Train it anew.")
        whole = None if images.whole is None else images.whole.half()
        return ImageBatch(images.features.map(Tensor.half), images.boxes, whole)
