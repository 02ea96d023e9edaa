"""Applies any reranker to an index's images, without knowing what its data means.

A search identifies images by id, and a reranker by their position in its context. This file converts between them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tern.data.reranker_data import ImageArrays
from tern.index.conditions import Condition
from tern.index.gallery import Gallery
from tern.index.grouping import TopItems
from tern.index.location import only_local
from tern.index.manifest import Manifest
from tern.index.queries import Query
from tern.index.query_cache import encode_query_texts
from tern.index.ranking import ScoredItem
from tern.index.segment_gallery import SegmentGallery
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.rerank.base import RerankContext, Reranker, RerankQuery
from tern.rerank.regions import REGIONS, with_stored_regions
from tern.rerank.reranking import rerank, score_gallery

# By the image's id. Each value is a function, so that reasons are computed only for the hits that are returned.
Reasons = dict[str, Callable[[], dict[str, Any]]]


class Reranking:
    """For a gallery that cannot number all its images. A reranker's context holds only one search's candidates."""

    def __init__(self, model: DualEncoder) -> None:
        self._model = model

    def query_for(self, reranker: Reranker, query: Query, photo_arrays: ImageArrays | None) -> RerankQuery:
        """A reranker uses the query's text if there is one, else its photo, else its indexed image."""
        if query.text is not None:
            return RerankQuery(text=query.text)
        if query.photo is not None or query.like is None:
            return RerankQuery(image_arrays=photo_arrays)
        return RerankQuery(image_arrays=self._arrays_of(reranker, query.like))

    def reorder(
        self, reranker: Reranker, query: RerankQuery, results: list[ScoredItem], gallery: Gallery
    ) -> tuple[list[ScoredItem], Reasons]:
        """Rescore and sort `results` with the reranker. There must be at least one result."""
        positions, context = self._locate(reranker, [result.item.id for result in results], gallery)
        scores = np.array([result.score for result in results])
        reranked = rerank(reranker, query, positions, scores, context)
        item_at = {position: result.item for position, result in zip(positions.tolist(), results, strict=True)}
        reordered = [
            ScoredItem(item_at[position], score)
            for position, score in zip(reranked.rows.tolist(), reranked.scores.tolist(), strict=True)
        ]
        reasons: Reasons = {result.item.id: partial(reranked.reasons, rank) for rank, result in enumerate(reordered)}
        return reordered, reasons

    def ranking_without_model(self, reranker: Reranker, query: RerankQuery) -> TopItems:
        """For a reranker that `ranks_alone`: it scores every image, so there are no candidates to find."""
        raise only_local("be ranked by a reranker alone")

    def _arrays_of(self, reranker: Reranker, image_id: str) -> ImageArrays | None:
        return None

    def _locate(self, reranker: Reranker, ids: list[str], gallery: Gallery) -> tuple[np.ndarray, RerankContext]:
        """A context that holds these images, and their positions in it."""

        def image_ids(positions: np.ndarray) -> list[str]:
            return [ids[position] for position in positions]

        context = RerankContext(
            size=len(ids),
            arrays=None,
            image_ids=image_ids,
            encode_images=lambda positions: gallery.encoding(image_ids(positions), with_boxes=True),
            encode_texts=partial(_encode_texts, self._model),
            has_regions=self._model.scores_by_regions,
            score_scale=self._model.scorer.scale,
        )
        return np.arange(len(ids)), context


class LocalReranking(Reranking):
    """All searches share one context of all live rows, so that a reranker can cache what it computes about them."""

    def __init__(self, images: SegmentGallery, model: DualEncoder, manifest: Manifest) -> None:
        super().__init__(model)
        self._manifest = manifest
        self._images = images
        self._contexts: dict[str | None, RerankContext] = {}  # by the name of the extractor whose arrays it holds

    def ranking_without_model(self, reranker: Reranker, query: RerankQuery) -> TopItems:
        segments = self._images.segments
        all_scores = score_gallery(reranker, query, self._context(reranker))

        def top(count: int, conditions: Sequence[Condition]) -> list[ScoredItem]:
            rows = segments.rows_meeting(conditions)
            scores = all_scores[np.searchsorted(segments.live_rows, rows)]
            order = np.argsort(-scores, kind="stable")[:count]
            items = self._images.items(self._images.ids_of_rows(rows[order]))
            return [ScoredItem(item, score) for item, score in zip(items, scores[order].tolist(), strict=True)]

        return top

    def _arrays_of(self, reranker: Reranker, image_id: str) -> ImageArrays | None:
        arrays = self._context(reranker).arrays
        return None if arrays is None else arrays[self._positions([image_id])]

    def _locate(self, reranker: Reranker, ids: list[str], gallery: Gallery) -> tuple[np.ndarray, RerankContext]:
        return self._positions(ids), self._context(reranker)

    def _positions(self, ids: Sequence[str]) -> np.ndarray:
        return np.searchsorted(self._images.segments.live_rows, self._images.rows_of_ids(ids))

    def _context(self, reranker: Reranker) -> RerankContext:
        name = reranker.extractor.name if reranker.extractor else None
        if name not in self._contexts:
            self._contexts[name] = _make_context(self._images, self._model, self._manifest, name)
        return self._contexts[name]


def _make_context(images: SegmentGallery, model: DualEncoder, manifest: Manifest, name: str | None) -> RerankContext:
    """`name` is that of the reranker's arrays, which the index may lack if the reranker can do without."""
    segments = images.segments
    stored = manifest.reranker_origins

    def image_ids(positions: np.ndarray) -> list[str]:
        return images.ids_of_rows(segments.live_rows[positions])

    def encode_images(positions: np.ndarray) -> Encoding:
        rows = segments.live_rows[positions]
        encoding = segments.encoding(rows, with_boxes=True)
        return with_stored_regions(encoding, segments.reranker_arrays(REGIONS, rows)) if REGIONS in stored else encoding

    return RerankContext(
        size=len(images),
        arrays=segments.live_reranker_arrays(name) if name is not None and name in stored else None,
        image_ids=image_ids,
        encode_images=encode_images,
        encode_texts=partial(_encode_texts, model),
        has_regions=REGIONS in stored or model.scores_by_regions,
        has_windows=model.is_clip_like,
        model_identity=f"{manifest.model.sha256} {manifest.model.dimensions}",
        score_scale=model.scorer.scale,
    )


def _encode_texts(model: DualEncoder, texts: Sequence[str]) -> Encoding:
    encodings = encode_query_texts(model, texts)
    return Encoding.cat([encodings[text] for text in texts])
