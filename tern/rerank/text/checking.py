"""Checks a text's statements in each candidate: against its Attribute-Graph, or the boxes of the text's phrases."""

from dataclasses import dataclass

import numpy as np

from tern.rerank.graph.padded import PaddedGraphs
from tern.rerank.text.statements import Relation, Statements

_RELATION_WEIGHT = 0.5  # that of an object is 1
_NEAR_DISTANCE = 0.3  # between two centres, as a fraction of the image's diagonal
_UNDECIDED = 0.5  # how far a relation holds if the boxes do not tell
# For each direction: the axis, x or y, and the sign of the subject's offset from the target along it.
_DIRECTIONS = {"left": (0, -1), "right": (0, 1), "above": (1, -1), "below": (1, 1)}
_LEAST_OFFSET = 0.05  # between two boxes' centres, as a fraction of the image. A phrase points no more exactly


@dataclass(frozen=True, kw_only=True)
class Checks:
    """How far a text's statements hold, from 0 to 1. All but `relations` are [candidates]."""

    scores: np.ndarray  # the weighted fraction that hold; 0 if there are none
    failed: np.ndarray  # the weighted fraction that do not; 0 if there are none
    local: np.ndarray  # of the objects and their numbers
    edge: np.ndarray  # of the relations
    relations: np.ndarray  # [candidates, relations]

    def verdicts(self, position: int) -> list[bool | None]:
        """Whether each relation holds in one candidate. None where the boxes do not tell."""
        return [None if value == _UNDECIDED else bool(value) for value in self.relations[position]]


def check_statements(statements: Statements, graphs: PaddedGraphs | None, phrase_boxes: np.ndarray) -> Checks:
    """`graphs` are the candidates', if they have any. `phrase_boxes` is [candidates, phrases, 4]."""
    objects = np.zeros(len(phrase_boxes))
    for name, count in statements.counts.items():
        assert graphs is not None
        objects += _count_agreement((graphs.classes == name.encode()).sum(1), count)

    relations = np.zeros((len(phrase_boxes), len(statements.relations)))
    for column, relation in enumerate(statements.relations):
        if relation.phrases is not None:
            relations[:, column] = _holds_between_boxes(phrase_boxes[:, relation.phrases], relation.placement)
        else:
            assert graphs is not None
            relations[:, column] = _holds_between_classes(graphs, relation)

    held = objects + _RELATION_WEIGHT * relations.sum(1)
    stated = len(statements.counts) + _RELATION_WEIGHT * len(statements.relations)
    return Checks(
        scores=held / (stated or 1),
        failed=(stated - held) / (stated or 1),
        local=objects / max(len(statements.counts), 1),
        edge=relations.sum(1) / max(len(statements.relations), 1),
        relations=relations,
    )


def _count_agreement(found: np.ndarray, stated: int | None) -> np.ndarray:
    """[candidates]: the smaller count over the larger. Where no number is stated, one object is enough."""
    if stated is None:
        return np.minimum(found, 1)
    return np.minimum(found, stated) / np.maximum(found, stated)


def _holds_between_boxes(boxes: np.ndarray, direction: str) -> np.ndarray:
    """The subject's and the target's box, [candidates, 2, 4] -> [candidates]. A missing box, NaN, decides nothing."""
    axis, sign = _DIRECTIONS[direction]
    centres = (boxes[..., axis] + boxes[..., axis + 2]) / 2
    offsets = sign * (centres[:, 0] - centres[:, 1])
    return np.select([offsets > _LEAST_OFFSET, offsets < -_LEAST_OFFSET], [1, 0], _UNDECIDED)


def _holds_between_classes(graphs: PaddedGraphs, relation: Relation) -> np.ndarray:
    """[candidates]: whether any two objects of the relation's classes are placed as it says."""
    is_subject = graphs.classes == relation.subject.encode()
    is_target = graphs.classes == relation.target.encode()
    are_distinct = ~np.eye(graphs.mask.shape[1], dtype=bool)
    pairs = is_subject[:, :, None] & is_target[:, None] & are_distinct
    return (pairs & _are_placed(graphs, relation.placement)).any((1, 2))


def _are_placed(graphs: PaddedGraphs, placement: str) -> np.ndarray:
    """[graphs, objects, objects]: whether the first object has this placement relative to the second."""
    offsets = graphs.offsets()
    match placement:
        case "above":
            return (offsets[..., 1] < 0) & (graphs.overlaps() > 0)
        case "below":
            return (offsets[..., 1] > 0) & (graphs.overlaps() > 0)
        case "touching":
            return graphs.overlaps() > 0
        case "near":
            return np.linalg.norm(offsets, axis=-1) < _NEAR_DISTANCE
        case "left":
            return offsets[..., 0] < 0
        case "right":
            return offsets[..., 0] > 0
    raise KeyError(placement)
