"""Encodes and scores whole collections in batches, shared between ranks."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from tern.data.collection import Collection
from tern.data.ragged import Ragged
from tern.data.store import Store
from tern.io.arrays import release_heap
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.inputs import ImageInputs, TextInputs
from tern.runtime.batching import batches_of
from tern.runtime.distributed import sharded_map, world_size
from tern.runtime.progress import progress

_CPU = torch.device("cpu")
_IMAGE_BATCH = 56  # of 36 regions each, these fill one block of cosines
_TEXT_BATCH = 256


def encode_store(model: DualEncoder, store: Store, collection: Collection) -> Iterator[Encoding]:
    """The collection's images, batch by batch, on the CPU."""
    images = ImageInputs(model, store)

    @torch.no_grad()
    def encode(rows: np.ndarray) -> Encoding:
        encoding = images.encode(images.read(rows)).to(_CPU)
        if not encoding.vectors.isfinite().all():
            store.check_finite(rows)
        store.release()
        release_heap()
        return encoding

    return _encoded("Encoding images", encode, store.rows(collection.images), _IMAGE_BATCH)


def encode_captions(model: DualEncoder, captions: Sequence[str]) -> Iterator[Encoding]:
    """The captions, batch by batch, on the CPU."""
    if not captions:
        return iter(())
    texts = TextInputs(model, list(captions))
    encode = torch.no_grad()(lambda rows: texts.encode(texts.read(rows)).to(_CPU))
    return _encoded("Encoding captions", encode, np.arange(len(captions)), _TEXT_BATCH)


class CaptionScores:
    """Fills a collection's [captions, images] `matrix`, one of its `batches` of captions at a time.

    Captions are scored as they are encoded, so only the images' encodings are ever held whole.
    """

    def __init__(self, model: DualEncoder, collection: Collection) -> None:
        self.model, self.collection, self.texts = model, collection, TextInputs(model, collection.captions)
        # Equal captions are scored once: rounding must not break a tie that counts against the model.
        self.originals = _first_occurrences(self.texts.ids)
        self.batches = batches_of(np.unique(self.originals), _TEXT_BATCH)

    def start(self, store: Store) -> None:
        """Encode the images with the model as it is now."""
        self.images = _encode_all(self.model, store, self.collection)
        self.matrix = np.empty((len(self.originals), len(self.images)), dtype=np.float32)
        self.is_filled = np.zeros(len(self.originals), dtype=bool)

    def fill(self, batches: Sequence[np.ndarray]) -> None:
        """Score these of its `batches`. The ranks share the work, and each gets all of the scores."""
        for rows, block in zip(batches, sharded_map(self._score, batches), strict=True):
            alike = np.flatnonzero(np.isin(self.originals, rows))
            self.matrix[alike], self.is_filled[alike] = block[np.searchsorted(rows, self.originals[alike])], True

    @torch.no_grad()
    def _score(self, rows: np.ndarray) -> np.ndarray:
        captions = self.texts.encode(self.texts.read(rows))
        release_heap()
        return self.model.scorer.score(captions, self.images).cpu().numpy()


def score_collection(model: DualEncoder, store: Store, collection: Collection) -> np.ndarray:
    """[captions, images]"""
    scores = CaptionScores(model, collection)
    scores.start(store)
    with progress("Scoring", sum(map(len, scores.batches))) as advance:
        for batches in batches_of(scores.batches, world_size()):
            scores.fill(batches)
            advance(sum(map(len, batches)))
    return scores.matrix


@torch.no_grad()
def score_images(model: DualEncoder, store: Store, collection: Collection) -> np.ndarray:
    """[query images, images]"""
    images = _encode_all(model, store, collection)
    batches = batches_of(images, _IMAGE_BATCH)
    return np.concatenate(list(sharded_map(lambda own: model.scorer.score_images(own, images).cpu().numpy(), batches)))


def _encoded(label: str, encode: Callable[[np.ndarray], Encoding], rows: np.ndarray, size: int) -> Iterator[Encoding]:
    with progress(label, len(rows)) as advance:
        for encoding in sharded_map(encode, batches_of(rows, size)):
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


def _first_occurrences(ids: Ragged) -> np.ndarray:
    """[sequences]: the first row that holds the same tokens."""
    seen: dict[bytes, int] = {}
    sequences = np.split(ids.values.numpy(), ids.starts[1:])
    return np.array([seen.setdefault(tokens.tobytes(), row) for row, tokens in enumerate(sequences)])
