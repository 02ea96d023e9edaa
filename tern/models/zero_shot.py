"""A CLIP or SigLIP model as it comes."""

from typing import Any

import torch
import torch.nn.functional as F

from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.data.store import FeatureSpec
from tern.models.config import PretrainedConfig
from tern.models.dual_encoder import DualEncoder
from tern.models.scoring import Encoding
from tern.models.text_tower import TextTower


class ZeroShotEncoder(DualEncoder):
    """Its image tower is the extractor, which has run already.

    Both towers are loaded by name. So its saved state is not their weights, but a fingerprint to know them by.
    """

    fingerprint: torch.Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        self.text_backbone = TextTower(name)
        self.config = PretrainedConfig(name=name, width=self.text_backbone.width)
        self.features = FeatureSpec(extractor=name, width=self.config.width, has_boxes=True, has_whole=True)
        self.register_buffer("fingerprint", torch.tensor(list(self.text_backbone.both_towers), dtype=torch.uint8))

    def encode_images(self, images: ImageBatch) -> Encoding:
        assert images.whole is not None
        return Encoding(F.normalize(images.whole.float(), dim=1))

    def encode_texts(self, texts: Ragged) -> Encoding:
        states = self.text_backbone(texts) if texts.values.ndim == 1 else texts
        return Encoding(F.normalize(states.last().float(), dim=1))

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return {"fingerprint": self.fingerprint}
