"""Chooses the failed items that report.html shows, and marks the words in which their captions differ."""

from difflib import SequenceMatcher
from string import punctuation
from typing import NamedTuple

import numpy as np

from tern.evaluation.contrast.evaluation import ContrastEvaluation, ContrastResult

_SHOWN = 4  # items in each list


class Failures(NamedTuple):
    """Some of a group's failed items."""

    failed: int
    total: int
    shown: list[int]  # their numbers among the evaluated items


def failures_by_kind(evaluation: ContrastEvaluation) -> dict[str, Failures]:
    """The model's own failures, for each kind that has any."""
    kinds = np.array(evaluation.items.kinds)
    by_kind = {kind: _failures(evaluation.result, kinds == kind) for kind in evaluation.summary["kinds"]}
    return {kind: failures for kind, failures in by_kind.items() if failures.failed}


def failures_of_reranking(evaluation: ContrastEvaluation) -> Failures | None:
    """The items that the model alone gets right, and that are wrong after reranking."""
    return _failures(evaluation.reranked, evaluation.result.is_right) if evaluation.reranked else None


def marked_words(text: str, other: str) -> list[tuple[str, bool]]:
    """The words of `text`, each with whether `other` lacks it in that place.

    >>> marked_words("A red cat.", "a cat")
    [('A', False), ('red', True), ('cat.', False)]
    >>> [word for word, differs in marked_words("black hat, white shirt", "white hat, black shirt") if differs]
    ['black', 'white']
    """
    words, other_words = ([word.casefold().strip(punctuation) for word in each.split()] for each in (text, other))
    blocks = SequenceMatcher(None, words, other_words).get_matching_blocks()
    shared = {place for start, _, size in blocks for place in range(start, start + size)}
    if len(words) == len(other_words):  # two swapped words are easier to see as such than as one moved stretch
        in_same_place = {place for place, word in enumerate(words) if word == other_words[place]}
        shared = max(in_same_place, shared, key=len)
    return [(word, place not in shared) for place, word in enumerate(text.split())]


def _failures(result: ContrastResult, is_in_group: np.ndarray) -> Failures:
    """The failures by the widest margins are shown, one for each photo."""
    failed = np.flatnonzero(is_in_group & ~result.is_right).tolist()
    worst_by_photo: dict[int, int] = {}
    for number in sorted(failed, key=lambda number: result.scores[number].margin):
        worst_by_photo.setdefault(result.items.clusters[number], number)
    return Failures(len(failed), int(is_in_group.sum()), list(worst_by_photo.values())[:_SHOWN])
