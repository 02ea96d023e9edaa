"""Encodes a batch of queries with an index's model: all their texts in one pass, and their photos a few at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch

from tern.backbones.photos import Photos
from tern.data.reranker_data import ImageArrays
from tern.errors import TernError
from tern.index.queries import Query, SearchOptions
from tern.index.query_cache import encode_query_texts
from tern.index.snapshot_base import Snapshot
from tern.models.encoding import Encoding
from tern.rerank.extraction import RerankerExtraction
from tern.runtime.batching import batches_of

_PHOTOS_PER_BATCH = 8
_NEGATIVE_WEIGHT = -0.5  # the total weight of the `without` texts. Every other part of a query has a weight of 1


class QueryPart(NamedTuple):
    """One encoded text, image or vector of a query."""

    kind: Literal["text", "image", "vector"]
    encoding: Encoding  # of one item
    weight: float = 1.0


@dataclass(frozen=True)
class EncodedQuery:
    """The encodings of one query."""

    parts: list[QueryPart]  # the text comes first. Empty if the search ranks without the model
    photo_arrays: ImageArrays | None = None  # what the search's reranker extracted from its photo


class SearchEncoder:
    """Encodes each part of a query for ranking, and extracts from its photo the arrays that a reranker needs."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._model = snapshot.model
        self._extractions: dict[str, RerankerExtraction] = {}  # by reranker; each holds its networks once it has run

    def check(self, query: Query, options: SearchOptions) -> None:
        """Refuse a query that would make `encode` fail for its whole batch."""
        if query.like is not None:
            self._snapshot.image(query.like)
        if query.vector is not None:
            self._unit_vector(query.vector)
        if query.photo is not None and options.uses_model:
            self._model.check_reads_photos()

    def encode(self, searches: Sequence[tuple[Query, SearchOptions]]) -> list[EncodedQuery]:
        all_texts = [text for query, options in searches if options.uses_model for text in query.texts]
        # One batch is quicker than two. The reranker then finds these in the cache.
        all_texts += [text for query, options in searches for text in self._reranker_texts(query, options)]
        texts = encode_query_texts(self._model, all_texts)
        photos: dict[int, Encoding] = {}
        photo_arrays: dict[int, ImageArrays] = {}
        with_photo = [position for position, (query, _) in enumerate(searches) if query.photo is not None]
        for positions in batches_of(with_photo, _PHOTOS_PER_BATCH):
            batch = {position: searches[position] for position in positions}
            # One object for the model and the rerankers, so that a backbone which both use runs once.
            pixels = Photos([query.photo for query, _ in batch.values() if query.photo is not None])
            photos |= self._encode_photos(pixels, batch)
            photo_arrays |= self._extract_arrays(pixels, batch)

        encoded = []
        for position, (query, options) in enumerate(searches):
            parts = self._parts(query, texts, photos.get(position)) if options.uses_model else []
            encoded.append(EncodedQuery(parts, photo_arrays.get(position)))
        return encoded

    def _reranker_texts(self, query: Query, options: SearchOptions) -> list[str]:
        reranker = options.reranker
        if reranker is None or query.text is None or (reranker.uses_regions and not self._snapshot.has_regions):
            return []
        return reranker.texts_to_encode(query.text)

    def _encode_photos(self, pixels: Photos, batch: dict[int, tuple[Query, SearchOptions]]) -> dict[int, Encoding]:
        """`batch` has one search for each photo in `pixels`. It and the result are keyed by the search's position."""
        if not any(options.uses_model for _, options in batch.values()):
            return {}
        encoding = self._model.for_search(self._model.encode_photos(pixels))
        return {position: encoding[row : row + 1] for row, position in enumerate(batch)}

    def _extract_arrays(self, pixels: Photos, batch: dict[int, tuple[Query, SearchOptions]]) -> dict[int, ImageArrays]:
        """A reranker uses the query's text if there is one, so arrays are extracted only for photos without a text."""
        extracted: dict[str, ImageArrays] = {}
        arrays = {}
        for row, (position, (query, options)) in enumerate(batch.items()):
            if options.reranker is None or options.reranker.extractor is None or query.text is not None:
                continue
            name = options.reranker.extractor.name
            if name not in extracted:
                extracted[name] = self._extraction(name).extract(pixels).arrays[name]
            arrays[position] = extracted[name][np.array([row])]
        return arrays

    def _extraction(self, reranker: str) -> RerankerExtraction:
        if reranker not in self._extractions:
            origins = {reranker: self._snapshot.manifest.reranker_origins[reranker]}
            self._extractions[reranker] = RerankerExtraction.matching(origins, self._model.device)
        return self._extractions[reranker]

    def _parts(self, query: Query, texts: dict[str, Encoding], photo: Encoding | None) -> list[QueryPart]:
        parts = []
        if query.text is not None:
            parts.append(QueryPart("text", texts[query.text]))
        if photo is not None:
            parts.append(QueryPart("image", photo))
        if query.like is not None:
            parts.append(QueryPart("image", self._snapshot.images.encoding([query.like])))
        if query.vector is not None:
            parts.append(QueryPart("vector", Encoding(torch.from_numpy(self._unit_vector(query.vector))[None])))
        for text in query.without:
            parts.append(QueryPart("text", texts[text], _NEGATIVE_WEIGHT / len(query.without)))
        return parts

    def _unit_vector(self, vector: np.ndarray) -> np.ndarray:
        width = self._model.width
        if vector.shape != (width,) or vector.dtype.kind not in "fiu":
            raise TernError(f"A vector for this index is {width} numbers; got {vector.dtype} of shape {vector.shape}.")
        norm = np.linalg.norm(vector.astype(np.float64))
        if not 0 < norm < np.inf:
            raise TernError("The query's vector is all zero, NaN or infinite.")
        return (vector / norm).astype(np.float32)
