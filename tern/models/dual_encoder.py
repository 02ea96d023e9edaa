"""What every model is to the rest of tern: two towers that never see each other's input."""

from abc import ABC, abstractmethod

import numpy as np
from torch import Tensor, device, nn

from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.data.store import FeatureSpec, Store
from tern.errors import TernError
from tern.models.config import HeadsConfig, ModelConfig, PretrainedConfig
from tern.models.scoring import Encoding, score_all
from tern.models.text import TextBackbone
from tern.models.text_tower import TextTower
from tern.regions.extractor import Extractor


class DualEncoder(nn.Module, ABC):
    config: ModelConfig | PretrainedConfig | HeadsConfig
    features: FeatureSpec
    text_backbone: TextBackbone | TextTower

    @abstractmethod
    def encode_images(self, images: ImageBatch) -> Encoding: ...

    @abstractmethod
    def encode_texts(self, texts: Ragged) -> Encoding:
        """Takes token ids, [tokens], or the states that a frozen backbone gave for them, [tokens, width]."""

    def read_images(self, store: Store, rows: np.ndarray, keep: np.ndarray | None = None) -> ImageBatch:
        """What `encode_images` takes for these rows of a store. `keep`, [regions], marks the regions to read."""
        return ImageBatch.read(store, rows, keep)

    def own_extractor(self) -> Extractor | None:
        """What turns photos into this model's input, where training has changed the one that `features` names."""
        return None

    def pretrained_parameters(self) -> list[nn.Parameter]:
        return list(self.text_backbone.parameters())

    @property
    def device(self) -> device:
        return next(self.parameters()).device

    def score(self, captions: Encoding, images: Encoding) -> Tensor:
        """[captions, images]"""
        return score_all(captions, images, self.config.pooling)

    def score_images(self, queries: Encoding, images: Encoding) -> Tensor:
        """[queries, images], on a cosine's scale. In TERAN, the query's regions take the place of words."""
        return score_all(queries, images, "MrAVGw" if self.config.aligns else "cls")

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
