"""`tern duplicates`: finds groups of near-identical photos, as the connected components of their close pairs."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import scipy  # SciPy imports its slow submodules only on first use

from tern.errors import TernError
from tern.index.items import Item
from tern.index.opening import require_local
from tern.index.queries import Hit
from tern.index.query_encoding import QueryPart
from tern.index.ranking import ModelRanker, ScoredItem
from tern.index.search import Searcher
from tern.index.segment_gallery import SegmentGallery
from tern.index.segments import SegmentList
from tern.runtime.batching import batches_of
from tern.runtime.progress import progress

_NEIGHBOURS = 10  # at first; more are fetched while all of them are duplicates
_PHOTOS_PER_BATCH = 256
_VECTOR_SLACK = 0.1  # how far the single vectors' cosine may lie below the model's score
_FP16_TOLERANCE = 1e-3  # rounding to fp16 lets two identical photos score this much below 1


def find_duplicates(searcher: Searcher, min_score: float) -> list[list[Hit]]:
    """The groups, largest first. Each hit has the score of its closest duplicate."""
    if isinstance(min_score, bool) or not isinstance(min_score, int | float) or not 0 < min_score <= 1:
        raise TernError(f"`min_score` must be above 0 and at most 1; got {min_score!r:.80}.")
    images = require_local(searcher.snapshot, "list duplicates").images
    groups = scipy.cluster.hierarchy.DisjointSet()
    items: dict[str, Item] = {}
    best_scores: dict[str, float] = defaultdict(float)
    searched_vectors: set[int] = set()  # their hashes
    for image in _images_with_a_close_neighbour(images, min_score - _VECTOR_SLACK):
        query = QueryPart("image", images.encoding([image.id]))
        # An exact copy has the same neighbours. Searching them again would take a large group quadratic time.
        vector_hash = hash(query.encoding.vectors.numpy().tobytes())
        if vector_hash in searched_vectors and image.id in items:
            continue
        searched_vectors.add(vector_hash)
        ranker = ModelRanker(searcher.model, images, searcher.image_candidates, [query])
        for neighbour, score in _all_scoring_at_least(ranker, min_score - _FP16_TOLERANCE):
            if neighbour.id == image.id:
                continue
            for item in (image, neighbour):
                groups.add(item.id)
                items[item.id] = item
                best_scores[item.id] = max(best_scores[item.id], score)
            groups.merge(image.id, neighbour.id)

    hits = [
        [searcher.hit(items[image_id], best_scores[image_id]) for image_id in sorted(group)]
        for group in groups.subsets()
    ]
    return sorted(hits, key=lambda group: (-len(group), group[0].id))


def _all_scoring_at_least(ranker: ModelRanker, min_score: float) -> list[ScoredItem]:
    count = _NEIGHBOURS
    while True:
        close = [result for result in ranker.top(count, ()) if result.score >= min_score]
        if len(close) < count:
            return close
        count *= 4


def _images_with_a_close_neighbour(images: SegmentGallery, min_cosine: float) -> Iterator[Item]:
    """A quick first pass, which searches FAISS in large batches."""
    with progress("Comparing photos", len(images)) as advance:
        for rows in batches_of(images.segments.live_rows, _PHOTOS_PER_BATCH):
            close_rows = rows[_second_best_cosines(images.segments, rows) >= min_cosine]
            yield from images.items(images.ids_of_rows(close_rows))
            advance(len(rows))


def _second_best_cosines(segments: SegmentList, rows: np.ndarray) -> np.ndarray:
    """[rows]: the approximate cosine of each row with its nearest neighbour, which may be a deleted row.

    That is the second best result, since the best is the row itself.
    """
    queries = segments.vectors(rows)
    cosines = [np.full((len(rows), 1), -np.inf)]  # for an index of one image
    for segment in segments.segments:
        best_two, _ = segment.shortlist.search(queries, 2)
        cosines.append(best_two)
    return np.sort(np.concatenate(cosines, axis=1))[:, -2]
