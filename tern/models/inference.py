"""Encodes and scores whole collections of images and captions, in batches that are divided among the ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from tern.backbones.feed import PhotoBatch
from tern.data.collection import Collection
from tern.data.image_set import ImageSet
from tern.data.ragged import Ragged
from tern.data.scores import ROWS_AT_ONCE, Scores
from tern.data.store import Store
from tern.io.arrays import release_heap
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.inputs import ImageInputs, TextInputs, encode_images, encode_texts
from tern.models.scorer import Scorer
from tern.runtime.batching import batches_of
from tern.runtime.distributed import sharded_map
from tern.runtime.progress import progress

_CPU = torch.device("cpu")
_IMAGE_BATCH = 56  # at 36 regions per image, a batch just fits one block of `Pooling`'s cosines on a CPU


def encode_collection(model: DualEncoder, images: ImageSet, collection: Collection) -> Iterator[Encoding]:
    """The encodings of the collection's images, which are among `images`: batch by batch, on the CPU."""
    inputs = ImageInputs(model, images)
    rows = images.rows(collection.images)
    inputs.fill_cache(rows)
    if inputs.store is not None or inputs.cache is not None:
        encodings = sharded_map(partial(encode_rows, inputs), batches_of(rows, _IMAGE_BATCH))
    else:
        feed = model.photo_feed("fp32")
        encodings = feed.sharded_map(partial(_encode_photos, model, images), rows.tolist(), images.photo)
    return _with_progress("Encoding images", encodings, len(collection))


@torch.no_grad()
def encode_rows(inputs: ImageInputs, rows: np.ndarray) -> Encoding:
    """The encodings of the images in these rows of an image set, on the CPU."""
    encoding = encode_images(inputs.model, inputs.read(rows)).to(_CPU)
    if inputs.store is not None:
        if not encoding.vectors.isfinite().all():
            inputs.store.check_finite(rows)
        inputs.store.release()
    release_heap()
    return encoding


def encode_captions(model: DualEncoder, captions: Sequence[str]) -> Iterator[Encoding]:
    """The captions' encodings: batch by batch, on the CPU.

    Captions with the same tokens are encoded once, so that rounding cannot give them different scores. The encoding of
    such a caption stays in memory until its last repeat has been yielded.
    """
    if not captions:
        return
    inputs = TextInputs(model, list(captions))
    originals = inputs.originals
    distinct = np.unique(originals)
    inputs.limit_cache(distinct)
    last_repeat = np.zeros_like(originals)
    np.maximum.at(last_repeat, originals, np.arange(len(originals)))

    batches = batches_of(distinct, ROWS_AT_ONCE)
    encodings = sharded_map(lambda rows: _encode_caption_rows(inputs, rows).to(_CPU), batches)
    encodings = _with_progress("Encoding captions", encodings, len(distinct))
    # Once a batch is encoded, every caption before the next batch's first row can be yielded.
    ends = [*(batch[0] for batch in batches[1:]), len(originals)]
    held_rows = distinct[:0]
    held: list[Encoding] = []
    for batch, end, new in zip(batches, ends, encodings, strict=True):
        available_rows = np.concatenate([held_rows, batch])
        available = Encoding.cat([*held, new])
        for rows in batches_of(originals[batch[0] : end], ROWS_AT_ONCE):
            yield available[np.searchsorted(available_rows, rows)]
        repeated_later = np.flatnonzero(last_repeat[available_rows] >= end)
        held_rows = available_rows[repeated_later]
        held = [available[repeated_later]] if len(repeated_later) else []


