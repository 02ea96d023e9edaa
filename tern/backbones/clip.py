"""Overlapping windows of CLIP's patches, and the whole image as CLIP itself encodes it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor, CLIPModel

from tern.backbones.image import ImageBackbone
from tern.backbones.pretrained import load_pretrained
from tern.backbones.windows import coverage, windows
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.io.photo_workers import InputSize


class ClipWindows(ImageBackbone):
    """A window is the mean of its patches, through the norm and the projection that the whole image takes."""

    has_boxes = has_whole = True

    def __init__(self, name: str) -> None:
        super().__init__()
        self.processor = load_pretrained(AutoImageProcessor, name)
        both = load_pretrained(CLIPModel, name, dtype=torch.float32)
        self.model, self.projection = both.vision_model, both.visual_projection
        self.width, side = self.projection.out_features, self.model.config.image_size // self.model.config.patch_size
        self.input_size = InputSize(self.model.config.image_size, self.model.config.image_size)
        self.boxes = windows(side, side)
        self.means = F.normalize(coverage(self.boxes, side, side), p=1)

    def preprocess(self, photo: Image.Image) -> dict[str, Tensor]:
        pixels = self.processor(images=photo, return_tensors="pt").pixel_values
        return {"pixels": pixels, "boxes": self.boxes_in(torch.tensor(photo.size))}

    def boxes_in(self, size: Tensor) -> Tensor:
        """The windows as fractions of a photo of this width and height, of which CLIP sees the central square."""
        crops = self.processor.do_center_crop and self.processor.size.get("shortest_edge")
        return 0.5 + (self.boxes - 0.5) * (size.min() / size if crops else torch.ones(2)).repeat(2)

    def forward(self, photos: Sequence[dict[str, Tensor]]) -> ImageBatch:
        output = self.model(pixel_values=torch.cat([photo["pixels"] for photo in photos]))
        patches = output.last_hidden_state[:, 1:]
        features = self.projection(self.model.post_layernorm(self.means.to(patches.device) @ patches))
        boxes = Ragged.of([photo["boxes"] for photo in photos])
        return ImageBatch(Ragged.of(features), boxes, self.projection(output.pooler_output))
