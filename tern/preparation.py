"""`tern prepare`: captions with photos or ready features become a store."""

import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tern.backbones.pretrained import DEFAULT_MODEL, canonical_name
from tern.data.captions import CatalogueTable, FieldNames, survey
from tern.data.captions.fields import is_url
from tern.data.collection import CaptionedImage, Collection
from tern.data.digests import COPIES, find_copied_photos
from tern.data.features import find_features, open_features
from tern.data.graphs import had_graphs
from tern.data.photos import photo_path, photo_stamp, survey_photos
from tern.data.precision import recorded_precision
from tern.data.reading import Reading
from tern.data.regions import Regions, RegionSource, Unreadable
from tern.data.store import STORE
from tern.errors import TernError, abridge
from tern.io.packed import is_present

if TYPE_CHECKING:  # torch is imported only once the input has been read, so that a mistake is refused at once
    import torch

    from tern.backbones.feed import Fed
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
    catalogue: CatalogueTable | None = None,
) -> Plan:
    """Read the source, and find its photos or features. Loads no model. The arguments are the command's options."""
    if no_captions and (chosen or chosen.group or chosen.weight or catalogue):
        raise TernError("--no-captions reads no fields. Leave out one of the two.")
    reading = survey_photos(source) if no_captions else survey(source, images, chosen, catalogue)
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
    reading = Reading(collection, facts, {**reading.skipped, **lost})
    return Plan(reading.without(COPIES, find_copied_photos(collection)), name)


def prepare(
    plan: Plan, out: Path, *, graphs: bool, boxes: Path | None, devices: int | None, precision: str | None = None
) -> None:
    """Without a `precision`, a store that is prepared again keeps its own."""
    collection, regions = plan.reading.collection, plan.regions
    graphs = graphs or boxes is not None or had_graphs(STORE, out)
    if precision and not (graphs or isinstance(regions, str)):
        raise TernError("Ready features are not encoded, so --precision has no effect. Leave it out.")
    recorded = None if precision else recorded_precision(STORE, out)

    from tern.backbones.weights import identify
    from tern.data.store_writer import write_store
    from tern.rerank.builder import GraphSource
    from tern.runtime.distributed import from_leader
    from tern.runtime.launch import on_devices

    with on_devices(devices) as device:
        log.info("%s", plan.reading)
        weights = from_leader(partial(identify, regions)) if isinstance(regions, str) else None
        graph_source = GraphSource(collection, boxes, device) if graphs else None
        source: RegionSource | PhotoSource
        if graphs or isinstance(regions, str):
            source = PhotoSource(collection, regions, device, graph_source, precision, recorded)
        else:
            source = regions
        write_store(collection, source, out, graph_source.origin if graph_source else None, weights)


class PhotoSource:
    """Decodes each photo once, for its regions and its graph. `regions` is a backbone's name, or ready features."""

    def __init__(
        self,
        collection: Collection,
        regions: str | RegionSource,
        device: "torch.device",
        graphs: "GraphSource | None" = None,
        precision: str | None = None,
        recorded: str | None = None,
    ) -> None:
        from tern.backbones.feed import PhotoFeed
        from tern.backbones.image import load_backbone
        from tern.backbones.precision import choose_precision

        self.collection, self.graphs = collection, graphs
        self.extractor = regions if isinstance(regions, str) else regions.extractor
        self.ready = None if isinstance(regions, str) else regions
        backbones = graphs.backbones if graphs else []
        if isinstance(regions, str):
            backbones.insert(0, load_backbone(regions, device))
            backbones[0].check()
        self.precision = choose_precision(precision, device, recorded, backbones[0].needs_fp32)
        self.feed = PhotoFeed(backbones, device, self.precision)
        log.info("Encoding photos in %s.", self.precision)

    def stamp(self, image: CaptionedImage) -> str:
        own = self.ready.stamp(image) if self.ready else photo_stamp(self.collection, image)
        return f"{own} {self.graphs.stamp(image)}" if self.graphs else own

    def batch_size(self) -> int:
        return self.feed.shared_batch_size()

    def stream(self, batches: Sequence[Sequence[CaptionedImage]]) -> Generator[list[Regions | Unreadable], None, None]:
        with closing(self.feed.read(batches, partial(photo_path, self.collection), hashed=not self.ready)) as read:
            for images, batch in zip(batches, read, strict=True):
                results = self._regions(batch) | {image: Unreadable(str(why)) for image, why in batch.failures.items()}
                yield [results[image] for image in images]

    def _regions(self, batch: "Fed[CaptionedImage]") -> dict[CaptionedImage, Regions | Unreadable]:
        if not batch.keys:
            return {}
        regions = self.ready.read(batch.keys) if self.ready else batch.photos.through(self.feed.backbones[0]).unbind()
        graphs = self.graphs(batch.keys, batch.photos) if self.graphs else None
        results: dict[CaptionedImage, Regions | Unreadable] = {}
        for row, (image, result) in enumerate(zip(batch.keys, regions, strict=True)):
            if isinstance(result, Regions):
                result = replace(result, graph=graphs[np.array([row])] if graphs else None, sha256=batch.digests[row])
            results[image] = result
        return results
