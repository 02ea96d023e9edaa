"""Scores every row of a gallery by how much of a query its text fields hold.

A row's score is its coverage, sum(idf * credit) / sum(idf) over the query's words, plus 1 if a field equals the query.
Unlike BM25's, this scale is the same for every query, so it can be blended with a model's scores. A word that no row
has counts with the mean idf of the others: a query in another language scores low, even if one of its words matches.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tern.index.conditions import Condition
from tern.index.keywords.analysis import Word, part_term, stem, whole_text_term, words_of
from tern.index.keywords.bitmaps import BitSlicedSums, bitmap_of, count_rows, empty_bitmap
from tern.index.segments import SegmentList

# The credit for a word is 1, times each of these that applies.
_PART_CREDIT = 0.8  # it matches only as part of a compound word: "shirt" in "T-shirt"
_TYPO_CREDIT = 0.7
_LATER_FIELD_CREDIT = 0.8  # it is not in the first text field

_TYPO_LENGTHS = range(4, 41)  # of a word or its correction. Shorter words are one typo away from too many others
_MAX_KEYWORDS = 32
_POINTS = 95  # for all keywords together. Scores are counted in whole points, so that they add up as bitmaps


class KeywordScores(NamedTuple):
    """A row's score is its points times `point_value`: from 0 to 2."""

    points: BitSlicedSums
    point_value: float


Credits = dict[str, float]  # the terms that match one word of a query, each with the credit that it earns
Matches = dict[float, np.ndarray]  # for each credit, the bitmap of the live rows that earn it


class KeywordScorer:
    """Searches `fields`, in their order of importance. Any other text field has no effect on a score."""

    def __init__(self, segments: SegmentList, fields: Sequence[str]) -> None:
        self._segments = segments
        self._fields = fields
        self._indexes = [segment.keywords.index for segment in segments.segments if segment.keywords]
        self._row_count = sum(record.rows for record in segments.records)  # including deleted rows
        self._live_rows = self.rows_meeting(())

    def rows_meeting(self, conditions: Sequence[Condition]) -> np.ndarray | None:
        """The bitmap of the live rows that meet all `conditions`. None stands for all rows."""
        masks = self._segments.masks(conditions)
        if all(mask is None for mask in masks):
            return None
        sizes = [record.rows for record in self._segments.records]
        filled = [np.ones(size, bool) if mask is None else mask for size, mask in zip(sizes, masks, strict=True)]
        return bitmap_of(np.concatenate(filled))

    def score(self, query: str) -> KeywordScores:
        words = words_of(query)
        keyword_matches = list(self._match_keywords(words))
        found = [matches for matches in keyword_matches if matches]
        if not found:
            return KeywordScores(BitSlicedSums([]), 0.0)

        idfs = np.array([self._idf(matches) for matches in found])
        keyword_points = np.ceil(_POINTS * idfs / idfs.sum()).astype(int).tolist()
        terms = list(_points_of(self._match({whole_text_term(words): 1.0}), sum(keyword_points)))
        for matches, full_points in zip(found, keyword_points, strict=True):
            terms += _points_of(matches, full_points)
        return KeywordScores(BitSlicedSums(terms), len(found) / len(keyword_matches) / sum(keyword_points))

    def _match_keywords(self, words: Sequence[Word]) -> Iterator[Matches]:
        """The matches of each keyword. Each part of a compound word is one, so "wh 1000" is half of "WH-1000XM4"."""
        words = [word for word in dict.fromkeys(words) if word.parts]
        words = [word for word in words if not word.is_stop_word] or words
        remaining = _MAX_KEYWORDS
        for word in words:
            if remaining == 0:
                return
            whole_word = self._match(_credits(word.joined, 1.0)) or self._match(self._corrections(word.joined))
            if not word.is_compound:
                remaining -= 1
                yield whole_word
                continue
            for part in word.parts[:remaining]:
                remaining -= 1
                yield _either(whole_word, self._match({stem(part): _PART_CREDIT, part_term(part): _PART_CREDIT}))

    def _corrections(self, spelling: str) -> Credits:
        """The terms of the words that are one typo away. A number has none, since it would be another number."""
        if spelling.isdigit() or len(spelling) > _TYPO_LENGTHS[-1]:
            return {}
        credits: Credits = {}
        for index in self._indexes:
            for field in self._fields:
                for form in {spelling, stem(spelling)}:  # so that "shrits" also finds "shirt"
                    for correction in index.similar_spellings(field, form):
                        if max(len(form), len(correction)) in _TYPO_LENGTHS:
                            credits |= _credits(correction, _TYPO_CREDIT)
        return credits

    def _match(self, credits: Credits) -> Matches:
        """Empty if no live row has any of the terms."""
        matches: Matches = defaultdict(lambda: empty_bitmap(self._row_count))
        for index, start in zip(self._indexes, self._segments.starts.tolist(), strict=True):
            for position, field in enumerate(self._fields):
                field_credit = 1.0 if position == 0 else _LATER_FIELD_CREDIT
                for term, credit in credits.items():
                    if index.has_term(field, term):
                        index.mark_rows(field, term, matches[credit * field_credit], start)
        if self._live_rows is None:
            return dict(matches)
        live_matches = {credit: bitmap & self._live_rows for credit, bitmap in matches.items()}
        return {credit: bitmap for credit, bitmap in live_matches.items() if count_rows(bitmap)}

    def _idf(self, matches: Matches) -> float:
        """BM25's inverse document frequency, of the commonest way to match."""
        frequency = max(count_rows(bitmap) for bitmap in matches.values())
        return math.log(1 + (len(self._segments) - frequency + 0.5) / (frequency + 0.5))


def _credits(spelling: str, credit: float) -> Credits:
    return {stem(spelling): credit, part_term(spelling): credit * _PART_CREDIT}


def _either(first: Matches, second: Matches) -> Matches:
    return first | second | {credit: first[credit] | second[credit] for credit in first.keys() & second.keys()}


def _points_of(matches: Matches, full_points: int) -> Iterator[tuple[int, np.ndarray]]:
    """Points, each with the rows whose best credit earns them. Any match earns at least one."""
    credited = None
    for credit in sorted(matches, reverse=True):
        rows = matches[credit] if credited is None else matches[credit] & ~credited
        yield max(round(credit * full_points), 1), rows
        credited = rows if credited is None else credited | rows
