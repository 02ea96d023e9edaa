"""What goes into an index, encoded batch by batch: photos, a store, or exported embeddings."""

import hashlib
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tern.backbones.feed import Fed, PhotoFeed
from tern.data.catalogue import PHOTO_KINDS, photo_fields
from tern.data.collection import CaptionedImage, Collection
from tern.data.embeddings import EmbeddingsFile, open_embeddings
from tern.data.field_roles import with_default_roles
from tern.data.graphs import Graphs
from tern.data.photos import photo_path, photo_stamp
from tern.data.precision import recorded_precision
from tern.data.store import STORE, Store
from tern.errors import TernError, abridge
from tern.index.gallery import Entries, Item
from tern.index.listing import Listing
from tern.io.packed import open_bytes
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.inference import encode_captions, encode_rows, encode_store
from tern.models.inputs import ImageInputs, missing_photo
from tern.rerank.builder import GraphSource
from tern.runtime.progress import progress

log = logging.getLogger(__name__)


class Source:
    """A subclass sets the first two, and writes `image_items` and `images`. `places` count in the lists of items."""

    collection: Collection
    model: DualEncoder
    graph_origin: dict[str, Any] | None = None  # what makes the images' graphs, if they have any
    precision: str | None = None  # in which its photos were or will be encoded, if that is known
    kinds: Mapping[str, str] = {}  # of its fields
    fields: Mapping[str, dict[str, Any]] = {}  # by image id
    unread: Mapping[str, str] = {}  # why each image that `images` has left out could not be read

    @cached_property
    def image_items(self) -> list[Item]:
        """As far as they are known without reading a photo."""
        raise NotImplementedError

    def images(self, places: Sequence[int] | None = None) -> Iterator[Entries]:
        raise NotImplementedError

    def is_current(self, held: Item, offered: Item) -> bool:
        """Whether the index's row is just what this source would give."""
        return held == offered

    def renewed(self, held: Item, offered: Item) -> Item | None:
        """`offered`, if the encoding of the index's row is still right for it."""
        return offered if held.stamp and held.stamp == offered.stamp else None

    def is_same_image(self, held: Item, offered: Item) -> bool:
        """Whether two items of one id show the same, though the source has moved. tern 0.1 stamped only photos."""
        return held.stamp == offered.stamp if held.stamp else held.file == offered.file

    @cached_property
    def caption_items(self) -> list[Item]:
        return [
            Item(own_id, image.file, text=text, image=image.id, fields=self.fields.get(image.id, {}))
            for image in self.collection.images
            for own_id, text in zip(image.caption_ids, image.captions, strict=True)
        ]

    def captions(self, places: Sequence[int] | None = None) -> Iterator[Entries]:
        items = self.caption_items if places is None else [self.caption_items[place] for place in places]
        remaining = iter(items)
        for encoding in encode_captions(self.model, [str(item.text) for item in items]):
            yield Entries(list(itertools.islice(remaining, len(encoding))), self.model.for_search(encoding))


def open_source(
    listing: Listing,
    model: DualEncoder,
    model_hash: str,
    *,
    graphs: bool,
    earlier: dict[str, Any] | None,
    recorded: str | None,
) -> Source:
    """A store's own graphs are kept unless true boxes replace them.

    `earlier` is the origin of the graphs that the index has, which new photos' graphs must match. `recorded` is its
    precision, which they keep unless the options name another.
    """
    path, boxes, table = listing.path, listing.options.boxes, listing.catalogue
    asked = listing.options.precision
    if asked and (listing.kind == "embeddings" or (listing.kind == "store" and model.reads_stored_regions)):
        raise TernError(f"The photos of {path} are encoded already, so --precision has no effect. Leave it out.")
    if listing.kind == "store":
        store = Store(path)
        anew = boxes or (graphs and store.graphs is None)
        graph_source = GraphSource(store.collection, boxes, model.device) if anew else None
        collection = with_default_roles(store.collection, model.run.roles if model.run else {})
        return StoreSource(store, collection, model, graph_source, asked, recorded)
    if listing.kind == "embeddings":
        if graphs:
            raise TernError(f"Graphs are made from photos, and {path} holds only vectors. Index the store or photos.")
        return _EmbeddingsSource(open_embeddings(path), model, model_hash)
    files = (CaptionedImage(id=file, file=file) for file in listing.stamps)
    photos = table.collection if table else Collection(images=tuple(files), photo_folder=path)
    graph_source = GraphSource(photos, boxes, model.device, earlier) if graphs else None
    source = PhotosSource(photos, model, graph_source, listing.stamps, asked, recorded, describes_files=table is None)
    if table:
        source.fields, source.kinds = table.fields, table.kinds
    return source


