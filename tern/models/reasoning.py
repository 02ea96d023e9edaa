"""The architecture of TERN (Messina et al., ICPR 2020) and TERAN (TOMM 2021): Transformer layers that "reason" over an
image's region features, and over a text encoder's states.

TERN scores by the cosine of the two outputs at position 0, I-CLS and T-CLS. TERAN matches words with regions.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tern.backbones.image import ImageBackbone
from tern.backbones.text import TextBackbone
from tern.backbones.text_encoder import TextEncoder
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.data.store import FeatureSpec
from tern.models.architecture import Architecture
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.layers import Encoder
from tern.models.maxsim import MaxSim
from tern.models.scorer import Cosine, Scorer
from tern.models.settings import ReasoningSettings
from tern.models.towers import ImageTower, TextTower

_GEOMETRY = 5  # x1, y1, x2, y2, area


class Reasoning(Architecture):
    """TERN with `pooling="cls"`; TERAN with any other."""

    def __init__(self, features: FeatureSpec, text_files: str | None, **settings: Any) -> None:
        super().__init__(features, text_files)
        self.settings = ReasoningSettings.of(settings, "model")
        self._shared_layers: Callable[[Ragged], Ragged] | None = None

    def scorer(self) -> Scorer:
        if self.settings.pooling == "cls":
            return Cosine()
        return MaxSim(self.settings.pooling, self.settings.floor_regions)

    def text_backbone(self) -> TextBackbone:
        settings = self.settings
        source = self.text_files or settings.text_model
        pretrained = not self.text_files  # otherwise the weights will be loaded from a run
        return TextEncoder(source, settings.text_layers, settings.max_tokens, settings.freeze_text, pretrained)

    def image_tower(self, backbone: ImageBackbone, scorer: Scorer) -> ImageTower:
        tower = RegionReasoning(backbone, self.settings, scorer.uses_tokens)
        # A method rather than the module, so that the shared weights belong to one tower and are saved once.
        self._shared_layers = tower.final.forward if self.settings.share_final else None
        return tower

    def text_tower(self, backbone: TextBackbone, scorer: Scorer) -> TextTower:
        return WordReasoning(backbone, self.settings, scorer.uses_tokens, self._shared_layers)

    def assemble(self, image: ImageTower, text: TextTower, scorer: Scorer) -> DualEncoder:
        model = super().assemble(image, text, scorer)
        model.distills = self.settings.distill
        return model


class RegionReasoning(ImageTower):
    """Prepends an I-CLS token to the regions, encodes each token's box into it, and runs two stacks of layers."""

    keeps_regions = True

    def __init__(self, backbone: ImageBackbone, settings: ReasoningSettings, gives_tokens: bool) -> None:
        super().__init__(backbone)
        self.use_whole_image = settings.use_whole_image and backbone.has_whole
        self.gives_tokens = gives_tokens
        width = backbone.width
        self.position_mlp = self.position_offset = None
        if settings.position == "mlp":
            inputs = width + _GEOMETRY if backbone.has_boxes else width
            self.position_mlp = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width))
        elif backbone.has_boxes:
            self.position_offset = nn.Linear(_GEOMETRY, width)
        self.reasoning = _layers(settings.reasoning_layers, width, settings)
        self.projection = nn.Linear(width, settings.width)
        self.final = _layers(settings.final_layers, settings.width, settings)

    def forward(self, regions: ImageBatch) -> Encoding:
        features = regions.features
        if self.use_whole_image and regions.whole is not None:
            inputs = features.prepend(regions.whole)
        else:
            inputs = features.prepend(torch.zeros_like(features.first()))
        geometry = [_geometry(regions.boxes)] if self.backbone.has_boxes and regions.boxes else []
        if self.position_mlp is not None:
            inputs = inputs.with_values(self.position_mlp(torch.cat([inputs.values, *geometry], dim=1)))
        elif self.position_offset is not None:
            inputs = inputs.with_values(inputs.values + self.position_offset(*geometry))
        outputs = self.final(self.reasoning(inputs).map(self.projection))
        return Encoding(
            _unit(outputs.first()), outputs.trim(leading=1, trailing=0).map(_unit) if self.gives_tokens else None
        )


class WordReasoning(TextTower):
    """Projects the backbone's states, and runs them through `final` layers, which may be the image tower's."""

    keeps_words = True

    def __init__(
        self,
        backbone: TextBackbone,
        settings: ReasoningSettings,
        gives_tokens: bool,
        final: Callable[[Ragged], Ragged] | None,
    ) -> None:
        super().__init__(backbone)
        self.drop_last_word = settings.drop_last_word
        self.gives_tokens = gives_tokens
        self.projection = nn.Linear(backbone.width, settings.width)
        self.final = final or _layers(settings.final_layers, settings.width, settings)

    def forward(self, states: Ragged) -> Encoding:
        outputs = self.final(states.map(self.projection))
        vectors = _unit(outputs.first())
        if not self.gives_tokens:
            return Encoding(vectors)
        tokenizer = self.backbone.tokenizer
        trailing = tokenizer.trailing + 1 if self.drop_last_word else tokenizer.trailing
        return Encoding(vectors, outputs.trim(tokenizer.leading, trailing).map(_unit))


def _layers(depth: int, width: int, settings: ReasoningSettings) -> Encoder:
    return Encoder(depth, width, settings.heads, settings.feedforward, settings.dropout)


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float(), dim=1)


def _geometry(boxes: Ragged) -> Tensor:
    """[images + regions, 5]: each box and its area, after the all-zero box of I-CLS."""
    corners = boxes.prepend(torch.zeros_like(boxes.first())).values
    x1, y1, x2, y2 = corners.unbind(1)
    return torch.cat([corners, ((x2 - x1) * (y2 - y1))[:, None]], dim=1)
