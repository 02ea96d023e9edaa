"""What goes into an index, encoded batch by batch: photos, a store, or exported embeddings."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from tern.backbones.image import Photos
from tern.data.collection import CaptionedImage, Collection
from tern.data.embeddings import EmbeddingsFile, open_embeddings
from tern.data.graphs import Graphs
from tern.data.photos import photo_stamp, read_photos, survey_photos
from tern.data.store import STORE, Store
from tern.errors import TernError, abridge
from tern.index.gallery import Entries, Gallery, Item
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.inference import encode_captions, encode_store
from tern.rerank.builder import GraphSource
from tern.runtime.batching import batches_of
from tern.runtime.distributed import from_leader, sharded_map
from tern.runtime.progress import progress

log = logging.getLogger(__name__)


class Source(Protocol):
    photo_folder: Path | None
    graph_origin: dict[str, Any] | None  # what makes the images' graphs, if they have any

    def images(self, earlier: Sequence[Gallery]) -> Iterator[Entries]:
        """The encoded images. Rows may be copied from `earlier` galleries of this model, which the first rank has."""

    def captions(self) -> Iterator[Entries]: ...


def open_source(
    path: Path, model: DualEncoder, model_hash: str, *, graphs: bool, boxes: Path | None, earlier: dict[str, Any] | None
) -> Source:
    """The source at `path`, whichever kind it is. A store's own graphs are kept unless true `boxes` replace them.

    `earlier` is the origin of the graphs that the index has, which new photos' graphs must match.
    """
    if STORE.holds(path):
        store = Store(path)
        anew = boxes or (graphs and store.graphs is None)
        graph_source = GraphSource(store.collection, boxes, model.device) if anew else None
        return StoreSource(store, store.collection, model, graph_source)
    if path.is_file():
        if graphs:
            raise TernError(f"Graphs are made from photos, and {path} holds only vectors. Index the store or photos.")
        return _EmbeddingsSource(open_embeddings(path), model, model_hash)
    if path.is_dir():
        photos = survey_photos(path).after_warnings()
        return _PhotosSource(photos, model, GraphSource(photos, boxes, model.device, earlier) if graphs else None)
    raise TernError(f"{path} does not exist. Give a folder of photos, a store or an exported .npz file.")


class StoreSource:
    def __init__(
        self, store: Store, collection: Collection, model: DualEncoder, graphs: GraphSource | None = None
    ) -> None:
        model.check_accepts(store.spec, store.folder)
        self.store, self.collection, self.model = store, collection, model
        self.photo_folder, self.graph_source = collection.photo_folder, graphs
        self.graph_origin = graphs.origin if graphs else store.graph_origin

    def images(self, earlier: Sequence[Gallery]) -> Iterator[Entries]:
        remaining = iter(self.collection.images)
        for encoding in encode_store(self.model, self.store, self.collection):
            images = list(itertools.islice(remaining, len(encoding)))
            items = [Item(image.id, image.file) for image in images]
            yield Entries(items, self.model.for_search(encoding), self._graphs(images))

    def _graphs(self, images: list[CaptionedImage]) -> Graphs | None:
        if (source := self.graph_source) is None:
            return self.store.graphs[self.store.rows(images)] if self.store.graphs else None

        def build(images: list[CaptionedImage]) -> Graphs:
            photos, failures = read_photos(self.collection, images)
            for failure in failures.values():
                raise TernError(f"Graphs need each photo. {failure.reason} Run `tern prepare --graphs` with --images.")
            return source(images, Photos(list(photos.values())))

        return Graphs.cat(list(sharded_map(build, batches_of(images, 8))))

    def captions(self) -> Iterator[Entries]:
        items = (
            Item(caption_id, image.file, text=text)
            for image in self.collection.images
            for caption_id, text in zip(image.caption_ids, image.captions, strict=True)
        )
        for encoding in encode_captions(self.model, self.collection.captions):
            yield Entries(list(itertools.islice(items, len(encoding))), self.model.for_search(encoding))


class _EmbeddingsSource:
    photo_folder: Path | None = None
    graph_origin: dict[str, Any] | None = None

    def __init__(self, file: EmbeddingsFile, model: DualEncoder, model_hash: str) -> None:
        if model.scorer.uses_tokens:
            raise TernError(
                f"TERAN searches by regions, which {file.path} does not hold. Index the store or the photos."
            )
        for kind in ("image", "caption"):
            if (kind == "image" or file.holds(kind)) and (width := file.shape(kind)[1]) != model.width:
                raise TernError(
                    f"{file.path} has vectors of width {width}, but the model's have {model.width}. "
                    "Give the model that made them with --model."
                )
        if (own := file.setting("model_sha256")) not in (None, model_hash):
            raise TernError(f"{file.path} was exported by the model {own!s:.12}, not by this one, {model_hash:.12}.")
        self.file = file

    def images(self, earlier: Sequence[Gallery]) -> Iterator[Entries]:
        return self._entries("image")

    def captions(self) -> Iterator[Entries]:
        return self._entries("caption") if self.file.holds("caption") else iter(())

    def _entries(self, kind: str) -> Iterator[Entries]:
        for ids, vectors in self.file.unit_blocks(kind):
            yield Entries([Item(item_id) for item_id in ids], Encoding(torch.from_numpy(vectors).float()))


class _PhotosSource:
    def __init__(self, photos: Collection, model: DualEncoder, graphs: GraphSource | None) -> None:
        self.photos, self.model, self.photo_folder = photos, model, photos.photo_folder
        self.graph_source, self.graph_origin = graphs, graphs.origin if graphs else None
        model.check_reads_photos()

    def images(self, earlier: Sequence[Gallery]) -> Iterator[Entries]:
        # Stamped before they are read: a photo that changes in between is then encoded again next time.
        items = from_leader(lambda: [Item(p.id, p.file, self._stamp(p)) for p in self.photos.images])
        wanted = set(items)
        for gallery in earlier:
            yield from _reused(gallery, wanted)
        places = from_leader(lambda: [place for place, item in enumerate(items) if item in wanted])
        if len(places) < len(items):
            log.info("Kept %d unchanged photos; %d are new or changed.", len(items) - len(places), len(places))
        skipped: list[str] = []
        batches, encode = batches_of(places, 8), partial(self._encode, items)
        with progress("Encoding photos", len(places)) as advance:
            for batch, (entries, reasons) in zip(batches, sharded_map(encode, batches), strict=True):
                skipped += reasons
                yield from entries
                advance(len(batch))
        if len(skipped) == len(items):
            raise TernError(f"None of the photos could be read: {abridge(skipped)}.")
        for reason in skipped:
            log.warning("Skipped: %s.", reason)

    def captions(self) -> Iterator[Entries]:
        return iter(())

    def _stamp(self, image: CaptionedImage) -> str:
        stamp = photo_stamp(self.photos, image)
        return f"{stamp} {self.graph_source.stamp(image)}" if self.graph_source else stamp

    @torch.no_grad()
    def _encode(self, items: list[Item], places: list[int]) -> tuple[list[Entries], list[str]]:
        """Encode the photos in these places. Also returns why those that are left out could not be read."""
        item_of = {self.photos.images[place]: items[place] for place in places}
        decoded, failures = read_photos(self.photos, list(item_of))
        reasons, photos = [failure.reason.rstrip(".") for failure in failures.values()], Photos(list(decoded.values()))
        if not decoded:
            return [], reasons
        encoding = self.model.for_search(self.model.encode_photos(photos))
        graphs = self.graph_source(list(decoded), photos) if self.graph_source else None
        return [Entries([item_of[image] for image in decoded], encoding, graphs)], reasons


def _reused(gallery: Gallery, wanted: set[Item]) -> Iterator[Entries]:
    """Yield the gallery's rows whose photos are in `wanted`, unchanged, and remove those photos from `wanted`."""
    for rows in batches_of(np.arange(len(gallery)), 1024):
        found = {item: row for row, item in zip(rows, gallery.items(rows), strict=True) if item in wanted}
        if found:
            wanted.difference_update(found)
            yield gallery.entries(np.array(list(found.values())))
        gallery.release()
