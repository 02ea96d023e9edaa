"""Overlapping windows of SigLIP's patches, each pooled by the model's own attention head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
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
        self.model.use_head = False  # `pooled` gives the whole image with the windows
        self.width, self.input_size = self.model.config.hidden_size, self._input_size()

    def preprocess(self, photo: Image.Image) -> dict[str, Tensor]:
        return dict(self.processor(images=photo, return_tensors="pt"))

    def forward(self, photos: Sequence[dict[str, Tensor]]) -> WindowBatch:
        inputs = {name: torch.cat([photo[name] for photo in photos]) for name in photos[0]}
        if self.keeps_shape:
            grids = list(map(tuple, inputs["spatial_shapes"].tolist()))
        else:
            grids = [(self.model.config.image_size // self.model.config.patch_size,) * 2] * len(photos)
        states = self.model(**inputs).last_hidden_state
        patches = [own[: math.prod(grid)].unflatten(0, grid) for own, grid in zip(states, grids, strict=True)]
        of_grid = {grid: (windows(*grid), whole_and_windows(grid, states.shape[1])) for grid in set(grids)}
        boxes, shares = zip(*map(of_grid.__getitem__, grids), strict=True)
        vectors = self.pooled(states, torch.stack(shares))
        return WindowBatch(Ragged.of(vectors[:, 1:]), Ragged.of(boxes).to(vectors.device), vectors[:, 0], patches)

    def pool(self, patches: Tensor, boxes: Tensor) -> Tensor:
        """[rows, columns, width] patches -> [boxes, width]"""
        return self.pooled(patches.flatten(0, 1)[None], coverage(boxes, *patches.shape[:2])[None])[0]

    def pooled(self, patches: Tensor, shares: Tensor) -> Tensor:
        """[photos, patches, width] -> [photos, boxes, width]. A box attends to each patch by the share that it
        covers, [photos or 1, boxes, patches].

        This is the model's head, rearranged: its one query goes into the keys' weights, and the values' weights
        come after the pooling, so no patch is projected.
        """
        head, attention = self.model.head, self.model.head.attention
        to_query, to_key, to_value = attention.in_proj_weight.unflatten(0, (3, attention.num_heads, -1))
        query_bias, _, value_bias = attention.in_proj_bias.unflatten(0, (3, attention.num_heads, -1))
        with torch.autocast(patches.device.type, enabled=False):  # rounded logits would move the weights
            query = (to_query @ head.probe.flatten() + query_bias) * attention.head_dim**-0.5
            logits = patches.float() @ (query[:, None] @ to_key)[:, 0].T
        weights = (logits.mT[:, None] + shares.log().to(patches.device, non_blocking=True)[:, :, None]).softmax(3)
        means = (weights.flatten(1, 2) @ patches).unflatten(1, weights.shape[1:3])
        pooled = attention.out_proj((torch.einsum("pbhw,hvw->pbhv", means, to_value) + value_bias).flatten(2))
        return pooled + head.mlp(head.layernorm(pooled))

    def _input_size(self) -> InputSize:
        processor = self.processor
        if self.keeps_shape:
            side = math.ceil(math.sqrt(processor.max_num_patches)) * processor.patch_size
            return InputSize(side, side)
        side, own = self.model.config.image_size, processor.size
        squeezes = processor.do_resize and (own.get("width"), own.get("height")) == (side, side)
        return InputSize(side, side, Image.Resampling(processor.resample) if squeezes else None)


def whole_and_windows(grid: tuple[int, ...], positions: int) -> Tensor:
    """[1 + windows, positions]: the shares of a grid's patches, which padding may follow."""
    shares = F.pad(coverage(windows(*grid), *grid), (0, 0, 1, 0), value=1.0)
    return F.pad(shares, (0, positions - math.prod(grid)))
