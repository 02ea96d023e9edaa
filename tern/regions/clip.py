"""Overlapping windows of CLIP's patches, and the whole image as CLIP itself encodes it."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, CLIPModel

from tern.data.regions import Regions
from tern.pretrained import load_pretrained
from tern.regions.windows import coverage, windows


class ClipRegions:
    """A window is the mean of its patches, through the norm and the projection that the whole image takes."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.processor, self.device = load_pretrained(AutoImageProcessor, name), device
        both = load_pretrained(CLIPModel, name, dtype=torch.float32).eval()
        self.model, self.projection = both.vision_model.to(device), both.visual_projection.to(device)
        side = self.model.config.image_size // self.model.config.patch_size
        boxes = windows(side, side)
        self.boxes, self.means = boxes.numpy(), torch.nn.functional.normalize(coverage(boxes, side, side), p=1)

    @torch.inference_mode()
    def __call__(self, photos: Sequence[Image.Image]) -> list[Regions]:
        pixels = self.processor(images=list(photos), return_tensors="pt").pixel_values
        output = self.model(pixel_values=pixels.to(self.device))
        pooled = self.means.to(self.device) @ output.last_hidden_state[:, 1:]
        features = self.projection(self.model.post_layernorm(pooled)).cpu().numpy()
        wholes = self.projection(output.pooler_output).cpu().numpy()
        return [Regions(*parts) for parts in zip(features, map(self._boxes, photos), wholes, strict=True)]

    def _boxes(self, photo: Image.Image) -> np.ndarray:
        """[windows, 4] as fractions of the photo, of which CLIP sees the central square."""
        squeezes = not (self.processor.do_center_crop and self.processor.size.get("shortest_edge"))
        seen = np.ones(2) if squeezes else min(photo.size) / np.array(photo.size)
        return 0.5 + (self.boxes - 0.5) * np.tile(seen, 2)
