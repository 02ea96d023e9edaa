"""Indexes the images of a store, from their saved features where the model can use those, and else from photos."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch

from tern.backbones.feed import PhotoBatch, PhotoFeed
from tern.data import precision as precisions
from tern.data.collection import CaptionedImage, Collection
from tern.data.photos import photo_path, photo_stamp
from tern.data.reranker_data import RerankerData
from tern.data.store import STORE, Store
from tern.errors import TernError
from tern.index.items import Entries, Item
from tern.index.sources.base import IndexSource, precision_to_record
from tern.index.stamps import FeatureStamp
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.inference import encode_collection, encode_rows
from tern.models.inputs import ImageInputs
from tern.rerank.extraction import RerankerExtraction
from tern.rerank.regions import REGIONS, region_data
from tern.runtime.progress import progress


class StoreIndexSource(IndexSource):
    """The images and captions of a store, with its fields, and with any rerankers' data that it holds."""

    def __init__(
        self,
        store: Store,
        collection: Collection,
        model: DualEncoder,
        *,
        extraction: RerankerExtraction | None = None,
        precision: str | None = "fp32",
        recorded_precision: str | None = None,
    ) -> None:
        """
        Args:
            collection: the store's images, or some of them.
            extraction: makes the rerankers' data that is not to be copied from the store.
            precision: the precision that the user requested for photos. If None, `recorded_precision` is used.
            recorded_precision: the precision in the existing index's manifest, if any. Both are ignored if the model
                reads stored regions, since the store's own precision then applies.
        """
        model.check_accepts(store.spec, store.folder)
        self._extraction = RerankerExtraction({}, model.device) if extraction is None else extraction
        super().__init__(collection, self._extraction.encoder(model))
        self._store = store
        extracted = self._extraction.origins
        self.reranker_origins = store.reranker_origins | extracted
        self._copied_data = RerankerData(
            {name: arrays for name, arrays in store.reranker_data.arrays.items() if name not in extracted}
        )

        self.fields = {image.id: image.fields_with_split for image in collection.images}
        used_names = {name for fields in self.fields.values() for name in fields}
        kinds = {**collection.kinds, "split": "text"}
        self.field_kinds = {name: kind for name, kind in kinds.items() if name in used_names}

        if model.reads_stored_regions:  # so only a reranker may need the photos
            self._feed = PhotoFeed(self._extraction.backbones, model.device)
            self.precision = precisions.recorded_precision(STORE, store.folder)
        else:
            self._feed = model.photo_feed(precision, recorded_precision, self._extraction.backbones)
            self.precision = precision_to_record(self._feed, precision, recorded_precision)

    @cached_property
    def image_items(self) -> list[Item]:
        return [self._item(image) for image in self.collection.images]

    def images(self, positions: Sequence[int] | None = None) -> Iterator[Entries]:
        images = self.collection.images
        if positions is not None:
            images = tuple(images[position] for position in positions)
        if self.model.reads_stored_regions and not self._extraction:  # an extraction with no extractors is false
            return self._from_features(images)
        return self._from_photos(images)

    def is_same_image(self, indexed: Item, offered: Item) -> bool:
        old = FeatureStamp.parse(indexed.stamp)
        new = FeatureStamp.parse(offered.stamp)
        if old is None or new is None:
            return indexed.file == offered.file
        return old.features_digest == new.features_digest

    def _from_features(self, images: tuple[CaptionedImage, ...]) -> Iterator[Entries]:
        remaining = iter(images)
        for encoding in encode_collection(self.model, self._store, replace(self.collection, images=images)):
            yield self._entries(list(itertools.islice(remaining, len(encoding))), encoding, RerankerData())

    def _from_photos(self, images: tuple[CaptionedImage, ...]) -> Iterator[Entries]:
        with progress("Encoding photos", len(images)) as advance:
            for entries in self._feed.sharded_map(self._encode_photos, images, partial(photo_path, self.collection)):
                yield entries
                advance(len(entries.items))

    @torch.no_grad()
    def _encode_photos(self, batch: PhotoBatch[CaptionedImage]) -> Entries:
        if batch.failures:
            error = next(iter(batch.failures.values()))
            if self._extraction:
                raise TernError(
                    f"A reranker's data is made from each photo. {error} "
                    "Prepare the store again with that data, and with the folder of its photos."
                )
            raise self._store.photo_error(error)
        if self.model.reads_stored_regions:
            encoding = encode_rows(ImageInputs(self.model, self._store), self._store.rows(batch.keys))
        else:
            encoding = self.model.encode_photos(batch.photos)
        return self._entries(batch.keys, encoding, self._extraction.extract(batch.photos, batch.keys))

    def _entries(self, images: list[CaptionedImage], encoding: Encoding, extracted: RerankerData) -> Entries:
        reranker_data = self._copied_data[self._store.rows(images)] | extracted | region_data(encoding)
        return Entries([self._item(image) for image in images], self.model.for_search(encoding), reranker_data)

    def _item(self, image: CaptionedImage) -> Item:
        rows = self._store.rows([image])
        other_inputs = []
        if not self.model.reads_stored_regions:
            other_inputs.append(photo_stamp(self.collection, image))
        if self._extraction:
            other_inputs.append(self._extraction.stamp(image))
        if self._extraction.keeps_regions:
            other_inputs.append(REGIONS)
        if self._copied_data.arrays:
            other_inputs.append(self._copied_data[rows].digest()[:16])
        stamp = FeatureStamp(self._store.rows_digest(rows)[:16], " ".join(other_inputs))
        # A store keeps only the first 64 bits of each photo's SHA-256.
        sha256 = None if self._store.digests is None else f"{self._store.digests[rows[0]]:016x}"
        return Item(image.id, image.file, str(stamp), fields=self.fields.get(image.id, {}), sha256=sha256)
