"""What every model is to the rest of tern: two towers that never see each other's input."""

from abc import ABC, abstractmethod

from torch import Tensor, device, nn

from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.data.store import FeatureSpec
from tern.errors import TernError
from tern.models.config import ModelConfig, PretrainedConfig
from tern.models.scoring import Encoding, score_all
from tern.models.text import TextBackbone
from tern.models.text_tower import TextTower


class DualEncoder(nn.Module, ABC):
    config: ModelConfig | PretrainedConfig
    features: FeatureSpec
    text_backbone: TextBackbone | TextTower

    @abstractmethod
    def encode_images(self, images: ImageBatch) -> Encoding: ...

    @abstractmethod
    def encode_texts(self, texts: Ragged) -> Encoding:
        """Takes token ids, [tokens], or the states that a frozen backbone gave for them, [tokens, width]."""

    @property
    def device(self) -> device:
        return next(self.parameters()).device

    @property
    def image_pooling(self) -> str:
        """How one image is scored against another: in TERAN, the query's regions take the place of words."""
        return "MrAVGw" if self.config.aligns else "cls"

    def score(self, captions: Encoding, images: Encoding) -> Tensor:
        """[captions, images]"""
        return score_all(captions, images, self.config.pooling)

    def check_accepts(self, offered: FeatureSpec, origin: object) -> None:
        """Refuse features other than those that the model was trained on."""
        trained = self.features
        if offered.width != trained.width or trained.extractor not in (None, offered.extractor):
            raise TernError(
                f"The model was trained on {trained}, but {origin} holds {offered}. Prepare it the same way."
            )
        if trained.has_boxes and not offered.has_boxes:
            raise TernError(
                f"The model was trained with boxes, but {origin} has none. Prepare the features with theirs."
            )
