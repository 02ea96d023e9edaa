"""Detected regions: DETR's surest boxes, described by its backbone, as bottom-up features are."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_convert, roi_align
from transformers import AutoImageProcessor, DetrForObjectDetection

from tern.backbones.image import ImageBackbone
from tern.backbones.pretrained import load_pretrained
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.io.photo_workers import InputSize

_REGIONS = 36
_SHORT_SIDES = (480, 800)  # the range that DETR was trained on; within it, a photo keeps its size
_LONGEST_SIDE = 1333
_this_thread = threading.local()  # a server's threads share the network


class Detections(NamedTuple):
    """All of DETR's guesses for a photo, surest first."""

    labels: Tensor  # [guesses]
    confidences: Tensor  # [guesses]
    boxes: Tensor  # [guesses, 4]


@dataclass(frozen=True)
class DetectionBatch(ImageBatch):
    detections: Sequence[Detections] = ()


class DetrBoxes(ImageBackbone):
    """A region is the mean of the backbone's last feature map (2048 wide in ResNet-50) over a detected box."""

    has_boxes = True
    input_size = InputSize(_SHORT_SIDES[1], _SHORT_SIDES[1])
    needs_fp32 = True  # rounding would move its boxes, and change which are the surest

    def __init__(self, name: str) -> None:
        super().__init__()
        self.processor = load_pretrained(AutoImageProcessor, name)
        self.model = load_pretrained(DetrForObjectDetection, name, dtype=torch.float32)
        self.width, self.class_names = self.model.model.input_projection.in_channels, self.model.config.id2label
        self.model.model.input_projection.register_forward_pre_hook(_keep_feature_map)

    def preprocess(self, photo: Image.Image) -> dict[str, Tensor]:
        short_side = min(max(min(photo.size), _SHORT_SIDES[0]), _SHORT_SIDES[1])
        scale = min(short_side / min(photo.size), _LONGEST_SIDE / max(photo.size))
        width, height = (max(1, round(side * scale)) for side in photo.size)
        resized = photo.resize((width, height), Image.Resampling.BILINEAR)
        return {"pixels": self.processor(images=resized, do_resize=False, return_tensors="pt").pixel_values}

    def forward(self, photos: Sequence[dict[str, Tensor]]) -> DetectionBatch:
        # One at a time: padding photos to a common size would make each result depend on its batch.
        features, detections = zip(*(self._detect(photo["pixels"]) for photo in photos), strict=True)
        boxes = Ragged.of([found.boxes[:_REGIONS] for found in detections])
        return DetectionBatch(Ragged.of(features), boxes, detections=detections)

    def _detect(self, pixels: Tensor) -> tuple[Tensor, Detections]:
        output, feature_map = self.model(pixel_values=pixels), _this_thread.feature_map
        confidences, labels = output.logits[0].softmax(-1)[:, :-1].max(-1)  # the last class is "no object"
        confidences, order = confidences.sort(descending=True)
        boxes = box_convert(output.pred_boxes[0, order], "cxcywh", "xyxy").clamp(0, 1)
        rows, columns = feature_map.shape[-2:]
        cells = boxes[:_REGIONS] * boxes.new_tensor([columns, rows, columns, rows])
        features = roi_align(feature_map, [cells], output_size=1, aligned=True).flatten(1)
        return features, Detections(labels[order], confidences, boxes)


def _keep_feature_map(_: torch.nn.Module, inputs: tuple[Tensor]) -> None:
    (_this_thread.feature_map,) = inputs
