"""Overlapping windows of SigLIP's patches, each pooled by the model's own attention head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor, Siglip2VisionModel, SiglipVisionModel

from tern.backbones.image import ImageBackbone
from tern.backbones.pretrained import load_pretrained, pretrained_config
from tern.backbones.windows import coverage, windows
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.io.photo_workers import InputSize


@dataclass(frozen=True)
class WindowBatch(ImageBatch):
    """With the patches behind the windows, from which any other box can be pooled."""

    patches: Sequence[Tensor] = ()  # [rows, columns, width] for each photo


class SiglipWindows(ImageBackbone):
    """The head that pools the whole image pools each window too, so regions lie in the space of SigLIP's texts."""

    has_boxes = has_whole = True

    def __init__(self, name: str) -> None:
        super().__init__()
        self.keeps_shape = pretrained_config(name).model_type.startswith("siglip2")  # NaFlex
        self.processor = load_pretrained(AutoImageProcessor, name)
        kind = Siglip2VisionModel if self.keeps_shape else SiglipVisionModel
        self.model = load_pretrained(kind, name, dtype=torch.float32)
        self.width, self.input_size = self.model.config.hidden_size, self._input_size()

    def preprocess(self, photo: Image.Image) -> dict[str, Tensor]:
        return dict(self.processor(images=photo, return_tensors="pt"))

    def forward(self, photos: Sequence[dict[str, Tensor]]) -> WindowBatch:
        inputs = {name: torch.cat([photo[name] for photo in photos]) for name in photos[0]}
        if self.keeps_shape:
            grids = inputs["spatial_shapes"].tolist()
        else:
            grids = [[self.model.config.image_size // self.model.config.patch_size] * 2] * len(photos)
        output = self.model(**inputs)
        patches = [
            states[: rows * columns].unflatten(0, (rows, columns))
            for states, (rows, columns) in zip(output.last_hidden_state, grids, strict=True)
        ]
        boxes = [windows(*grid) for grid in grids]
        features = Ragged.of(list(map(self.pool, patches, boxes)))
        return WindowBatch(features, Ragged.of(boxes).to(features.values.device), output.pooler_output, patches)

    def pool(self, patches: Tensor, boxes: Tensor) -> Tensor:
        """[rows, columns, width] patches -> [boxes, width]. A box attends to each patch by the share that it covers."""
        head, flat = self.model.head, patches.flatten(0, 1)
        if not len(boxes):
            return flat[:0]
        mask = coverage(boxes, *patches.shape[:2]).log().to(flat.device)
        probes = head.probe[0].expand(len(boxes), -1)
        pooled = head.attention(probes, flat, flat, attn_mask=mask, need_weights=False)[0]
        return pooled + head.mlp(head.layernorm(pooled))

    def _input_size(self) -> InputSize:
        processor = self.processor
        if self.keeps_shape:
            side = math.ceil(math.sqrt(processor.max_num_patches)) * processor.patch_size
            return InputSize(side, side)
        side, own = self.model.config.image_size, processor.size
        squeezes = processor.do_resize and (own.get("width"), own.get("height")) == (side, side)
        return InputSize(side, side, Image.Resampling(processor.resample) if squeezes else None)
