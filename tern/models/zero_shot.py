"""A CLIP, SigLIP or open_clip model as it comes."""

import torch.nn.functional as F

from tern.backbones.dual import text_half
from tern.backbones.image import ImageBackbone
from tern.backbones.text import TextBackbone
from tern.backbones.weights import extractor_source
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.models.architecture import Architecture
from tern.models.encoding import Encoding
from tern.models.scorer import Cosine, Scorer
from tern.models.towers import ImageTower, TextTower


class ZeroShot(Architecture):
    """The model that `features` names, with heads that only pick out its own vectors."""

    def scorer(self) -> Scorer:
        return Cosine()

    def text_backbone(self) -> TextBackbone:
        return text_half(extractor_source(self.features))

    def image_tower(self, backbone: ImageBackbone, scorer: Scorer) -> ImageTower:
        return WholeImage(backbone)

    def text_tower(self, backbone: TextBackbone, scorer: Scorer) -> TextTower:
        return LastToken(backbone)


class WholeImage(ImageTower):
    def forward(self, regions: ImageBatch) -> Encoding:
        assert regions.whole is not None
        return Encoding(F.normalize(regions.whole, dim=1))


class LastToken(TextTower):
    def forward(self, states: Ragged) -> Encoding:
        return Encoding(F.normalize(states.last(), dim=1))
