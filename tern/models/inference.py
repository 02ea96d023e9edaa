"""Encodes and scores whole collections in batches, shared between ranks."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from tern.batching import batches_of
from tern.data.arrays import release_heap, release_pages
from tern.data.collection import Collection
from tern.data.ragged import Ragged
from tern.data.store import Store
from tern.distributed import sharded_map
from tern.models.dual_encoder import DualEncoder
from tern.models.scoring import Encoding
from tern.models.text_cache import FrozenStates
from tern.progress import progress

_CPU = torch.device("cpu")
_IMAGE_BATCH = 56  # of 36 regions each, these fill one block of cosines
_TEXT_BATCH = 256


def encode_store(model: DualEncoder, store: Store, collection: Collection) -> Iterator[Encoding]:
    """The collection's images, batch by batch, on the CPU."""
    model.check_accepts(store.spec, store.folder)

    @torch.no_grad()
    def encode(rows: np.ndarray) -> Encoding:
        encoding = model.encode_images(model.read_images(store, rows).to(model.device)).to(_CPU)
        if not encoding.vectors.isfinite().all():
            store.check_finite(rows)
        release_pages(store.features, store.boxes, store.whole)
        release_heap()
        return encoding

    with progress("Encoding images", len(collection)) as advance:
        for encoding in sharded_map(encode, batches_of(store.rows(collection.images), _IMAGE_BATCH)):
            yield encoding
            advance(len(encoding))


def encode_captions(model: DualEncoder, captions: Sequence[str]) -> Iterator[Encoding]:
    """The captions, batch by batch, on the CPU."""
    if not captions:
        return
    texts = text_inputs(model, model.text_backbone.tokenizer(captions))

    @torch.no_grad()
    def encode(rows: np.ndarray) -> Encoding:
        return model.encode_texts(texts[rows].to(model.device)).to(_CPU)

    with progress("Encoding captions", len(captions)) as advance:
        for encoding in sharded_map(encode, batches_of(np.arange(len(captions)), _TEXT_BATCH)):
            yield encoding
            advance(len(encoding))


def text_inputs(model: DualEncoder, ids: Ragged) -> Ragged | FrozenStates:
    """What `model.encode_texts` is best given for these captions."""
    return FrozenStates(model.text_backbone, ids) if model.text_backbone.frozen else ids


def score_collection(model: DualEncoder, store: Store, collection: Collection) -> np.ndarray:
    """[captions, images]

    Captions are scored as they are encoded, so only the images' vectors are ever held whole.
    """
    images = _join(encode_store(model, store, collection), store.counts[store.rows(collection.images)]).to(model.device)
    ids = model.text_backbone.tokenizer(collection.captions)
    texts = text_inputs(model, ids)

    @torch.no_grad()
    def score(rows: np.ndarray) -> np.ndarray:
        captions = model.encode_texts(texts[rows].to(model.device))
        release_heap()
        return model.score(captions, images).cpu().numpy()

    # Equal captions are scored once: rounding must not break a tie that counts against the model.
    originals = _first_occurrences(ids)
    batches = batches_of(np.unique(originals), _TEXT_BATCH)
    scores = np.empty((len(ids), len(images)), dtype=np.float32)
    with progress("Scoring", sum(map(len, batches))) as advance:
        for rows, block in zip(batches, sharded_map(score, batches), strict=True):
            scores[rows] = block
            advance(len(rows))
    repeats = np.flatnonzero(originals != np.arange(len(ids)))
    scores[repeats] = scores[originals[repeats]]
    return scores


def score_images(model: DualEncoder, store: Store, collection: Collection) -> np.ndarray:
    """[query images, images]"""
    images = _join(encode_store(model, store, collection), store.counts[store.rows(collection.images)]).to(model.device)
    blocks = sharded_map(
        lambda queries: model.score_images(queries, images).cpu().numpy(), batches_of(images, _IMAGE_BATCH)
    )
    return np.concatenate(list(blocks))


def _join(parts: Iterator[Encoding], counts: np.ndarray) -> Encoding:
    """`Encoding.cat` for images with `counts` regions, without holding every region twice."""
    vectors, regions, filled = [], None, 0
    for part in parts:
        vectors.append(part.vectors)
        if part.tokens is not None:
            values = part.tokens.values
            regions = values.new_empty(int(counts.sum()), values.shape[1]) if regions is None else regions
            regions[filled : filled + len(values)] = values
            filled += len(values)
    return Encoding(torch.cat(vectors), None if regions is None else Ragged(regions, counts))


def _first_occurrences(ids: Ragged) -> np.ndarray:
    """[sequences]: the first row that holds the same tokens."""
    seen: dict[bytes, int] = {}
    sequences = np.split(ids.values.numpy(), ids.starts[1:])
    return np.array([seen.setdefault(tokens.tobytes(), row) for row, tokens in enumerate(sequences)])
