"""`tern index INDEX --model RUN --out NEW`: all that an index holds, encoded by another model.

The original stays in use meanwhile. Running the command again takes over its later changes, and encodes only those.
"""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from tern.backbones.feed import PhotoBatch, PhotoFeed
from tern.data.reranker_data import RerankerData
from tern.errors import TernError, abridge, counted
from tern.index.absent_edits import read_absent_edits, with_absent_edits
from tern.index.copying import at_one_moment, check_is_new, copy_photo, moved_path, remove_other_photos
from tern.index.draft import IndexDraft
from tern.index.format import INDEX, PHOTOS_FOLDER
from tern.index.gallery_update import caption_for_same_encoding
from tern.index.items import Entries, Item, photo_of
from tern.index.listing import Listing
from tern.index.manifest import Manifest, ModelRecord, read_manifest, read_manifest_if_any
from tern.index.segment_gallery import SegmentGallery
from tern.index.segments import SegmentList
from tern.index.source_checks import is_large_removal
from tern.index.sources.base import encode_caption_items
from tern.index.sources.photos import warn_of_skipped
from tern.index.version_1.captions import with_image_ids
from tern.io.files import flush_to_disk, locate_path
from tern.io.photo_files import stamp_of
from tern.models.dual_encoder import DualEncoder
from tern.rerank.regions import REGIONS, region_data
from tern.runtime.distributed import from_leader, is_leader
from tern.runtime.progress import progress

log = logging.getLogger(__name__)

_INHERITED_PHOTOS = f"{PHOTOS_FOLDER}/0"  # no change has that number, so none reuses the folder


class _PhotoToEncode(NamedTuple):
    image: Item
    path: Path


def reencode_index(listing: Listing, out: Path, model: DualEncoder, identity: ModelRecord) -> Manifest:
    """Every rank encodes its shard. Rank 0, which must hold the write lock of `out`, reads and writes the indexes."""
    if listing.options.regions or from_leader(lambda: REGIONS in read_manifest(listing.path).reranker_origins):
        model = model.with_regions()
    feed = model.photo_feed(listing.options.precision)
    with ExitStack() as stack:
        reencoding = _Reencoding(listing, out)
        photos = from_leader(lambda: reencoding.plan_images(model, identity, feed.precision, stack))
        unread: dict[str, str] = {}
        for entries in _encode(photos, model, feed, unread):
            if is_leader():
                reencoding.add_images(entries)
        for entries in encode_caption_items(model, from_leader(lambda: reencoding.plan_captions(unread))):
            if is_leader():
                reencoding.draft.captions.add(entries)
        return from_leader(lambda: reencoding.finish(feed.precision))


def check_can_reencode_into(index: Path, out: Path) -> None:
    """`out` must be new, unfinished, or unchanged since it was made from `index`."""
    manifest = read_manifest_if_any(out)
    if manifest is None or manifest.generation is None:
        return
    if manifest.reencoded != _reencoding_record(index, manifest.generation):
        check_is_new(out)


