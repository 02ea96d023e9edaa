"""The built-in source of candidates: nearest neighbours from the FAISS index that each segment holds."""

from collections.abc import Sequence

import numpy as np

from tern.index.candidates import CandidateQuery
from tern.index.conditions import Condition
from tern.index.segment_gallery import SegmentGallery


class FaissCandidates:
    """Searches each segment among the rows that pass the filter, and merges the results by inner product."""

    def __init__(self, gallery: SegmentGallery) -> None:
        self._gallery = gallery

    def best_ids(self, query: CandidateQuery, count: int, conditions: Sequence[Condition]) -> list[str]:
        segments = self._gallery.segments
        rows_by_segment = [
            start + segment.shortlist.nearest(query.vector, count, mask)
            for start, segment, mask in zip(segments.starts, segments.segments, segments.masks(conditions), strict=True)
        ]
        rows = np.concatenate(rows_by_segment)
        if len(rows) > count:
            similarities = segments.vectors(rows) @ query.vector
            rows = rows[np.argsort(-similarities, kind="stable")[:count]]
        return self._gallery.ids_of_rows(rows)
