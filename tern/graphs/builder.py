"""Photos to graphs: DETR's objects, with attributes and scenes that SigLIP 2 scores zero-shot."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from tern.data.collection import CaptionedImage, Collection
from tern.data.graphs import Graphs
from tern.data.regions import Regions, RegionSource, Unreadable
from tern.graphs.prompts import ATTRIBUTE_PROMPTS, SCENE_PROMPTS
from tern.graphs.true_boxes import Objects, read_true_boxes
from tern.models.text_cache import FrozenStates
from tern.models.text_tower import TextTower
from tern.pretrained import canonical_name
from tern.regions.extractor import load_extractor, photo_stamp, read_photo

MOST_OBJECTS = 12  # the largest; matching two crowds costs the fourth power of this
LEAST_CONFIDENCE = 0.7


class GraphBuilder:
    """Its models are loaded on first use."""

    def __init__(self, device: torch.device, detector: str = "detr", describer: str = "siglip2") -> None:
        self.device, self.detector, self.describer = device, canonical_name(detector), canonical_name(describer)

    def __call__(self, photos: Sequence[Image.Image], objects: Sequence[Objects] | None = None) -> Graphs:
        """`objects` take the detector's place."""
        kept = [_largest(*found) for found in objects or self._detect(photos)]
        described: list[Regions] = self._describer.describe(photos, [boxes for _, boxes in kept])
        attributes, scenes = self._prompts
        return Graphs(
            counts=np.array([len(boxes) for _, boxes in kept]),
            aspects=np.array([photo.width / photo.height for photo in photos]),
            scenes=_cosines(np.array([regions.whole for regions in described]), scenes),
            classes=np.array([name.encode(errors="replace") for names, _ in kept for name in names], dtype=bytes),
            boxes=np.concatenate([boxes for _, boxes in kept]),
            attributes=_cosines(np.concatenate([regions.features for regions in described]), attributes),
        ).as_stored()

    def _detect(self, photos: Sequence[Image.Image]) -> list[Objects]:
        return [
            (found.classes[sure], found.boxes[sure])
            for found in self._detector.detect(photos)
            for sure in [found.confidences > LEAST_CONFIDENCE]
        ]

    @cached_property
    def _detector(self) -> Any:
        return load_extractor(self.detector, self.device)

    @cached_property
    def _describer(self) -> Any:
        return load_extractor(self.describer, self.device)

    @cached_property
    def _prompts(self) -> tuple[torch.Tensor, ...]:
        """[attributes, width] and [scenes, width]"""
        tower = TextTower(self.describer).to(self.device)
        ids = tower.tokenizer([*ATTRIBUTE_PROMPTS.values(), *SCENE_PROMPTS.values()])
        vectors = F.normalize(FrozenStates(tower, ids)[:].last().float())
        return vectors[: len(ATTRIBUTE_PROMPTS)], vectors[len(ATTRIBUTE_PROMPTS) :]


def _largest(names: np.ndarray, boxes: np.ndarray) -> Objects:
    order = np.argsort(-(boxes[:, 2:] - boxes[:, :2]).prod(1), kind="stable")[:MOST_OBJECTS]
    return names[order], boxes[order]


def _cosines(vectors: np.ndarray, prompts: torch.Tensor) -> np.ndarray:
    return (F.normalize(torch.from_numpy(vectors)) @ prompts.T).numpy()


class GraphSource:
    """The graphs of a collection's photos. `boxes` is a file of true boxes."""

    def __init__(self, collection: Collection, boxes: Path | None, device: torch.device) -> None:
        self.collection, self.builder = collection, GraphBuilder(device)
        self.true = None if boxes is None else read_true_boxes(boxes, collection)
        # What stores and indexes record. A query photo needs the detector even where the gallery did not.
        self.origin = {
            "detector": self.builder.detector,
            "describer": self.builder.describer,
            "boxes": None if boxes is None else boxes.name,
        }

    def stamp(self, image: CaptionedImage) -> str:
        objects = b"".join(part.tobytes() for part in self.true[image.id]) if self.true else b"detected"
        return f"{photo_stamp(self.collection, image)} {hashlib.sha256(objects).hexdigest():.12}"

    def read(self, images: Sequence[CaptionedImage]) -> list[Graphs | Unreadable]:
        loaded = [read_photo(self.collection, image) for image in images]
        readable = {i.id: photo for i, photo in zip(images, loaded, strict=True) if not isinstance(photo, Unreadable)}
        objects = [self.true[image_id] for image_id in readable] if self.true else None
        graphs = self.builder(list(readable.values()), objects) if readable else None
        each = (graphs[np.array([row])] for row in range(len(graphs))) if graphs else iter(())
        return [photo if isinstance(photo, Unreadable) else next(each) for photo in loaded]


class WithGraphs:
    """A source of regions whose images bring their graphs along."""

    def __init__(self, regions: RegionSource, graphs: GraphSource) -> None:
        self.regions, self.graphs, self.extractor = regions, graphs, regions.extractor

    def stamp(self, image: CaptionedImage) -> str:
        return f"{self.regions.stamp(image)} {self.graphs.stamp(image)}"

    def read(self, images: Sequence[CaptionedImage]) -> list[Regions | Unreadable]:
        return [
            own
            if isinstance(own, Unreadable)
            else graph
            if isinstance(graph, Unreadable)
            else replace(own, graph=graph)
            for own, graph in zip(self.regions.read(images), self.graphs.read(images), strict=True)
        ]
