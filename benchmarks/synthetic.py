"""Real captions with synthetic features, and the settings of TERAN at the published sizes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from hydra import compose, initialize_config_dir

from tern.data.collection import CaptionedImage, Collection
from tern.data.ragged import Ragged
from tern.data.regions import READY_FEATURES, Regions, Unreadable
from tern.data.store import Store
from tern.data.store_writer import write_store
from tern.models.encoding import Encoding
from tern.runtime.composition import hydra_override, resolved
from tern.runtime.settings import conf_folder

REGIONS, WIDTH = 36, 2048
BLEND = (0.6, 0.25, 0.15)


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
        return [Regions(regions, boxes.reshape(-1, 4)) for regions, boxes in zip(features, corners, strict=True)]


def random_store(collection: Collection, folder: Path) -> Store:
    write_store(collection, RandomRegions(), folder)
    return Store(folder)


def random_encoding(lengths: np.ndarray, width: int) -> Encoding:
    tokens = Ragged(F.normalize(torch.randn(lengths.sum(), width), dim=1), lengths)
    return Encoding(tokens.first(), tokens)


def random_blends(vectors: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    """[count, width]: unit vectors that each blend three random ones of the real `vectors`."""
    parents = torch.randint(len(vectors), (count, len(BLEND)), generator=generator)
    weights = torch.tensor(BLEND).expand_as(parents)
    return F.normalize(F.embedding_bag(parents, vectors, mode="sum", per_sample_weights=weights))


def published_teran(*overrides: str) -> dict[str, Any]:
    """As plain values, since `TrainSettings` would ask for a store."""
    arguments = ["experiment=teran_coco", "out=.", "data.path=.", *map(hydra_override, overrides)]
    with initialize_config_dir(str(conf_folder()), version_base="1.3"):
        config = resolved(compose("train", arguments))
    del config["model"]["pretrained"]  # it chooses an extractor, and is no argument of the model
    return config
