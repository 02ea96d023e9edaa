"""The source of candidates that goes by keywords: the images whose text fields hold most of the query."""

import bisect
from collections.abc import Sequence

import numpy as np

from tern.index.candidates import CandidateQuery
from tern.index.conditions import Condition
from tern.index.gallery import Gallery
from tern.index.keywords.scoring import KeywordScorer, KeywordScores


class KeywordCandidates:
    """Made for each search, since it keeps the scores of every text that it has been asked for."""

    def __init__(self, gallery: Gallery, fields: Sequence[str]) -> None:
        self._gallery = gallery
        self._scorer = KeywordScorer(gallery.segments, fields)
        self._scores_of_text: dict[str, KeywordScores] = {}

    def best_ids(self, query: CandidateQuery, count: int, conditions: Sequence[Condition]) -> list[str]:
        """Best first, and only those that match a word. Ties keep the gallery's order."""
        segments = self._gallery.segments
        points = self._scores(query.text or "").points
        if conditions:
            points = points * np.concatenate(segments.masks(conditions))  # type: ignore[arg-type]
        return self._gallery.ids_of_rows(_top_rows(points, count))

    def scores(self, text: str, ids: Sequence[str]) -> np.ndarray:
        """[ids]: from 0 where no word matches, through 1 where all do, to 2 where a field is the whole text."""
        points, point_value = self._scores(text)
        return points[self._gallery.rows_of_ids(ids)] * point_value

    def _scores(self, text: str) -> KeywordScores:
        if text not in self._scores_of_text:
            self._scores_of_text[text] = self._scorer.score(text)
        return self._scores_of_text[text]


def _top_rows(points: np.ndarray, count: int) -> np.ndarray:
    """The `count` rows with the most points, of those that have any. Bisecting for the cutoff is quicker than sorting.

    >>> _top_rows(np.array([0, 5, 9, 5, 5], np.uint8), 3).tolist()
    [2, 1, 3]
    """

    def too_few_exceed(cutoff: int) -> bool:
        return np.count_nonzero(points > cutoff) < count

    cutoff = bisect.bisect_left(range(points.max(initial=0)), True, key=too_few_exceed)
    above = np.flatnonzero(points > cutoff)
    above = above[np.argsort(-points[above].astype(int), kind="stable")]
    if cutoff == 0:
        return above
    return np.concatenate([above, np.flatnonzero(points == cutoff)[: count - len(above)]])
