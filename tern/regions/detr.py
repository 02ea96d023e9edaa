"""Detected regions: DETR's surest boxes, described by its backbone, as bottom-up features are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.ops import box_convert, roi_align
from transformers import AutoImageProcessor, DetrForObjectDetection

from tern.data.regions import Regions
from tern.pretrained import load_pretrained
from tern.regions.last_batch import LastBatch

_REGIONS = 36
_SHORT_SIDES = (480, 800)  # the range that DETR was trained on; within it, a photo keeps its size
_LONGEST_SIDE = 1333


class Detections(NamedTuple):
    """All of DETR's guesses for a photo, surest first."""

    classes: np.ndarray  # [guesses] names
    confidences: np.ndarray  # [guesses]
    boxes: np.ndarray  # [guesses, 4]
    features: np.ndarray  # [36 or fewer, width]


class DetectedRegions:
    """A region is the mean of the backbone's last feature map (2048 wide in ResNet-50) over a detected box."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.processor = load_pretrained(AutoImageProcessor, name)
        self.model = load_pretrained(DetrForObjectDetection, name, dtype=torch.float32).to(device).eval()
        self.model.model.input_projection.register_forward_pre_hook(self._keep_feature_map)
        # One at a time: padding photos to a common size would make each result depend on its batch.
        self.detect = LastBatch(lambda photos: [self._detect(photo) for photo in photos])

    def __call__(self, photos: Sequence[Image.Image]) -> list[Regions]:
        return [Regions(found.features, found.boxes[:_REGIONS]) for found in self.detect(photos)]

    @torch.inference_mode()
    def _detect(self, photo: Image.Image) -> Detections:
        short_side = min(max(min(photo.size), _SHORT_SIDES[0]), _SHORT_SIDES[1])
        scale = min(short_side / min(photo.size), _LONGEST_SIDE / max(photo.size))
        width, height = (max(1, round(side * scale)) for side in photo.size)
        resized = photo.resize((width, height), Image.Resampling.BILINEAR)
        pixels = self.processor(images=resized, do_resize=False, return_tensors="pt").pixel_values
        output = self.model(pixel_values=pixels.to(self.model.device))

        confidences, labels = output.logits[0].softmax(-1)[:, :-1].max(-1)  # the last class is "no object"
        confidences, order = confidences.sort(descending=True)
        boxes = box_convert(output.pred_boxes[0, order], "cxcywh", "xyxy").clamp(0, 1)
        rows, columns = self._feature_map.shape[-2:]
        cells = boxes[:_REGIONS] * boxes.new_tensor([columns, rows, columns, rows])
        features = roi_align(self._feature_map, [cells], output_size=1, aligned=True).flatten(1)
        classes = np.array([self.model.config.id2label[label] for label in labels[order].tolist()])
        return Detections(classes, *(part.cpu().numpy() for part in (confidences, boxes, features)))

    def _keep_feature_map(self, _: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        (self._feature_map,) = inputs
