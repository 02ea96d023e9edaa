"""Ranks a gallery for a query with a text: by its words alone, or by photos and words together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tern.index.candidates import CandidateQuery
from tern.index.conditions import Condition
from tern.index.gallery import Gallery
from tern.index.keywords.candidates import KeywordCandidates
from tern.index.queries import Match
from tern.index.ranking import ModelRanker, ScoredItem, best_first, scored_items

# Chosen on the val split of a fashion catalogue, by benchmarks/keywords.py.
WORDS_WEIGHT = 16.0
WORDS_EXPONENT = 2.0

_MIN_PHOTO_Z_SCORE = 1.0  # a photo counts as matching from this many standard deviations above the mean
_MAX_IMAGES_FOR_EXACT_BLEND = 100_000
_DEPTH_GROWTH = 4


@dataclass(frozen=True)
class KeywordRanker:
    """Ranks by the keyword score, so it finds only images that match a word."""

    gallery: Gallery
    keywords: KeywordCandidates
    text: str

    def top(self, count: int, conditions: Sequence[Condition]) -> list[ScoredItem]:
        ids = self.best_ids(count, conditions)
        return scored_items(self.gallery, best_first(ids, self.scores(ids)))

    def matched(self, ids: Sequence[str]) -> list[Match | None]:
        return ["words" for _ in ids]

    def best_ids(self, count: int, conditions: Sequence[Condition]) -> list[str]:
        return self.keywords.best_ids(CandidateQuery(np.zeros(0, np.float32), self.text), count, conditions)

    def scores(self, ids: Sequence[str]) -> np.ndarray:
        return self.keywords.scores(self.text, ids)


@dataclass(frozen=True)
class BlendedRanker:
    """score = the model's score + WORDS_WEIGHT * std * keyword score ** WORDS_EXPONENT.

    `std` is that of the model's scores over a sample of the gallery, so the weight suits any model. An image that
    matches no word keeps the model's score.
    """

    photos: ModelRanker
    words: KeywordRanker
    _photo_scores: dict[str, float] = field(default_factory=dict)  # of all candidates so far, by id

    def top(self, count: int, conditions: Sequence[Condition]) -> list[ScoredItem]:
        """Take ever more candidates from both sources, until no other image can beat `count` of them.

        This is Fagin's threshold algorithm. It can take thousands of candidates in a large gallery, so there each round
        also accepts its `depth` best. The depths do not depend on `count`, so pages never overlap.
        """
        is_large = len(self.photos.gallery) > _MAX_IMAGES_FOR_EXACT_BLEND
        depth = 10 if self.photos.model.scorer.uses_tokens else 32  # late interaction rescores ten images for each
        accepted: dict[str, float] = {}
        while True:
            ranking, threshold = self._rank_candidates(depth, conditions)
            for rank, (image_id, score) in enumerate(ranking.items()):
                if len(accepted) < count and (score >= threshold or (is_large and rank < depth)):
                    accepted.setdefault(image_id, score)
            if len(accepted) == count or threshold == -math.inf:
                return scored_items(self.photos.gallery, accepted)
            depth *= _DEPTH_GROWTH

    def matched(self, ids: Sequence[str]) -> list[Match | None]:
        """For images that `top` has given."""
        mean, std = self.photos.mean_and_std
        z_scores = [(self._photo_scores[image_id] - mean) / std for image_id in ids]
        matched: list[Match | None] = []
        for z_score, keyword_score in zip(z_scores, self.words.scores(ids), strict=True):
            if keyword_score == 0:
                matched.append("photos")
            else:
                matched.append("both" if z_score >= _MIN_PHOTO_Z_SCORE else "words")
        return matched

    def _rank_candidates(self, depth: int, conditions: Sequence[Condition]) -> tuple[dict[str, float], float]:
        """The scores of each source's `depth` best images, best first; and the most that any other image can score."""
        by_photos = self.photos.top_scores(depth, conditions)
        by_words = self.words.best_ids(depth, conditions)
        unscored = [image_id for image_id in by_words if image_id not in by_photos]
        self._photo_scores.update(by_photos)
        self._photo_scores.update(zip(unscored, self.photos.scores(unscored).tolist(), strict=True))

        ids = self.photos.gallery.known_ids([*by_photos, *unscored])  # in the gallery's order, which ties keep
        ranking = best_first(ids, np.array([self._photo_scores[image_id] for image_id in ids]) + self._bonuses(ids))

        has_more_by_photos = len(by_photos) == depth
        has_more_by_words = len(by_words) == depth
        if not has_more_by_photos and not has_more_by_words:
            return ranking, -math.inf
        highest_bonus = self._bonuses(by_words[-1:])[0] if has_more_by_words else 0.0
        return ranking, min(by_photos.values(), default=math.inf) + highest_bonus

    def _bonuses(self, ids: Sequence[str]) -> np.ndarray:
        _, std = self.photos.mean_and_std
        return WORDS_WEIGHT * std * self.words.scores(ids) ** WORDS_EXPONENT
