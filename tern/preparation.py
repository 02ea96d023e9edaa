"""`tern prepare`: turns captions with photos or ready features into a store, which holds each image's region features.

`plan` reads the source and finds the photos, which is all that a dry run does. `prepare` then encodes them.
"""

import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tern.backbones.pretrained import DEFAULT_MODEL, canonical_name
from tern.data.captions import CatalogueTable, load_source
from tern.data.collection import CaptionedImage, Collection
from tern.data.digests import COPIES, find_copied_photos
from tern.data.features import find_features, open_features
from tern.data.layout import Contents, Overrides
from tern.data.loaded_source import LoadedSource
from tern.data.photos import MISSING, missing_photos, photo_path, photo_stamp
from tern.data.precision import recorded_precision
from tern.data.regions import Regions, RegionSource, Unreadable
from tern.data.reranker_data import origins_in
from tern.data.store import STORE
from tern.errors import TernError
from tern.rerank.extraction import ExtractorOptions, RerankerExtraction, extractors_to_run
from tern.rerank.regions import REGIONS

if TYPE_CHECKING:  # torch is imported only once the input has been read, so that a mistake is refused at once
    import torch

    from tern.backbones.feed import PhotoBatch

log = logging.getLogger(__name__)


class Plan(NamedTuple):
    """What will go into a store."""

    source: LoadedSource
    regions: str | RegionSource  # a backbone's name, or ready features


def plan(
    source: Path,
    overrides: Overrides,
    *,
    extractor: str | None = None,
    features: Path | None = None,
    catalogue: CatalogueTable | None = None,
) -> Plan:
    """Read the source, and find its photos or features. Loads no model.

    With neither an `extractor` nor `features`, it uses any precomputed features that it finds near the captions.
    """
    photos_only = overrides.contents is Contents.PHOTOS
    if photos_only and (overrides.chooses_roles or overrides.group_field or overrides.weight_field or catalogue):
        raise TernError("`no_captions=True` reads no fields. Leave out one of the two.")
    loaded = load_source(source, overrides, catalogue)
    collection = loaded.collection
    if not (features or extractor or photos_only):
        features = find_features(source)
    if features:
        note = f"the features in {features}; give `extractor` to start from the photos instead"
        return Plan(loaded.with_note("regions", note), open_features(features, collection))
    backbone = canonical_name(extractor or DEFAULT_MODEL)
    loaded = loaded.with_note("regions", f"{backbone}, from the photos in {collection.photo_folder}")
    loaded = loaded.with_skipped(MISSING, list(missing_photos(source, collection).values()))
    return Plan(loaded.without_images(COPIES, find_copied_photos(collection)), backbone)


def prepare(
    plan: Plan, out: Path, *, rerankers: ExtractorOptions, devices: int | None, precision: str | None = None
) -> None:
    """Write the store at `out`, including the arrays that these `rerankers` need for each photo.

    A store that is prepared again keeps its rerankers' data, and its precision unless another is given.
    """
    collection, regions = plan.source.collection, plan.regions
    rerankers = extractors_to_run(rerankers, origins_in(STORE, out), out)
    rerankers.pop(REGIONS, None)  # a store always has the features from which a model makes them
    if precision and not (rerankers or isinstance(regions, str)):
        raise TernError("Ready features are not encoded, so `precision` has no effect. Leave it out.")
    recorded = None if precision else recorded_precision(STORE, out)

    from tern.backbones.weights import identify
    from tern.data.store_writer import write_store
    from tern.runtime.distributed import from_leader
    from tern.runtime.launch import on_devices

    with on_devices(devices) as device:
        log.info("%s", plan.source)
        weights = from_leader(partial(identify, regions)) if isinstance(regions, str) else None
        extraction = RerankerExtraction(rerankers, device, collection)
        source: RegionSource | PhotoSource
        if extraction or isinstance(regions, str):
            source = PhotoSource(collection, regions, device, extraction, precision, recorded)
        else:
            source = regions
        write_store(collection, source, out, weights=weights, reranker_origins=extraction.origins)


class PhotoSource:
    """Gives the store's writer each image's regions and rerankers' data, decoding its photo once for both.

    Args:
        regions: a backbone's name, or ready features. With ready features, only the rerankers use the photos.
        precision: the precision that the user asked for, if any.
        recorded: the precision of the store that is being replaced, which is tried if `precision` is None.
    """

    def __init__(
        self,
        collection: Collection,
        regions: str | RegionSource,
        device: "torch.device",
        extraction: RerankerExtraction | None = None,
        precision: str | None = None,
        recorded: str | None = None,
    ) -> None:
        from tern.backbones.feed import PhotoFeed
        from tern.backbones.halves import load_backbone
        from tern.backbones.precision import choose_precision

        self.collection = collection
        self.extraction = extraction
        self.extractor = regions if isinstance(regions, str) else regions.extractor
        self.ready_features = None if isinstance(regions, str) else regions
        backbones = extraction.backbones if extraction else []
        if isinstance(regions, str):
            backbones.insert(0, load_backbone(regions, device))
            backbones[0].check()
        needs_fp32 = bool(backbones) and backbones[0].needs_fp32
        self.precision = choose_precision(precision, device, recorded, needs_fp32)
        self.feed = PhotoFeed(backbones, device, self.precision)
        log.info("Encoding photos in %s.", self.precision)

    def stamp(self, image: CaptionedImage) -> str:
        """A fingerprint that changes when the image's input does."""
        stamp = self.ready_features.stamp(image) if self.ready_features else photo_stamp(self.collection, image)
        return f"{stamp} {self.extraction.stamp(image)}" if self.extraction else stamp

    def batch_size(self) -> int:
        return self.feed.shared_batch_size()

    def stream(self, batches: Sequence[Sequence[CaptionedImage]]) -> Generator[list[Regions | Unreadable], None, None]:
        """For each batch, a result for each of its images."""
        decoded = self.feed.read(batches, partial(photo_path, self.collection), hashed=not self.ready_features)
        with closing(decoded):
            for images, batch in zip(batches, decoded, strict=True):
                results = self._encode(batch)
                results |= {image: Unreadable(str(error)) for image, error in batch.failures.items()}
                yield [results[image] for image in images]

    def _encode(self, batch: "PhotoBatch[CaptionedImage]") -> dict[CaptionedImage, Regions | Unreadable]:
        if not batch.keys:
            return {}
        regions: Sequence[Regions | Unreadable]
        if self.ready_features:
            regions = self.ready_features.read(batch.keys)
        else:
            regions = batch.photos.through(self.feed.backbones[0]).unbind()
        data = self.extraction.extract(batch.photos, batch.keys) if self.extraction else None
        results: dict[CaptionedImage, Regions | Unreadable] = {}
        for row, (image, result) in enumerate(zip(batch.keys, regions, strict=True)):
            if isinstance(result, Regions):
                result = replace(result, sha256=batch.digests[row])
                if data is not None:
                    result = replace(result, reranker_data=data[np.array([row])])
            results[image] = result
        return results
