"""What goes into an index, encoded batch by batch: photos, a store, or exported embeddings."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F

from tern.batching import batches_of
from tern.data.batches import ImageBatch
from tern.data.collection import CaptionedImage, Collection
from tern.data.graphs import Graphs
from tern.data.photos import photo_collection
from tern.data.regions import Regions, RegionSource, Unreadable
from tern.data.store import STORE, Store
from tern.distributed import from_leader, sharded_map
from tern.errors import TernError, abridge
from tern.evaluation.embeddings import EmbeddingsFile
from tern.graphs.builder import GraphSource, WithGraphs
from tern.index.gallery import Entries, Gallery, Item
from tern.models.dual_encoder import DualEncoder
from tern.models.inference import encode_captions, encode_store
from tern.models.scoring import Encoding
from tern.progress import progress
from tern.regions.extractor import PhotoSource
from tern.retriever import photo_extractor

log = logging.getLogger(__name__)


class Source(Protocol):
    photo_folder: Path | None
    graph_origin: dict[str, Any] | None  # what makes the images' graphs, if they have any

    def images(self, earlier: Sequence[Gallery]) -> Iterator[Entries]:
        """`earlier` holds images that the same model has encoded before; only the first rank has them."""

    def captions(self) -> Iterator[Entries]: ...


def open_source(path: Path, model: DualEncoder, model_hash: str, *, graphs: bool, boxes: Path | None) -> Source:
    """A store's own graphs are kept unless true `boxes` replace them."""
    if STORE.holds(path):
        store = Store(path)
        anew = boxes or (graphs and store.graphs is None)
        graph_source = GraphSource(store.collection, boxes, model.device) if anew else None
        return StoreSource(store, store.collection, model, graph_source)
    if path.is_file():
        if graphs:
            raise TernError(f"Graphs are made from photos, and {path} holds only vectors. Index the store or photos.")
        return _EmbeddingsSource(EmbeddingsFile(path), model, model_hash)
    if path.is_dir():
        photos = photo_collection(path)
        return _PhotosSource(photos, model, GraphSource(photos, boxes, model.device) if graphs else None)
    raise TernError(f"{path} does not exist. Give a folder of photos, a store or an exported .npz file.")


def for_search(encoding: Encoding, model: DualEncoder) -> Encoding:
    """On the CPU, with the single vectors that make a good shortlist.

    A TERAN trains its position-0 vector only if it distils; otherwise its words or regions are averaged.
    """
    encoding = encoding.to(torch.device("cpu"))
    if encoding.tokens is None or model.config.trains_vector:
        return encoding
    return Encoding(F.normalize(encoding.tokens.sum(), dim=1), encoding.tokens)


class StoreSource:
    def __init__(
        self, store: Store, collection: Collection, model: DualEncoder, graphs: GraphSource | None = None
    ) -> None:
        model.check_accepts(store.spec, store.folder)
        self.store, self.collection, self.model = store, collection, model
        self.photo_folder, self.graph_source = collection.photo_folder, graphs
        self.graph_origin = graphs.origin if graphs else store.graph_origin

    def images(self, earlier: Sequence[Gallery]) -> Iterator[Entries]:
        store, remaining = self.store, iter(self.collection.images)
        for encoding in encode_store(self.model, store, self.collection):
            images = list(itertools.islice(remaining, len(encoding)))
            items, rows = [Item(image.id, image.file) for image in images], store.rows(images)
            boxes = None if store.boxes is None else store.boxes[store.region_rows(rows)]
            yield Entries(items, for_search(encoding, self.model), boxes, self._graphs(images))

    def _graphs(self, images: list[CaptionedImage]) -> Graphs | None:
        if self.graph_source is None:
            return self.store.graphs[self.store.rows(images)] if self.store.graphs else None
        graphs = []
        for graph in itertools.chain.from_iterable(sharded_map(self.graph_source.read, batches_of(images, 8))):
            if isinstance(graph, Unreadable):
                raise TernError(f"Graphs need each photo. {graph.reason} Run `tern prepare --graphs` with --images.")
            graphs.append(graph)
        return Graphs.cat(graphs)

    def captions(self) -> Iterator[Entries]:
        items = (
            Item(caption_id, image.file, text=text)
            for image in self.collection.images
            for caption_id, text in zip(image.caption_ids, image.captions, strict=True)
        )
        for encoding in encode_captions(self.model, self.collection.captions):
            yield Entries(list(itertools.islice(items, len(encoding))), for_search(encoding, self.model))


