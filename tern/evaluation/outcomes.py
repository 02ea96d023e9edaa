"""Each query's rank and nDCG, from which every metric, interval and curve is derived."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tern.evaluation.ranking import first_right_ranks, ndcg
from tern.evaluation.settings import NDCG_DEPTH
from tern.io.arrays import release_pages

DIRECTIONS = ("t2i", "i2t")
_BLOCK_CELLS = 1 << 21


@dataclass(frozen=True, kw_only=True)
class Outcomes:
    """The per-query results of one direction in one fold."""

    queries: np.ndarray  # [queries]: their rows (t2i) or columns (i2t) in the whole score matrix
    gallery: np.ndarray  # [items]: likewise, what they were ranked against
    images: np.ndarray  # [queries]: the image that each belongs to, counted within the fold
    ranks: np.ndarray  # [queries]: the 0-based rank of the first right answer
    ndcg: dict[str, np.ndarray]  # per relevance, [queries, NDCG_DEPTH]; NaN where a query is left out


Fold = dict[str, Outcomes]  # by direction


def rank_queries(
    scores: np.ndarray,
    caption_images: np.ndarray,
    relevance: Mapping[str, np.ndarray],
    gain: str,
    direction: str,
    fold: slice,
) -> Outcomes:
    """Rank one direction's queries among the images in `fold`. The matrices are [captions, images]."""
    images = np.arange(fold.start, fold.stop)
    captions = np.flatnonzero((fold.start <= caption_images) & (caption_images < fold.stop))
    by_text = direction == "t2i"
    queries, gallery = (captions, images) if by_text else (images, captions)
    query_images, gallery_images = (caption_images[captions], images) if by_text else (images, caption_images[captions])

    def block(matrix: np.ndarray, part: slice) -> np.ndarray:
        """[queries of this part, gallery], cut from a [captions, images] matrix."""
        cells = matrix[captions[part], fold] if by_text else matrix[:, fold][captions, part].T
        release_pages(matrix)
        return np.ascontiguousarray(cells)

    ranks, curves = [], {name: list[np.ndarray]() for name in relevance}
    step = max(1, _BLOCK_CELLS // len(gallery))
    for start in range(0, len(queries), step):
        part = slice(start, start + step)
        part_scores = block(scores, part)
        ranks.append(first_right_ranks(part_scores, query_images[part, None] == gallery_images))
        for name, matrix in relevance.items():
            curve = ndcg(part_scores, block(matrix, part), NDCG_DEPTH, gain)
            # As in the papers, a query with nothing relevant counts as 0 for a text and is left out for an image.
            curves[name].append(np.nan_to_num(curve) if by_text else curve)
    return Outcomes(
        queries=queries,
        gallery=gallery,
        images=query_images - fold.start,
        ranks=np.concatenate(ranks),
        ndcg={name: np.concatenate(parts) for name, parts in curves.items()},
    )