def encode_photos(collection: Collection, model: DualEncoder) -> Iterator[Entries]:
    """Unreadable photos are skipped, with a warning."""
    stamps = {own.id: photo_stamp(collection, own) for own in collection.images}
    source = PhotosSource(collection, model, None, stamps)
    yield from source.images()
    source.report_unread()


def _to_record(feed: PhotoFeed, asked: str | None, recorded: str | None) -> str:
    """An index keeps its precision on record, also through an update on a device that lacks it."""
    return recorded if recorded and not asked else feed.precision


class StoreSource(Source):
    def __init__(
        self,
        store: Store,
        collection: Collection,
        model: DualEncoder,
        graphs: GraphSource | None = None,
        precision: str | None = "fp32",
        recorded: str | None = None,
    ) -> None:
        model.check_accepts(store.spec, store.folder)
        self.store, self.collection, self.model, self.graph_source = store, collection, model, graphs
        self.graph_origin = graphs.origin if graphs else store.graph_origin
        self.fields = {image.id: dict(image.fields) for image in collection.images}
        for image in collection.images:
            if image.split:
                self.fields[image.id]["split"] = image.split
        names = {name for fields in self.fields.values() for name in fields}
        self.kinds = {name: kind for name, kind in {**collection.kinds, "split": "text"}.items() if name in names}
        others = graphs.backbones if graphs else []
        if model.reads_stored_regions:  # so only their graphs may need the photos
            self.feed, self.precision = PhotoFeed(others, model.device), recorded_precision(STORE, store.folder)
        else:
            self.feed = model.photo_feed(precision, recorded, others)
            self.precision = _to_record(self.feed, precision, recorded)

    @cached_property
    def image_items(self) -> list[Item]:
        return list(map(self._item, self.collection.images))

    def images(self, places: Sequence[int] | None = None) -> Iterator[Entries]:
        images = self.collection.images if places is None else tuple(self.collection.images[n] for n in places)
        if self.feed.backbones:
            with progress("Encoding photos", len(images)) as advance:
                for entries in self.feed.sharded_map(self._encode, images, partial(photo_path, self.collection)):
                    yield entries
                    advance(len(entries.items))
            return
        remaining = iter(images)
        for encoding in encode_store(self.model, self.store, replace(self.collection, images=images)):
            yield self._entries(list(itertools.islice(remaining, len(encoding))), encoding, None)

    def is_same_image(self, held: Item, offered: Item) -> bool:
        return held.stamp.split()[0] == str(offered.stamp).split()[0] if held.stamp else held.file == offered.file

    def _item(self, image: CaptionedImage) -> Item:
        rows, store = self.store.rows([image]), self.store
        parts = [f"{store.rows_digest(rows):.16}"]
        if not self.model.reads_stored_regions:
            parts.append(photo_stamp(self.collection, image))
        if self.graph_source:
            parts.append(self.graph_source.stamp(image))
        elif store.graphs:
            graph = b"".join(own.tobytes() for own in store.graphs[rows].files().values())
            parts.append(f"{hashlib.sha256(graph).hexdigest():.16}")
        sha256 = None if store.digests is None else f"{store.digests[rows[0]]:016x}"
        return Item(image.id, image.file, " ".join(parts), fields=self.fields.get(image.id, {}), sha256=sha256)

    @torch.no_grad()
    def _encode(self, batch: Fed[CaptionedImage]) -> Entries:
        for error in batch.failures.values():
            if self.graph_source:
                raise TernError(f"Graphs need each photo. {error} Run `tern prepare --graphs` with --images.")
            raise missing_photo(error)
        if self.model.reads_stored_regions:
            encoding = encode_rows(ImageInputs(self.model, self.store), self.store.rows(batch.keys))
        else:
            encoding = self.model.encode_photos(batch.photos)
        graphs = self.graph_source(batch.keys, batch.photos) if self.graph_source else None
        return self._entries(batch.keys, encoding, graphs)

    def _entries(self, images: list[CaptionedImage], encoding: Encoding, graphs: Graphs | None) -> Entries:
        if graphs is None and self.store.graphs:
            graphs = self.store.graphs[self.store.rows(images)]
        return Entries(list(map(self._item, images)), self.model.for_search(encoding), graphs)


