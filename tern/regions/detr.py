"""Detected regions: DETR's surest boxes, described by its backbone, as bottom-up features are."""

from collections.abc import Sequence

import torch
from PIL import Image
from torchvision.ops import box_convert, roi_align
from transformers import AutoImageProcessor, DetrForObjectDetection

from tern.data.regions import Regions
from tern.pretrained import load_pretrained

_REGIONS = 36
_SHORT_SIDES = (480, 800)  # the range that DETR was trained on; within it, a photo keeps its size
_LONGEST_SIDE = 1333


class DetectedRegions:
    """A region is the mean of the backbone's last feature map (2048 wide in ResNet-50) over a detected box."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.processor = load_pretrained(AutoImageProcessor, name)
        self.model = load_pretrained(DetrForObjectDetection, name, dtype=torch.float32).to(device).eval()
        self.model.model.input_projection.register_forward_pre_hook(self._keep_feature_map)

    def __call__(self, photos: Sequence[Image.Image]) -> list[Regions]:
        # One at a time: padding photos to a common size would make each result depend on its batch.
        return [self._detect(photo) for photo in photos]

    @torch.inference_mode()
    def _detect(self, photo: Image.Image) -> Regions:
        short_side = min(max(min(photo.size), _SHORT_SIDES[0]), _SHORT_SIDES[1])
        scale = min(short_side / min(photo.size), _LONGEST_SIDE / max(photo.size))
        width, height = (max(1, round(side * scale)) for side in photo.size)
        resized = photo.resize((width, height), Image.Resampling.BILINEAR)
        pixels = self.processor(images=resized, do_resize=False, return_tensors="pt").pixel_values
        output = self.model(pixel_values=pixels.to(self.model.device))

        confidence = output.logits[0].softmax(-1)[:, :-1].amax(-1)  # the last class is "no object"
        surest = confidence.topk(min(_REGIONS, len(confidence))).indices
        boxes = box_convert(output.pred_boxes[0, surest], "cxcywh", "xyxy").clamp(0, 1)
        rows, columns = self._feature_map.shape[-2:]
        cells = boxes * boxes.new_tensor([columns, rows, columns, rows])
        features = roi_align(self._feature_map, [cells], output_size=1, aligned=True).flatten(1)
        return Regions(features.cpu().numpy(), boxes.cpu().numpy())

    def _keep_feature_map(self, _: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        (self._feature_map,) = inputs
