"""The source of candidates that goes by keywords: the images whose text fields hold most of the query."""

from collections.abc import Sequence

import numpy as np

from tern.index.candidates import CandidateQuery
from tern.index.conditions import Condition
from tern.index.keywords.scoring import KeywordScorer, KeywordScores
from tern.index.segment_gallery import SegmentGallery


class KeywordCandidates:
    """Made for each search, since it keeps the scores of every text that it has been asked for."""

    def __init__(self, gallery: SegmentGallery, fields: Sequence[str]) -> None:
        self._gallery = gallery
        self._scorer = KeywordScorer(gallery.segments, fields)
        self._scores_of_text: dict[str, KeywordScores] = {}

    def best_ids(self, query: CandidateQuery, count: int, conditions: Sequence[Condition]) -> list[str]:
        """Best first, and only those that match a word. Ties keep the gallery's order."""
        points = self._scores(query.text or "").points
        rows = points.top_rows(count, self._scorer.rows_meeting(conditions))
        return self._gallery.ids_of_rows(rows)

    def scores(self, text: str, ids: Sequence[str]) -> np.ndarray:
        """[ids]: from 0 where no word matches, through 1 where all do, to 2 where a field is the whole text."""
        points, point_value = self._scores(text)
        return points.at(self._gallery.rows_of_ids(ids)) * point_value

    def _scores(self, text: str) -> KeywordScores:
        if text not in self._scores_of_text:
            self._scores_of_text[text] = self._scorer.score(text)
        return self._scores_of_text[text]