class _EmbeddingsSource(Source):
    def __init__(self, file: EmbeddingsFile, model: DualEncoder, model_hash: str) -> None:
        if model.scorer.uses_tokens:
            raise TernError(
                f"TERAN searches by regions, so it cannot index {file.path}. Index the store or the photos."
            )
        for kind in ("image", "caption"):
            if (kind == "image" or file.holds(kind)) and (width := file.shape(kind)[1]) != model.width:
                raise TernError(
                    f"{file.path} has vectors of width {width}, but the model's have {model.width}. "
                    "Give the model that made them with --model, and any --dimensions that they were exported with."
                )
        if (own := file.setting("model_sha256")) not in (None, model_hash):
            raise TernError(f"{file.path} was exported by the model {own!s:.12}, not by this one, {model_hash:.12}.")
        self.file, self.model, self.collection = file, model, Collection(images=())

    @cached_property
    def image_items(self) -> list[Item]:
        return self._items("image")

    @cached_property
    def caption_items(self) -> list[Item]:
        return self._items("caption") if self.file.holds("caption") else []

    def images(self, places: Sequence[int] | None = None) -> Iterator[Entries]:
        return self._entries("image", self.image_items, places)

    def captions(self, places: Sequence[int] | None = None) -> Iterator[Entries]:
        return self._entries("caption", self.caption_items, places)

    def _items(self, kind: str) -> list[Item]:
        pairs = (pair for block in self.file.unit_blocks(kind) for pair in zip(*block, strict=True))
        return [Item(own, stamp=f"{hashlib.sha256(vector.astype('f2')).hexdigest():.16}") for own, vector in pairs]

    def _entries(self, kind: str, items: list[Item], places: Sequence[int] | None) -> Iterator[Entries]:
        wanted, start = np.isin(np.arange(len(items)), range(len(items)) if places is None else places), 0
        with progress(f"Reading {kind}s", len(items)) as advance:
            for _, vectors in self.file.unit_blocks(kind) if wanted.any() else ():
                if len(rows := np.flatnonzero(wanted[start : start + len(vectors)])):
                    yield Entries(
                        [items[start + row] for row in rows], Encoding(torch.from_numpy(vectors[rows]).float())
                    )
                start += len(vectors)
                advance(len(vectors))


