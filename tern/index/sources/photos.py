"""Indexes photos from their files: those in a folder, or those that a table lists."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch

from tern.backbones.feed import PhotoBatch
from tern.data.catalogue import photo_fields
from tern.data.collection import Collection
from tern.data.digests import photo_sha256
from tern.data.photos import photo_path, photo_stamp
from tern.errors import TernError, abridge
from tern.index.items import SHA256_DIGITS, Entries, Item
from tern.index.sources.base import IndexSource, precision_to_record
from tern.index.stamps import PhotoStamp, photo_stamp_text
from tern.io.photo_metadata import PHOTO_KINDS
from tern.models.dual_encoder import DualEncoder
from tern.rerank.extraction import RerankerExtraction
from tern.rerank.regions import region_data
from tern.runtime.progress import progress

log = logging.getLogger(__name__)


def encode_photos(collection: Collection, model: DualEncoder) -> Iterator[Entries]:
    """Encode all photos of a collection, for an export. Unreadable ones are skipped, with a warning."""
    file_stamps = {image.id: photo_stamp(collection, image) for image in collection.images}
    source = PhotoFilesSource(collection, model, file_stamps)
    yield from source.images()
    warn_of_skipped(source.unread)


def warn_of_skipped(unread: Mapping[str, str]) -> None:
    for reason in unread.values():
        log.warning("Skipped: %s.", reason)


class PhotoFilesSource(IndexSource):
    """Decodes and encodes each photo. One that cannot be read is left out, and named in `unread`."""

    def __init__(
        self,
        collection: Collection,
        model: DualEncoder,
        file_stamps: Mapping[str, str],
        *,
        extraction: RerankerExtraction | None = None,
        precision: str | None = "fp32",
        recorded_precision: str | None = None,
        fields_from_files: bool = False,
    ) -> None:
        """
        Args:
            file_stamps: each photo's size and modification time, by id. They are taken before any photo is read, so a
                photo that changes in between is encoded again by the next update.
            extraction: makes the rerankers' data for each photo.
            precision: the precision that the user requested. If None, `recorded_precision` is used.
            recorded_precision: the precision in the existing index's manifest, if any.
            fields_from_files: give each photo its folder, size and date as fields.
        """
        model.check_reads_photos()
        self._extraction = RerankerExtraction({}, model.device) if extraction is None else extraction
        super().__init__(collection, self._extraction.encoder(model))
        self._file_stamps = file_stamps
        self._fields_from_files = fields_from_files
        self._feed = model.photo_feed(precision, recorded_precision, self._extraction.backbones)
        self.precision = precision_to_record(self._feed, precision, recorded_precision)
        self.reranker_origins = self._extraction.origins
        if fields_from_files:
            self.field_kinds = PHOTO_KINDS

    @cached_property
    def image_items(self) -> list[Item]:
        items = []
        for image in self.collection.images:
            reranker_digest = self._extraction.fingerprint(image) if self.reranker_origins else None
            stamp = photo_stamp_text(self._file_stamps[image.id], reranker_digest)
            items.append(Item(image.id, image.file, stamp, fields=self.fields.get(image.id, {})))
        return items

    def images(self, positions: Sequence[int] | None = None) -> Iterator[Entries]:
        if positions is None:
            positions = range(len(self.collection))
        self.unread = {}
        if positions:
            log.info("Encoding photos in %s.", self._feed.precision)
        with progress("Encoding photos", len(positions)) as advance:
            for entries, unread in self._feed.sharded_map(self._encode, positions, self._photo_path, hashed=True):
                self.unread |= unread
                advance(len(unread))
                if entries is not None:
                    yield entries
                    advance(len(entries.items))
        if len(self.unread) == len(self.collection):
            raise TernError(f"None of the photos could be read: {abridge(list(self.unread.values()))}.")

    def is_unchanged(self, indexed: Item, offered: Item) -> bool:
        if indexed.file != offered.file or indexed.stamp != offered.stamp:
            return False
        if self._fields_from_files:
            return bool(indexed.sha256)  # the fields are read from the file together with the hash
        return indexed.fields == offered.fields

    def item_for_same_encoding(self, indexed: Item, offered: Item) -> Item | None:
        if indexed.file == offered.file and indexed.stamp == offered.stamp:
            return self._with_file_details(offered, indexed.sha256) or offered
        # Copying a photo changes its modification time, so compare the hashes of the contents.
        old = PhotoStamp.parse(indexed.stamp)
        new = PhotoStamp.parse(offered.stamp)
        if old is None or new is None:
            return None
        if indexed.sha256 is None:  # so its size and time of modification must do
            is_same_file = indexed.file == offered.file and old == new
            return (self._with_file_details(offered) or offered) if is_same_file else None
        if old.size != new.size or old.reranker_digest != new.reranker_digest:
            return None
        item = self._with_file_details(offered)
        return item if item is not None and item.sha256 == indexed.sha256 else None

    def is_same_image(self, indexed: Item, offered: Item) -> bool:
        if indexed.sha256:
            item = self._with_file_details(offered)
            return item is not None and item.sha256 == indexed.sha256
        old = PhotoStamp.parse(indexed.stamp)
        new = PhotoStamp.parse(offered.stamp)
        return old is not None and new is not None and old.size == new.size

    def _with_file_details(self, item: Item, sha256: str | None = None) -> Item | None:
        """The item with its photo's hash, and any fields from its header. None if the file cannot be read."""
        path = Path(self.collection.photo_folder or "", item.file or "")
        sha256 = sha256 or photo_sha256(path)
        if sha256 is None:
            return None
        item = item._replace(sha256=sha256[:SHA256_DIGITS])
        if not self._fields_from_files:
            return item
        try:
            return item._replace(fields=photo_fields(path, str(item.file)))
        except (OSError, TernError):
            return None

    def _photo_path(self, position: int) -> Path:
        return photo_path(self.collection, self.collection.images[position])

    @torch.no_grad()
    def _encode(self, batch: PhotoBatch[int]) -> tuple[Entries | None, dict[str, str]]:
        """Returns the entries of the readable photos, if any, and the error of each unreadable photo by id."""
        images = self.collection.images
        unread = {images[position].id: str(error).rstrip(".") for position, error in batch.failures.items()}
        if not batch.keys:
            return None, unread
        encoding = self.model.encode_photos(batch.photos)  # a GPU works on this while the headers are read
        items = []
        for position, sha256 in zip(batch.keys, batch.digests, strict=True):
            offered = self.image_items[position]
            items.append(self._with_file_details(offered, sha256) or offered)
        reranker_data = self._extraction.extract(batch.photos, [images[position] for position in batch.keys])
        return Entries(items, self.model.for_search(encoding), reranker_data | region_data(encoding)), unread
