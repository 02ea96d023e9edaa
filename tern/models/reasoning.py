"""TERN and TERAN as published: transformer layers over regions and words. They differ in how they are scored."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.data.store import FeatureSpec
from tern.models.config import ModelConfig
from tern.models.dual_encoder import DualEncoder
from tern.models.layers import Encoder
from tern.models.scoring import Encoding
from tern.models.text import TextBackbone

_GEOMETRY = 5  # x1, y1, x2, y2, area


class ImageTower(nn.Module):
    """Regions to [I-CLS, regions...] at the common width, before the final layers."""

    def __init__(self, config: ModelConfig, features: FeatureSpec) -> None:
        super().__init__()
        self.use_whole_image, self.use_boxes = config.use_whole_image and features.has_whole, features.has_boxes
        width = features.width
        self.position_mlp = self.position_offset = None
        if config.position == "mlp":
            inputs = width + _GEOMETRY * features.has_boxes
            self.position_mlp = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width))
        elif features.has_boxes:
            self.position_offset = nn.Linear(_GEOMETRY, width)
        self.reasoning = Encoder(config.reasoning_layers, width, config)
        self.projection = nn.Linear(width, config.width)

    def forward(self, images: ImageBatch) -> Ragged:
        dtype = self.projection.weight.dtype
        features = images.features.values.to(dtype)
        whole = images.whole if self.use_whole_image else None
        i_cls = features.new_zeros(len(images), features.shape[1]) if whole is None else whole.to(dtype)
        regions = images.features.with_values(features).prepend(i_cls)
        tokens = regions.values
        geometry = [_geometry(images.boxes).to(dtype)] if self.use_boxes and images.boxes else []
        if self.position_mlp is not None:
            tokens = self.position_mlp(torch.cat([tokens, *geometry], dim=1))
        elif self.position_offset is not None:
            tokens = tokens + self.position_offset(*geometry)
        return regions.with_values(self.projection(self.reasoning(regions.with_values(tokens)).values))


def _geometry(boxes: Ragged) -> Tensor:
    """[images + regions, 5]: each box and its area, after the all-zero box of I-CLS."""
    corners = boxes.prepend(boxes.values.new_zeros(len(boxes), 4)).values
    x1, y1, x2, y2 = corners.unbind(1)
    return torch.cat([corners, ((x2 - x1) * (y2 - y1))[:, None]], dim=1)


class ReasoningEncoder(DualEncoder):
    """TERN with `pooling="cls"`; TERAN with any other."""

    config: ModelConfig
    text_backbone: TextBackbone

    def __init__(self, config: ModelConfig, features: FeatureSpec, backbone: TextBackbone) -> None:
        super().__init__()
        self.config, self.features = config, features
        self.image_tower = ImageTower(config, features)
        self.image_final = Encoder(config.final_layers, config.width, config)
        self.text_backbone = backbone
        self.text_projection = nn.Linear(backbone.width, config.width)
        self.text_final = None if config.share_final else Encoder(config.final_layers, config.width, config)

    def encode_images(self, images: ImageBatch) -> Encoding:
        return self._encoding(self.image_final(self.image_tower(images)), leading=1, trailing=0)

    def encode_texts(self, texts: Ragged) -> Encoding:
        states = self.text_backbone(texts) if texts.values.ndim == 1 else texts
        projected = self.text_projection(states.values.to(self.text_projection.weight.dtype))
        outputs = (self.text_final or self.image_final)(texts.with_values(projected))
        tokenizer = self.text_backbone.tokenizer
        return self._encoding(outputs, tokenizer.leading, tokenizer.trailing + self.config.drop_last_word)

    def _encoding(self, outputs: Ragged, leading: int, trailing: int) -> Encoding:
        vectors = F.normalize(outputs.first().float(), dim=1)
        if not self.config.aligns:
            return Encoding(vectors)
        tokens = outputs.trim(leading, trailing)
        return Encoding(vectors, tokens.with_values(F.normalize(tokens.values.float(), dim=1)))
