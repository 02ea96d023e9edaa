"""Two-stage ranking for one encoded query: take candidates by a single vector, then rescore them with the model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from tern.errors import TernError
from tern.index.candidates import CandidateQuery, Candidates, candidates_for_top_ten
from tern.index.conditions import Condition
from tern.index.gallery import Gallery
from tern.index.items import Item
from tern.index.queries import Match
from tern.index.query_encoding import QueryPart
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding

_MIN_STD = 1e-6


class ScoredItem(NamedTuple):
    item: Item
    score: float


def best_first(ids: Sequence[str], scores: np.ndarray, count: int | None = None) -> dict[str, float]:
    """The `count` highest of `scores`, [ids], by id. Ties keep their order."""
    order = np.argsort(-scores, kind="stable")[:count]
    return {ids[position]: score for position, score in zip(order.tolist(), scores[order].tolist(), strict=True)}


def scored_items(gallery: Gallery, scores: Mapping[str, float]) -> list[ScoredItem]:
    items = gallery.items(list(scores)) if scores else []
    return [ScoredItem(item, scores[item.id]) for item in items]


@dataclass(frozen=True)
class ModelRanker:
    """Ranks a gallery for one query.

    The parts of a query, such as a text and a photo, score on different scales. So where there are several, each
    part's score s becomes a z-score over a sample of the gallery, and the total is
    sum(weight * (s - mean) / std) / (the number of parts with a positive weight).
    """

    model: DualEncoder
    gallery: Gallery
    candidates: Candidates
    parts: Sequence[QueryPart]
    text: str | None = None  # the query's raw text, which a source of candidates may use for keyword search

    def top(self, count: int, conditions: Sequence[Condition]) -> list[ScoredItem]:
        """The `count` best items that meet all `conditions`, best first. Ties keep the gallery's order."""
        return scored_items(self.gallery, self.top_scores(count, conditions))

    def top_scores(self, count: int, conditions: Sequence[Condition]) -> dict[str, float]:
        """As `top`, but only each id's score."""
        # The number of candidates grows in proportion to `count`, so that the last result is as reliable as the tenth.
        candidates_per_part = candidates_for_top_ten(self.model) * max(count, 10) // 10
        query = replace(self._candidate_query, top=count)
        ids = self.candidates.best_ids(query, candidates_per_part * len(self.parts), conditions)
        if not isinstance(ids, Collection) or isinstance(ids, str) or not all(isinstance(each, str) for each in ids):
            name = type(self.candidates).__name__
            raise TernError(f"{name}.best_ids must return a list of ids, as strings; got {ids!r:.80}.")
        ids = self.gallery.known_ids(ids)
        return best_first(ids, self.scores(ids), count)

    def scores(self, ids: Sequence[str]) -> np.ndarray:
        """[ids]"""
        return self._score(self.gallery.encoding(ids)) if ids else np.zeros(0)

    def matched(self, ids: Sequence[str]) -> list[Match | None]:
        """None for each, since no words were searched."""
        return [None for _ in ids]

    @cached_property
    def mean_and_std(self) -> tuple[float, float]:
        """Of the scores of a sample of the gallery."""
        scores = self._score(self.gallery.sample)
        return float(scores.mean()), max(float(scores.std()), _MIN_STD)

    @cached_property
    def _candidate_query(self) -> CandidateQuery:
        """Several parts become one vector, sum(weight * vector / std), to mirror how their scores are combined."""
        vectors = np.concatenate([part.encoding.vectors.numpy() for part in self.parts])  # [parts, width]
        if len(self.parts) == 1:
            (part,) = self.parts
            words = part.encoding.tokens.values.numpy() if part.kind == "text" and part.encoding.tokens else None
            return CandidateQuery(np.ascontiguousarray(vectors[0]), self.text, words)
        stds = (self.gallery.sample.vectors.numpy() @ vectors.T).std(0).clip(min=_MIN_STD)
        weights = np.array([part.weight for part in self.parts])
        return CandidateQuery(((weights / stds) @ vectors).astype(np.float32), self.text)

    @cached_property
    def _device(self) -> torch.device:
        return self.model.device  # which walks through the model's modules

    @cached_property
    def _sample_scores(self) -> list[np.ndarray]:
        return [self._score_part(part, self.gallery.sample) for part in self.parts]

    def _score(self, items: Encoding) -> np.ndarray:
        """[items]"""
        if len(self.parts) == 1:
            return self._score_part(self.parts[0], items)
        terms = [
            part.weight * (self._score_part(part, items) - sample.mean()) / max(sample.std(), _MIN_STD)
            for part, sample in zip(self.parts, self._sample_scores, strict=True)
        ]
        positive_parts = [part for part in self.parts if part.weight > 0]
        return np.sum(terms, axis=0) / len(positive_parts)

    @torch.no_grad()
    def _score_part(self, part: QueryPart, items: Encoding) -> np.ndarray:
        """[items]"""
        if part.kind == "vector":
            return (items.vectors @ part.encoding.vectors[0]).numpy()
        query = part.encoding.to(self._device)
        items = items.to(self._device)
        if self.gallery.name == "captions":  # `score` takes (texts, images), and here the items are the texts
            scores = self.model.scorer.score(items, query)
        elif part.kind == "text":
            scores = self.model.scorer.score(query, items)
        else:
            scores = self.model.scorer.score_images(query, items)
        return scores.flatten().cpu().numpy()