class _Reencoding:
    """Rank 0's part. Its public methods are called in their order here."""

    def __init__(self, listing: Listing, out: Path) -> None:
        self._index = listing.path
        self._options = listing.options
        self._out = out

    def plan_images(
        self, model: DualEncoder, identity: ModelRecord, precision: str, stack: ExitStack
    ) -> list[_PhotoToEncode]:
        original = read_manifest(self._index)
        self._origins = {name: origin for name, origin in original.reranker_origins.items() if name != REGIONS}
        if model.gives_regions:
            self._origins[REGIONS] = {}
        self.draft = IndexDraft(
            self._out,
            model,
            identity,
            self._options,
            stack,
            precision=precision,
            reranker_origins=self._origins,
            kinds=original.fields,
        )
        at_one_moment(self._index, self._read_original)
        self._text_fields = self._options.text_fields_among((), self._original)

        photo_folder = locate_path(self._original.photo_folder, self._index)
        if photo_folder is None and not all(image.is_added for image in self._image_items):
            raise TernError(
                f"{self._index} does not know its photos, so they cannot be encoded again. Index its source."
            )
        earlier = self.draft.manifest
        has_other_origin = precision != earlier.precision or self._origins != earlier.reranker_origins
        positions = self.draft.images.plan(
            self._image_items,
            is_unchanged=Item.__eq__,
            item_for_same_encoding=_image_for_same_encoding,
            skipped_images=(),
            reencode=has_other_origin,
        )
        if positions:
            log.info("Encoding photos in %s.", precision)
        images = [self._image_items[position] for position in positions]
        return [_PhotoToEncode(image, photo_of(image, self._out, photo_folder) or Path(image.id)) for image in images]

    def add_images(self, entries: Entries) -> None:
        """The rerankers' data does not depend on the model, so it is copied. Regions do, so they are new."""
        rows = np.array([self._row_of_id[image.id] for image in entries.items])
        copied = {name: self._images.reranker_arrays(name, rows) for name in self._origins if name != REGIONS}
        self.draft.images.add(replace(entries, reranker_data=RerankerData(copied) | region_data(entries.encoding)))

    def plan_captions(self, unread: dict[str, str]) -> list[Item]:
        """Returns the captions to encode, now that it is known which photos could be read."""
        warn_of_skipped(unread)
        has_unread_upload = any(image.is_added and image.id in unread for image in self._image_items)
        is_serious = has_unread_upload or is_large_removal(len(unread), len(self._image_items))
        if is_serious and not self._options.allow_removal:
            raise TernError(
                f"Of the {counted(len(self._image_items), 'photo')} in {self._index}, {len(unread):,} cannot be read: "
                f"{abridge(list(unread), 3)}. Mend that and run this again; it continues. Or give `allow_removal=True` "
                "to leave them out."
            )
        captions = list(SegmentGallery("captions", self._captions))
        positions = self.draft.captions.plan(
            captions, is_unchanged=Item.__eq__, item_for_same_encoding=caption_for_same_encoding, skipped_images=unread
        )
        return [captions[position] for position in positions]

    def finish(self, precision: str) -> Manifest:
        """The new manifest is the original's, but for what depends on the model or on the folder."""
        current = self.draft.manifest
        source = self._original.source
        if source is not None:
            path, images = (moved_path(recorded, self._index, self._out) for recorded in (source.path, source.images))
            source = replace(source, path=path, images=images, digest=None)
        manifest = replace(
            self._options.with_faiss_choices(self._original),
            version=current.version,
            generation=current.generation,
            model=current.model,
            model_sizes=current.model_sizes,
            precision=precision,
            default_precision=None,
            reranker_origins=self._origins,
            source=source,
            photo_folder=moved_path(self._original.photo_folder, self._index, self._out),
            text_fields=self._text_fields,
            reencoded=_reencoding_record(self._index, current.next_generation),
            images=current.images,
            captions=current.captions,
        )
        manifest = self.draft.commit(with_absent_edits(self._out, manifest, self._absent_edits))
        remove_other_photos(self._out, [str(image.file) for image in self._image_items if image.is_copied])
        if read_manifest(self._index).state != self._original.state:
            log.warning("%s has changed meanwhile. Run this again to take over those changes.", self._index)
        return manifest

    def _read_original(self) -> None:
        """Open its segments, which outlast its changes, and copy its own photos, which do not. No model is needed."""
        self._original = original = read_manifest(self._index)
        with INDEX.opening(self._index, RuntimeError):  # FAISS raises RuntimeError for a damaged file
            self._images = SegmentList.open(self._index, "images", original, has_tokens=False)
            captions = SegmentList.open(self._index, "captions", original, has_tokens=False)
        self._captions = with_image_ids(captions, self._images, original)
        self._absent_edits = read_absent_edits(self._index, original)
        self._image_items = [self._with_own_photo(image) for image in SegmentGallery("images", self._images)]
        rows = self._images.live_rows.tolist()
        self._row_of_id = {image.id: row for image, row in zip(self._image_items, rows, strict=True)}

    def _with_own_photo(self, image: Item) -> Item:
        """The copy's name is the same in each run of the command, for as long as the photo is."""
        if not image.is_copied:
            return image
        photo = self._index / str(image.file)
        version = stamp_of(photo.stat()) if photo.exists() else "missing"
        name = hashlib.sha256(f"{image.file} {version}".encode()).hexdigest()[:24]
        file = f"{_INHERITED_PHOTOS}/{name}{photo.suffix}"
        copy = self._out / file
        if version == "missing" or not copy.exists() or copy.stat().st_size != photo.stat().st_size:
            copy_photo(self._index, self._original, str(image.file), copy)
            if copy.exists():
                flush_to_disk(copy)
        return image._replace(file=file)


def _encode(
    photos: Sequence[_PhotoToEncode], model: DualEncoder, feed: PhotoFeed, unread: dict[str, str]
) -> Iterator[Entries]:
    """`unread` gets the error of each photo that cannot be read, by its id."""

    @torch.no_grad()
    def encode_batch(batch: PhotoBatch[int]) -> tuple[Entries | None, dict[str, str]]:
        errors = {photos[key].image.id: str(error).rstrip(".") for key, error in batch.failures.items()}
        if not batch.keys:
            return None, errors
        images = [photos[key].image for key in batch.keys]
        return Entries(images, model.for_search(model.encode_photos(batch.photos))), errors

    with progress("Encoding photos", len(photos)) as advance:
        for entries, errors in feed.sharded_map(encode_batch, range(len(photos)), lambda key: photos[key].path):
            unread |= errors
            advance(len(errors))
            if entries is not None:
                yield entries
                advance(len(entries.items))


def _image_for_same_encoding(indexed: Item, offered: Item) -> Item | None:
    is_same_photo = (indexed.file, indexed.stamp, indexed.sha256) == (offered.file, offered.stamp, offered.sha256)
    return offered if is_same_photo else None


def _reencoding_record(index: Path, generation: int) -> dict[str, str | int]:
    return {"from": str(index.resolve()), "generation": generation}