class _EmbeddingsSource:
    photo_folder: Path | None = None
    graph_origin: dict[str, Any] | None = None

    def __init__(self, file: EmbeddingsFile, model: DualEncoder, model_hash: str) -> None:
        if model.config.aligns:
            raise TernError(
                f"TERAN searches by regions, which {file.path} does not hold. Index the store or the photos."
            )
        for kind in ("image", "caption"):
            if (kind == "image" or file.holds(kind)) and (width := file.shape(kind)[1]) != model.config.width:
                raise TernError(
                    f"{file.path} has vectors of width {width}, but the model's have {model.config.width}. "
                    "Give the model that made them with --model."
                )
        if file.model_hash not in (None, model_hash):
            raise TernError(
                f"{file.path} was exported by the model {file.model_hash:.12}, not by this one, {model_hash:.12}."
            )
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
        regions = PhotoSource(photos, photo_extractor(model), model.device, model.own_extractor())
        self.regions: RegionSource = WithGraphs(regions, graphs) if graphs else regions
        self.graph_origin = graphs.origin if graphs else None

    def images(self, earlier: Sequence[Gallery]) -> Iterator[Entries]:
        # Stamped before they are read: a photo that changes in between is then encoded again next time.
        items = from_leader(lambda: [Item(p.id, p.file, self.regions.stamp(p)) for p in self.photos.images])
        wanted = set(items)
        for gallery in earlier:
            yield from _reused(gallery, wanted)
        places = from_leader(lambda: [place for place, item in enumerate(items) if item in wanted])
        if len(places) < len(items):
            log.info("Kept %d unchanged photos; %d are new or changed.", len(items) - len(places), len(places))
        skipped: list[str] = []
        batches = batches_of(places, 8)
        with progress("Encoding photos", len(places)) as advance:
            for batch, (entries, reasons) in zip(
                batches, sharded_map(partial(self._encode, items), batches), strict=True
            ):
                skipped += reasons
                yield from entries
                advance(len(batch))
        if len(skipped) == len(items):
            raise TernError(f"None of the photos could be read: {abridge(skipped)}.")
        for reason in skipped:
            log.warning("Skipped: %s.", reason)

    def captions(self) -> Iterator[Entries]:
        return iter(())

    @torch.no_grad()
    def _encode(self, items: list[Item], places: list[int]) -> tuple[list[Entries], list[str]]:
        """The readable photos, and why the others are not."""
        results = dict(zip(places, self.regions.read([self.photos.images[place] for place in places]), strict=True))
        reasons = [result.reason.rstrip(".") for result in results.values() if isinstance(result, Unreadable)]
        read = {items[place]: result for place, result in results.items() if isinstance(result, Regions)}
        if not read:
            return [], reasons
        batch = ImageBatch.stack(list(read.values()))
        encoding = for_search(self.model.encode_images(batch.to(self.model.device)), self.model)
        boxes = batch.boxes.values.numpy() if batch.boxes else None
        graphs = [regions.graph for regions in read.values() if regions.graph]
        return [Entries(list(read), encoding, boxes, Graphs.cat(graphs) if graphs else None)], reasons


def _reused(gallery: Gallery, wanted: set[Item]) -> Iterator[Entries]:
    """The gallery's rows that are still `wanted`, which they then no longer are."""
    for rows in batches_of(np.arange(len(gallery)), 1024):
        found = {item: row for row, item in zip(rows, gallery.items(rows), strict=True) if item in wanted}
        if found:
            wanted.difference_update(found)
            yield gallery.entries(np.array(list(found.values())))
        gallery.release()
