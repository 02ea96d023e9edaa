"""`tern prepare`: captions with photos or ready features become a store."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tern.backbones.pretrained import DEFAULT_MODEL, canonical_name
from tern.data.captions import read_captions
from tern.data.collection import CaptionedImage, Collection
from tern.data.features import find_features, open_features
from tern.data.graphs import had_graphs
from tern.data.photos import photo_collection, photo_stamp, read_photos
from tern.data.regions import Regions, RegionSource, Unreadable
from tern.data.store import STORE
from tern.errors import TernError, check_exists

if TYPE_CHECKING:  # torch is imported only once the input has been read, so that a mistake is refused at once
    import torch

    from tern.backbones.image import ImageBackbone
    from tern.rerank.builder import GraphSource

log = logging.getLogger(__name__)


def prepare(
    source: Path,
    out: Path,
    *,
    images: Path | None,
    extractor: str | None,
    features: Path | None,
    graphs: bool,
    boxes: Path | None,
    no_captions: bool,
    devices: int | None,
) -> None:
    """The arguments are the command's options."""
    if extractor and features:
        raise TernError("Give --extractor for photos or --features for ready features, not both.")
    check_exists("--boxes", boxes)
    collection = photo_collection(source) if no_captions else read_captions(source, images)
    graphs = graphs or boxes is not None or had_graphs(STORE, out)
    if not (extractor or features or no_captions) and (features := find_features(source)):
        log.info("Using the features in %s. Give --extractor to start from the photos instead.", features)
    ready = open_features(features, collection) if features else None
    name = canonical_name(extractor or DEFAULT_MODEL)

    from tern.data.store_writer import write_store
    from tern.rerank.builder import GraphSource
    from tern.runtime.launch import on_devices

    with on_devices(devices) as device:
        graph_source = GraphSource(collection, boxes, device) if graphs else None
        regions = ready if ready and not graphs else PhotoSource(collection, ready or name, device, graph_source)
        write_store(collection, regions, out, graph_source.origin if graph_source else None)


class PhotoSource:
    """Decodes each photo once, for its regions and its graph. `regions` is a backbone's name, or ready features."""

    def __init__(
        self,
        collection: Collection,
        regions: str | RegionSource,
        device: "torch.device",
        graphs: "GraphSource | None" = None,
    ) -> None:
        self.collection, self.device, self.graphs = collection, device, graphs
        self.ready = None if isinstance(regions, str) else regions
        self.extractor = regions if isinstance(regions, str) else regions.extractor

    def stamp(self, image: CaptionedImage) -> str:
        own = self.ready.stamp(image) if self.ready else photo_stamp(self.collection, image)
        return f"{own} {self.graphs.stamp(image)}" if self.graphs else own

    def read(self, images: Sequence[CaptionedImage]) -> list[Regions | Unreadable]:
        from tern.backbones.image import Photos

        decoded, failures = read_photos(self.collection, images)
        results: dict[CaptionedImage, Regions | Unreadable] = {**failures}
        if decoded:
            readable, photos = list(decoded), Photos(list(decoded.values()))
            regions = self.ready.read(readable) if self.ready else photos.through(self._backbone).unbind()
            graphs = self.graphs(readable, photos) if self.graphs else None
            for row, (image, own) in enumerate(zip(readable, regions, strict=True)):
                with_graph = graphs and isinstance(own, Regions) and replace(own, graph=graphs[np.array([row])])
                results[image] = with_graph or own
        return [results[image] for image in images]

    @cached_property
    def _backbone(self) -> "ImageBackbone":
        from tern.backbones.image import load_backbone

        backbone = load_backbone(self.extractor, self.device)
        backbone.check()
        return backbone
