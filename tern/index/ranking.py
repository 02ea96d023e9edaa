"""Ranks a side of an index for one encoded query: a shortlist by single vectors, and then the model's own scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from tern.index.changes import shortlist_length
from tern.index.fields import listed
from tern.index.filters import Condition, equal_to
from tern.index.segments import Side
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding

NOT_WEIGHT = -0.5  # of all the texts to steer away from, where each other part has 1

Ranked = tuple[np.ndarray, np.ndarray]  # rows, best first, and their scores


class Part(NamedTuple):
    kind: str  # text, image or vector
    encoding: Encoding  # of one item
    weight: float = 1.0


@dataclass(frozen=True)
class Ranker:
    """Several parts score on scales of their own, so each is measured in standard deviations over `typical` rows."""

    model: DualEncoder
    side: Side
    is_of_captions: bool
    parts: Sequence[Part]
    typical: Callable[[], Encoding]

    def best(self, count: int, conditions: Sequence[Condition]) -> Ranked:
        # In step with the count, so that the last results are as reliable as the tenth is.
        length = max(count, shortlist_length(self.model) * max(count, 10) // 10) * len(self.parts)
        rows = self.side.nearest(self._vector, length, self.side.matching(conditions))
        scores = self._scores(self.side.encoding(rows)) if len(rows) else np.zeros(0)
        order = np.lexsort((rows, -scores))[:count]
        return rows[order], scores[order]

    @cached_property
    def _vector(self) -> np.ndarray:
        vectors = np.concatenate([part.encoding.vectors.numpy() for part in self.parts])
        if len(self.parts) == 1:
            return np.ascontiguousarray(vectors[0])
        spreads = (self.typical().vectors.numpy() @ vectors.T).std(0).clip(min=1e-6)
        return (np.array([part.weight for part in self.parts]) / spreads @ vectors).astype(np.float32)

    @cached_property
    def _usual(self) -> list[np.ndarray]:
        return [self._part_scores(part, self.typical()) for part in self.parts]

    def _scores(self, candidates: Encoding) -> np.ndarray:
        if len(self.parts) == 1:
            return self._part_scores(self.parts[0], candidates)
        each = zip(self.parts, self._usual, strict=True)
        terms = [p.weight * (self._part_scores(p, candidates) - own.mean()) / max(own.std(), 1e-6) for p, own in each]
        return np.sum(terms, axis=0) / sum(part.weight > 0 for part in self.parts)

    @torch.no_grad()
    def _part_scores(self, part: Part, candidates: Encoding) -> np.ndarray:
        if part.kind == "vector":
            return (candidates.vectors @ part.encoding.vectors[0]).numpy()
        scorer, pair = self.model.scorer, (part.encoding.to(self.model.device), candidates.to(self.model.device))
        score = scorer.score if part.kind == "text" or self.is_of_captions else scorer.score_images
        return score(*(pair[::-1] if self.is_of_captions else pair)).flatten().cpu().numpy()


def best_of_each_group(
    best: Callable[[int, Sequence[Condition]], Ranked],
    side: Side,
    field: str | None,
    count: int,
    conditions: Sequence[Condition],
    left_out: int | None,
) -> Ranked:
    """Each round asks again without the groups that were found, so a group of any size costs one round at most.

    A row without the field is a group of its own, and one with a list belongs to the group of each value.
    """
    found, seen = dict[int, float](), list[object]()
    while True:
        others = [equal_to(field, seen, is_negated=True)] if field and seen else []
        asked = (2 * count if field else count) + (left_out is not None)
        rows, scores = best(asked, [*conditions, *others])
        groups = [listed(item.fields.get(field)) for item in side.items(rows)] if field else [[]] * len(rows)
        for row, score, values in zip(rows.tolist(), scores.tolist(), groups, strict=True):
            if row != left_out and not any(value in seen for value in values):
                found[row] = score
                seen += values
        if len(found) >= count or len(rows) < asked:
            order = sorted(found, key=lambda row: -found[row])[:count]
            return np.array(order, int), np.array([found[row] for row in order])
