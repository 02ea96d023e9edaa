"""Writes an index. See docs/formats.md."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tern.data.arrays import ArrayWriter
from tern.data.batches import ImageBatch
from tern.data.collection import CaptionedImage, Collection
from tern.data.photos import photo_collection
from tern.data.regions import Regions, Unreadable
from tern.data.store import STORE, Store, record_folder, write_images
from tern.distributed import batches_of, from_leader, sharded_map
from tern.errors import TernError, abridge
from tern.evaluation.embeddings import read_image_vectors
from tern.index.shortlist import Shortlist, shortlist_vectors
from tern.manifest import FolderFormat
from tern.models.dual_encoder import DualEncoder
from tern.models.inference import encode_store
from tern.models.run import describe_model, load_model, model_identity, save_weights
from tern.models.scoring import Encoding
from tern.progress import progress
from tern.regions.extractor import PhotoSource
from tern.retriever import photo_extractor

log = logging.getLogger(__name__)

INDEX = FolderFormat(kind="index", version=1, made_by="`tern index`")

Encoded = Iterator[tuple[Sequence[CaptionedImage], Encoding]]


def build_index(source: Path, out: Path, run: Path, device: torch.device) -> int:
    """Index a folder of photos, a store or exported embeddings. Returns how many images it holds."""
    model, identity = load_model(run, device), model_identity(run)
    photo_folder, encoded = _encode(source, model, identity["sha256"])
    with ExitStack() as stack:
        draft = _Draft(stack, model)
        from_leader(partial(draft.open, out))
        for images, encoding in encoded:
            from_leader(partial(draft.add, images, encoding))
        return from_leader(partial(draft.finish, photo_folder, identity))


def _encode(source: Path, model: DualEncoder, model_hash: str) -> tuple[Path | None, Encoded]:
    if not source.exists():
        raise TernError(f"{source} does not exist. Give a folder of photos, a store or an exported .npz file.")
    if source.is_file():
        return None, _from_embeddings(source, model, model_hash)
    if STORE.holds(source):
        store = Store(source)
        return store.collection.photo_folder, _from_store(store, model)
    return source, _from_photos(photo_collection(source), model)


def _from_store(store: Store, model: DualEncoder) -> Encoded:
    done = 0
    for encoding in encode_store(model, store, store.collection):
        yield store.collection.images[done : done + len(encoding)], encoding
        done += len(encoding)


def _from_embeddings(file: Path, model: DualEncoder, model_hash: str) -> Encoded:
    if model.config.aligns:
        raise TernError(f"TERAN searches by regions, which {file} does not hold. Index the store or the photos.")
    ids, vectors, made_by = read_image_vectors(file)
    if vectors.shape[1] != model.config.width:
        raise TernError(f"{file} has vectors of width {vectors.shape[1]}, but the model's have {model.config.width}.")
    if made_by not in (None, model_hash):
        raise TernError(f"{file} was exported by the model {made_by:.12}, not by this one, {model_hash:.12}.")
    yield [CaptionedImage(id=image_id) for image_id in ids], Encoding(torch.from_numpy(vectors))


def _from_photos(photos: Collection, model: DualEncoder) -> Encoded:
    source, skipped = PhotoSource(photos, photo_extractor(model), model.device), []
    batches = batches_of(photos.images, 8)
    with progress("Indexing", len(photos)) as advance:
        for images, results in zip(batches, sharded_map(source.read, batches), strict=True):
            skipped += [result.reason.rstrip(".") for result in results if isinstance(result, Unreadable)]
            read = {image: found for image, found in zip(images, results, strict=True) if isinstance(found, Regions)}
            if read:
                with torch.no_grad():
                    encoding = model.encode_images(ImageBatch.stack(list(read.values())).to(model.device))
                yield list(read), encoding.to(torch.device("cpu"))
            advance(len(images))
    if len(skipped) == len(photos):
        raise TernError(f"None of the photos could be read: {abridge(skipped)}.")
    for reason in skipped:
        log.warning("Skipped: %s.", reason)


class _Draft:
    """An index that is not finished yet."""

    def __init__(self, stack: ExitStack, model: DualEncoder) -> None:
        self.stack, self.model = stack, model
        self.images: list[CaptionedImage] = []
        self.shortlist = Shortlist.empty(model.config.width)

    def open(self, out: Path) -> None:
        self.folder = self.stack.enter_context(INDEX.replacing(out))
        if self.model.config.aligns:
            regions = ArrayWriter(self.folder / "regions.npy", np.float16, (self.model.config.width,))
            self.regions = self.stack.enter_context(regions)
            self.counts = self.stack.enter_context(ArrayWriter(self.folder / "counts.npy", np.int64))

    def add(self, images: Sequence[CaptionedImage], encoding: Encoding) -> None:
        self.images += images
        self.shortlist.add(shortlist_vectors(encoding))
        if encoding.tokens is not None:
            self.regions.append(encoding.tokens.values.numpy())
            self.counts.append(encoding.tokens.lengths)

    def finish(self, photo_folder: Path | None, identity: dict[str, str]) -> int:
        self.shortlist.write(self.folder / "shortlist.faiss")
        write_images(self.folder / "images.jsonl", self.images)
        # Its own copy of the model, so that training on, or moving the run, cannot change what a query means.
        describe_model(self.folder / "model", self.model, {"copied_from": identity})
        save_weights(self.folder / "model", self.model)
        photos = record_folder(photo_folder, self.folder)
        INDEX.write(self.folder, {"images": len(self.images), "model": identity, "photo_folder": photos})
        self.stack.close()
        return len(self.images)
