"""Adds a reranker's bonus to the score of each caption with its photo. Its weight is never tuned on the items."""

from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from tern.data.collection import Collection
from tern.data.image_set import ImageSet
from tern.data.reranker_data import ImageArrays
from tern.evaluation.contrast.evaluation import ContrastResult
from tern.evaluation.contrast.items import PairScores
from tern.rerank.base import RerankContext, Reranker, RerankQuery
from tern.rerank.extraction import RerankerExtraction
from tern.rerank.reranking import score_candidates
from tern.runtime.progress import progress

if TYPE_CHECKING:
    import torch


def rerank_items(
    result: ContrastResult, reranker: Reranker, context: RerankContext, description: dict[str, Any]
) -> ContrastResult:
    """Each text is a query, whose candidates are the photos of its items. `description` names the reranker.

    The bonuses of two queries are compared here, so they are taken as they come, and not shifted as a ranking's are.
    """
    weight = reranker.weight_for(is_text=True)
    images_by_text = result.items.images_by_text
    encoded = reranker.encode_queries([RerankQuery(text=text) for text in images_by_text], context)
    reranked: PairScores = {}
    with progress("Reranking", len(images_by_text)) as advance:
        for query, (text, images) in zip(encoded, images_by_text.items(), strict=True):
            scores = np.array([result.pair_scores[text, image] for image in images])
            best_first = np.argsort(-scores, kind="stable")
            rows, scores = np.array(images)[best_first], scores[best_first]
            bonuses = score_candidates(reranker, query, rows, scores, context).values
            for image, score in zip(rows.tolist(), (scores + weight * bonuses).tolist(), strict=True):
                reranked[text, image] = score
            advance(1)
    weight_is = "the default" if reranker.weight is None else "given"
    return ContrastResult(result.items, reranked, description | {"weight": weight, "weight_is": weight_is})


def extract_arrays(name: str, images: ImageSet, collection: Collection, device: "torch.device") -> ImageArrays:
    """What the extractor of this name keeps of the collection's photos. Items have no store that could hold it."""
    from tern.backbones.feed import PhotoFeed  # imports torch

    extraction = RerankerExtraction({name: {}}, device, collection)
    feed = PhotoFeed(extraction.backbones, device)
    batches = feed.batches(collection.images, lambda image: images.photo(int(images.rows([image])[0])))
    arrays = []
    with progress("Reading photos for the reranker", len(collection)) as advance, closing(batches):
        for batch in batches:
            for error in batch.failures.values():
                raise images.photo_error(error)
            arrays.append(extraction.extract(batch.photos, batch.keys).arrays[name])
            advance(len(batch))
    return ImageArrays.cat(arrays)