class PhotosSource(Source):
    """`stamps` were taken before any photo is read: one that changes in between is then encoded again next time.

    With `describes_files`, a photo's fields are those of its file.
    """

    def __init__(
        self,
        collection: Collection,
        model: DualEncoder,
        graphs: GraphSource | None,
        stamps: Mapping[str, str],
        precision: str | None = "fp32",
        recorded: str | None = None,
        *,
        describes_files: bool = False,
    ) -> None:
        model.check_reads_photos()
        self.collection, self.model, self.stamps, self.describes_files = collection, model, stamps, describes_files
        self.graph_source, self.graph_origin = graphs, graphs.origin if graphs else None
        self.kinds = PHOTO_KINDS if describes_files else {}
        self.feed = model.photo_feed(precision, recorded, graphs.backbones if graphs else [])
        self.precision = _to_record(self.feed, precision, recorded)

    @cached_property
    def image_items(self) -> list[Item]:
        def stamp(image: CaptionedImage) -> str:
            return " ".join([self.stamps[image.id], *([self.graph_source.stamp(image)] if self.graph_source else [])])

        return [Item(p.id, p.file, stamp(p), fields=self.fields.get(p.id, {})) for p in self.collection.images]

    def is_current(self, held: Item, offered: Item) -> bool:
        has_fields = bool(held.sha256) if self.describes_files else held.fields == offered.fields
        return has_fields and (held.file, held.stamp) == (offered.file, offered.stamp)

    def renewed(self, held: Item, offered: Item) -> Item | None:
        """A copy has another time, so the bytes decide. A stamp's last word is that of its graph, if it has one."""
        old, new = str(held.stamp).split(), str(offered.stamp).split()
        if (held.file, held.stamp) == (offered.file, offered.stamp):
            return self._completed(offered, held.sha256) or offered
        may_be_equal = held.sha256 and old[0] == new[0] and old[2:][-1:] == new[2:][-1:]
        return own if may_be_equal and (own := self._completed(offered)) and own.sha256 == held.sha256 else None

    def is_same_image(self, held: Item, offered: Item) -> bool:
        if held.sha256:
            return bool(own := self._completed(offered)) and own is not None and own.sha256 == held.sha256
        return str(held.stamp).split()[0] == str(offered.stamp).split()[0]  # tern 0.1 kept only the size and time

    def images(self, places: Sequence[int] | None = None) -> Iterator[Entries]:
        places = range(len(self.collection)) if places is None else places
        self.unread = unread = dict[str, str]()
        if places:
            log.info("Encoding photos in %s.", self.feed.precision)
        with progress("Encoding photos", len(places)) as advance:
            for entries, reasons in self.feed.sharded_map(self._encode, places, self._photo, hashed=True):
                unread |= reasons
                yield from entries
                advance(sum(len(own.items) for own in entries) + len(reasons))
        if len(unread) == len(self.collection):
            raise TernError(f"None of the photos could be read: {abridge([*unread.values()])}.")

    def report_unread(self) -> None:
        for reason in self.unread.values():
            log.warning("Skipped: %s.", reason)

    def _completed(self, item: Item, sha256: str | None = None) -> Item | None:
        """With what only the file can tell. None if that cannot be read."""
        path = Path(self.collection.photo_folder or "", item.file or "")
        try:
            if sha256 is None:
                with open_bytes(path) as stream:
                    sha256 = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
            item = item._replace(sha256=sha256[:32])
            return item._replace(fields=photo_fields(path, str(item.file))) if self.describes_files else item
        except (OSError, TernError):
            return None

    def _photo(self, place: int) -> Path:
        return photo_path(self.collection, self.collection.images[place])

    @torch.no_grad()
    def _encode(self, batch: Fed[int]) -> tuple[list[Entries], dict[str, str]]:
        """Also returns why the photos that are left out could not be read, by id."""
        images, offered = self.collection.images, [self.image_items[place] for place in batch.keys]
        reasons = {images[place].id: str(error).rstrip(".") for place, error in batch.failures.items()}
        if not offered:
            return [], reasons
        encoding = self.model.encode_photos(batch.photos)  # a GPU works on this while the headers are read
        items = [self._completed(item, sha256) or item for item, sha256 in zip(offered, batch.digests, strict=True)]
        graphs = self.graph_source([images[n] for n in batch.keys], batch.photos) if self.graph_source else None
        return [Entries(items, self.model.for_search(encoding), graphs)], reasons
