"""Real captions with synthetic features, and untrained models at the published sizes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from tern.cli.hydra_program import conf_folder, structured
from tern.data.collection import CaptionedImage, Collection
from tern.data.regions import READY_FEATURES, Regions, Unreadable
from tern.data.store import FeatureSpec, Store
from tern.data.store_writer import write_store
from tern.models.reasoning import ReasoningEncoder
from tern.backbones.text_encoder import TextBackbone
from tern.training.settings import TrainConfig

REGIONS, WIDTH = 36, 2048


class RandomRegions:
    """Like bottom-up features: 36 x 2048, after a ReLU."""

    extractor = READY_FEATURES

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)

    def stamp(self, image: CaptionedImage) -> str:
        return ""

    def read(self, images: Sequence[CaptionedImage]) -> list[Regions | Unreadable]:
        features = self.random.standard_normal((len(images), REGIONS, WIDTH), dtype=np.float32).clip(min=0)
        corners = np.sort(self.random.random((len(images), REGIONS, 2, 2), dtype=np.float32), axis=2)
        return [Regions(own, boxes.reshape(-1, 4)) for own, boxes in zip(features, corners, strict=True)]


def random_store(collection: Collection, folder: Path) -> Store:
    write_store(collection, RandomRegions(), folder)
    return Store(folder)


def published_teran(*overrides: str) -> TrainConfig:
    with initialize_config_dir(str(conf_folder()), version_base="1.3"):
        settings = compose("train", ["experiment=teran_coco", "out=.", "data.path=.", *overrides])
    return structured(TrainConfig, OmegaConf.to_container(settings))


def untrained(config: TrainConfig, features: FeatureSpec) -> ReasoningEncoder:
    return ReasoningEncoder(
        config.model, features, TextBackbone(config.model, config.model.text_model, pretrained=True)
    )
