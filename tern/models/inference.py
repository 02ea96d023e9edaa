"""Encodes and scores whole collections in batches, shared between ranks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from tern.backbones.feed import Fed
from tern.data.collection import CaptionedImage, Collection
from tern.data.photos import photo_path
from tern.data.ragged import Ragged
from tern.data.relation import first_occurrences
from tern.data.scores import ROWS_AT_ONCE, Scores
from tern.data.store import Store
from tern.io.arrays import release_heap
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.inputs import ImageInputs, TextInputs, missing_photo
from tern.models.scorer import Scorer
from tern.runtime.batching import batches_of
from tern.runtime.distributed import sharded_map
from tern.runtime.progress import progress

_CPU = torch.device("cpu")
_IMAGE_BATCH = 56  # of 36 regions each, these fill one block of cosines


def encode_store(model: DualEncoder, store: Store, collection: Collection) -> Iterator[Encoding]:
    """The collection's images, batch by batch, on the CPU."""
    images = ImageInputs(model, store)
    if images.are_stored or images.activations is not None:
        batches = batches_of(store.rows(collection.images), _IMAGE_BATCH)
        return _counted("Encoding images", sharded_map(partial(encode_rows, images), batches), len(collection))

    @torch.no_grad()
    def encode(batch: Fed[CaptionedImage]) -> Encoding:
        for error in batch.failures.values():
            raise missing_photo(error)
        return model.encode_photos(batch.photos).to(_CPU)

    encodings = model.photo_feed("fp32").sharded_map(encode, collection.images, partial(photo_path, store.collection))
    return _counted("Encoding images", encodings, len(collection))


@torch.no_grad()
def encode_rows(images: ImageInputs, rows: np.ndarray) -> Encoding:
    """The images in these rows of a store, on the CPU."""
    encoding = images.encode(images.read(rows)).to(_CPU)
    if not encoding.vectors.isfinite().all():
        images.store.check_finite(rows)
    images.store.release()
    release_heap()
    return encoding


def encode_captions(model: DualEncoder, captions: Sequence[str]) -> Iterator[Encoding]:
    """The captions, batch by batch, on the CPU. Equal ones are encoded once, so rounding cannot tell them apart."""
    if not captions:
        return
    texts = TextInputs(model, list(captions))
    encode = torch.no_grad()(lambda rows: texts.encode(texts.read(rows)).to(_CPU))
    originals = _originals(texts.ids)
    distinct, last_use = np.unique(originals), np.zeros_like(originals)
    np.maximum.at(last_use, originals, np.arange(len(originals)))
    ends = [*distinct[ROWS_AT_ONCE::ROWS_AT_ONCE], len(originals)]
    held, kept = distinct[:0], list[Encoding]()  # the originals of captions that are yet to come
    encodings = _counted("Encoding captions", sharded_map(encode, batches_of(distinct, ROWS_AT_ONCE)), len(distinct))
    for batch, end, encoding in zip(batches_of(distinct, ROWS_AT_ONCE), ends, encodings, strict=True):
        held, encoding = np.concatenate([held, batch]), Encoding.cat([*kept, encoding])
        for part in batches_of(originals[batch[0] : end], ROWS_AT_ONCE):
            yield encoding[np.searchsorted(held, part)]
        needed = np.flatnonzero(last_use[held] >= end)
        held, kept = held[needed], [encoding[needed]] if len(needed) else []


class CaptionScores(Scores):
    """A model's scores for a collection. Captions are scored as they are encoded, so only the images are held.

    `texts` take the place of the collection's captions.
    """

    is_costly = True

    def __init__(self, model: DualEncoder, collection: Collection, texts: list[str] | None = None) -> None:
        self.model, self.collection, self.texts = model, collection, TextInputs(model, texts or collection.captions)
        self.shape, self.originals = (len(self.texts.ids), len(collection)), _originals(self.texts.ids)

    def start(self, store: Store) -> Self:
        """Encode the images with the model as it is now."""
        self.images = _encode_all(self.model, store, self.collection)
        return self

    @torch.no_grad()
    def cells(self, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        captions = self.texts.encode(self.texts.read(rows))
        release_heap()
        return self.model.scorer.score(captions, self.images if columns is None else self.images[columns]).cpu().numpy()

    def share(self, function: Callable[[Any], Any], batches: Sequence[Any]) -> Iterator[Any]:
        return sharded_map(function, batches)


def score_collection(model: DualEncoder, store: Store, collection: Collection) -> np.ndarray:
    """[captions, images]"""
    return CaptionScores(model, collection).start(store).held().values


@torch.no_grad()
def score_images(model: DualEncoder, store: Store, collection: Collection) -> np.ndarray:
    """[query images, images]"""
    return score_among(model.scorer, _encode_all(model, store, collection))


def score_among(scorer: Scorer, images: Encoding) -> np.ndarray:
    """[query images, images]"""
    batches = batches_of(images, _IMAGE_BATCH)
    return np.concatenate(list(sharded_map(lambda own: scorer.score_images(own, images).cpu().numpy(), batches)))


def _counted(label: str, encodings: Iterator[Encoding], total: int) -> Iterator[Encoding]:
    with progress(label, total) as advance:
        for encoding in encodings:
            yield encoding
            advance(len(encoding))


def _encode_all(model: DualEncoder, store: Store, collection: Collection) -> Encoding:
    """The images on the model's device. Unlike `Encoding.cat`, this never holds every region twice."""
    vectors, lengths, regions, filled = [], [], torch.empty(0), 0
    expected = int(store.counts[store.rows(collection.images)].sum())  # an own tower may give more or fewer
    for part in encode_store(model, store, collection):
        vectors.append(part.vectors)
        if part.tokens is not None:
            end = filled + len(part.tokens.values)
            if end > len(regions):
                regions.resize_(max(expected, end + filled), part.tokens.values.shape[1])
            regions[filled:end], filled = part.tokens.values, end
            lengths.append(part.tokens.lengths)
    tokens = Ragged(regions[:filled], np.concatenate(lengths)) if lengths else None
    return Encoding(torch.cat(vectors), tokens).to(model.device)


def _originals(ids: Ragged) -> np.ndarray:
    """[sequences]: the first row that holds the same tokens."""
    return first_occurrences(tokens.tobytes() for tokens in np.split(ids.values.numpy(), ids.starts[1:]))
