"""SigLIP's image tower, with its last layers learning from pixels."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from tern.backbones.clip_text import unfreeze
from tern.backbones.image import read_photo
from tern.backbones.pretrained import pretrained_config
from tern.data.batches import ImageBatch
from tern.data.regions import Unreadable
from tern.data.store import Store
from tern.errors import TernError


class VisionTower(nn.Module):
    def __init__(self, name: str, unfrozen_layers: int) -> None:
        from tern.backbones.siglip import WindowRegions  # slow to import

        super().__init__()
        if pretrained_config(name).model_type != "siglip":
            raise TernError(f"Only a SigLIP of a fixed image size can be unfrozen, and {name} is not one.")
        self.extractor = WindowRegions(name, torch.device("cpu"), keeps_shape=False)
        self.model = self.extractor.model.requires_grad_(False)
        unfreeze(self.model, unfrozen_layers, [self.model.post_layernorm, self.model.head])

    def train(self, mode: bool = True) -> "VisionTower":
        return super().train(False)

    def with_pixels(self, images: ImageBatch, store: Store, rows: np.ndarray) -> ImageBatch:
        pixels = []
        for row in rows:  # one at a time: a batch of full-size photos would take gigabytes
            photo = read_photo(store.collection, store.collection.images[row])
            if isinstance(photo, Unreadable):
                raise TernError(f"Unfrozen layers read each photo. {photo.reason} Prepare the store again.")
            pixels.append(self.extractor.processor(images=photo, return_tensors="pt").pixel_values)
        return replace(images, pixels=torch.cat(pixels))

    def forward(self, images: ImageBatch) -> ImageBatch:
        """With the features of the same boxes as this tower now sees them."""
        assert images.boxes is not None
        side = self.model.config.image_size // self.model.config.patch_size
        output = self.model(pixel_values=images.pixels)
        boxes = images.boxes.values.split(images.boxes.lengths.tolist())
        regions = [
            self.extractor.pool(patches, (side, side), own)
            for patches, own in zip(output.last_hidden_state, boxes, strict=True)
        ]
        return ImageBatch(images.features.with_values(torch.cat(regions)), images.boxes, output.pooler_output)