class CaptionScores(Scores):
    """A model's [captions, images] score matrix for a collection, computed a block of rows at a time.

    Only the images' encodings are held in memory: provide them with `start` or `with_images`. If `texts` are given,
    they replace the collection's captions.
    """

    is_costly = True

    def __init__(self, model: DualEncoder, collection: Collection, texts: list[str] | None = None) -> None:
        self.model = model
        self.collection = collection
        self.texts = TextInputs(model, texts or collection.captions)
        self.shape = (len(self.texts.ids), len(collection))
        self.originals = self.texts.originals
        self.texts.limit_cache(np.unique(self.originals))

    def start(self, images: ImageSet) -> Self:
        """Encode the collection's images, which are among `images`, with the model's current weights."""
        self.images = _encode_all(self.model, images, self.collection)
        return self

    def with_images(self, encodings: Iterable[Encoding]) -> Self:
        """Score against these batches of encodings, which hold the collection's images in order."""
        self.images = _concatenate(encodings).to(self.model.device)
        return self

    @torch.no_grad()
    def cells(self, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        captions = _encode_caption_rows(self.texts, rows)
        release_heap()
        images = self.images if columns is None else self.images[columns]
        return self.model.scorer.score(captions, images).cpu().numpy()

    def map(self, function: Callable[[Any], Any], batches: Sequence[Any]) -> Iterator[Any]:
        return sharded_map(function, batches)


def score_collection(model: DualEncoder, images: ImageSet, collection: Collection) -> np.ndarray:
    """[captions, images]: the model's score for every pair."""
    return CaptionScores(model, collection).start(images).held().values


@torch.no_grad()
def score_images(model: DualEncoder, images: ImageSet, collection: Collection) -> np.ndarray:
    """[query images, images]: the model's image-to-image scores."""
    return score_among(model.scorer, _encode_all(model, images, collection))


def score_among(scorer: Scorer, images: Encoding) -> np.ndarray:
    """[query images, images]: each of these encoded images, as a query, against all of them."""

    def score(queries: Encoding) -> np.ndarray:
        return scorer.score_images(queries, images).cpu().numpy()

    return np.concatenate(list(sharded_map(score, batches_of(images, _IMAGE_BATCH))))


@torch.no_grad()
def _encode_photos(model: DualEncoder, images: ImageSet, batch: PhotoBatch[int]) -> Encoding:
    for error in batch.failures.values():
        raise images.photo_error(error)
    images.check_photos(np.array(batch.keys))
    return model.encode_photos(batch.photos).to(_CPU)


@torch.no_grad()
def _encode_caption_rows(inputs: TextInputs, rows: np.ndarray) -> Encoding:
    return encode_texts(inputs.model, inputs.read(rows))


def _with_progress(label: str, encodings: Iterator[Encoding], total: int) -> Iterator[Encoding]:
    with progress(label, total) as advance:
        for encoding in encodings:
            yield encoding
            advance(len(encoding))


def _encode_all(model: DualEncoder, images: ImageSet, collection: Collection) -> Encoding:
    """One encoding of all the collection's images, on the model's device."""
    stored_regions = int(images.counts[images.rows(collection.images)].sum()) if isinstance(images, Store) else 0
    return _concatenate(encode_collection(model, images, collection), stored_regions).to(model.device)


def _concatenate(encodings: Iterable[Encoding], expected_regions: int = 0) -> Encoding:
    """`Encoding.cat` for batches on the CPU, but into one growing buffer, so that the regions are not held twice.

    The buffer starts with room for `expected_regions`, and doubles if that is too little.
    """
    vectors: list[torch.Tensor] = []
    lengths: list[np.ndarray] = []
    regions = torch.empty(0)
    filled = 0
    for encoding in encodings:
        vectors.append(encoding.vectors)
        if encoding.tokens is None:
            continue
        end = filled + len(encoding.tokens.values)
        if end > len(regions):
            regions.resize_(max(expected_regions, end + filled), encoding.tokens.values.shape[1])
        regions[filled:end] = encoding.tokens.values
        filled = end
        lengths.append(encoding.tokens.lengths)
    tokens = Ragged(regions[:filled], np.concatenate(lengths)) if lengths else None
    return Encoding(torch.cat(vectors), tokens)
