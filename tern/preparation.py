"""`tern prepare`: captions with photos or ready features become a store."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tern.backbones.pretrained import DEFAULT_MODEL, canonical_name
from tern.data.captions import FieldNames, survey
from tern.data.captions.fields import is_url
from tern.data.collection import CaptionedImage, Collection
from tern.data.features import find_features, open_features
from tern.data.graphs import had_graphs
from tern.data.photos import photo_stamp, read_photos, survey_photos
from tern.data.reading import Reading
from tern.data.regions import Regions, RegionSource, Unreadable
from tern.data.store import STORE
from tern.errors import TernError, abridge
from tern.io.packed import is_present

if TYPE_CHECKING:  # torch is imported only once the input has been read, so that a mistake is refused at once
    import torch

    from tern.backbones.image import ImageBackbone
    from tern.rerank.builder import GraphSource

log = logging.getLogger(__name__)


class Plan(NamedTuple):
    reading: Reading
    regions: str | RegionSource  # a backbone's name, or ready features


def plan(
    source: Path,
    images: Path | None,
    chosen: FieldNames,
    extractor: str | None,
    features: Path | None,
    *,
    no_captions: bool,
) -> Plan:
    """Read the source, and find its photos or features. Loads no model. The arguments are the command's options."""
    if no_captions and chosen:
        raise TernError("--no-captions reads no fields. Leave out one of the two.")
    reading = survey_photos(source) if no_captions else survey(source, images, chosen)
    collection, name = reading.collection, canonical_name(extractor or DEFAULT_MODEL)
    if features := features or (None if extractor or no_captions else find_features(source)):
        origin = f"the features in {features}; give --extractor to start from the photos instead"
        return Plan(replace(reading, facts={**reading.facts, "regions": [origin]}), open_features(features, collection))
    missing = [image for image in collection.images if not (own := collection.photo(image)) or not is_present(own)]
    if len(missing) == len(collection):
        names = [image.file or image.id for image in missing]
        if is_url(names[0]):
            raise TernError(
                f"{source} gives URLs, such as {names[0]:.200}, and tern downloads no photos. Fetch them with "
                "img2dataset and give its output folder; or point --images at them."
            )
        raise TernError(
            f"None of the {len(collection):,} images could be read: found no photo of {abridge(names, 3)}. "
            "Point --images or --features at them, or choose the field that names them with --image-field."
        )
    lost = {"images whose photo is missing": [image.file or image.id for image in missing]} if missing else {}
    facts = {**reading.facts, "regions": [f"{name}, from the photos in {collection.photo_folder}"]}
    return Plan(Reading(collection, facts, {**reading.skipped, **lost}), name)


def prepare(plan: Plan, out: Path, *, graphs: bool, boxes: Path | None, devices: int | None) -> None:
    collection, regions = plan.reading.collection, plan.regions
    graphs = graphs or boxes is not None or had_graphs(STORE, out)

    from tern.backbones.weights import identify
    from tern.data.store_writer import write_store
    from tern.rerank.builder import GraphSource
    from tern.runtime.distributed import from_leader
    from tern.runtime.launch import on_devices

    with on_devices(devices) as device:
        log.info("%s", plan.reading)
        weights = from_leader(partial(identify, regions)) if isinstance(regions, str) else None
        graph_source = GraphSource(collection, boxes, device) if graphs else None
        if graphs or isinstance(regions, str):
            regions = PhotoSource(collection, regions, device, graph_source)
        write_store(collection, regions, out, graph_source.origin if graph_source else None, weights)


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
