"""A caption's partial graph of objects, attributes and relations, and how well images' graphs satisfy it."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import scipy  # which imports its slow parts only on first use

from tern.language.parser import SceneTuple, parse_captions
from tern.language.spacy_model import find_spacy_model
from tern.rerank.layout import Layout
from tern.rerank.prompts import ATTRIBUTE_PROMPTS
from tern.rerank.words import ATTRIBUTE_WORDS, CLASS_WORDS, NUMBERS, PLACEMENT_WORDS

_ATTRIBUTE_COLUMNS = {name: column for column, name in enumerate(ATTRIBUTE_PROMPTS)}
_DETAIL_WEIGHT = 0.5  # of an attribute or a relation, where an object has 1
_NEAR = 0.3  # of the image's diagonal
# The parser reads a bare "left of" as a verb and "right of" as an adverb, so every wording becomes the one it knows.
_SIDE = re.compile(
    r"\b(?<!what is )(?<!what's )(?:(?:to|on|at) (?:the )?|the )?(?:far )?(left|right)(?:[- ]hand)?(?: side)? of\b"
)


@dataclass(frozen=True)
class CaptionGraph:
    counts: dict[str, int | None]  # by class; None where the caption gives no number
    attributes: list[tuple[str, str]]  # class, attribute
    relations: list[tuple[str, str, str]]  # class, placement, class


@dataclass(frozen=True, kw_only=True)
class CaptionMatches:
    """A caption's graph score and its two terms, [candidates] each."""

    scores: np.ndarray
    local: np.ndarray  # objects, their numbers and their attributes
    edge: np.ndarray  # where they stand


def caption_graphs(captions: Sequence[str], classes: Iterable[str], spacy_model: str | None) -> list[CaptionGraph]:
    """Parse each caption into a graph of the objects in `classes` or `CLASS_WORDS`. Other nouns are ignored."""
    known = {*classes, *CLASS_WORDS.values()}
    worded = [_SIDE.sub(r"to the \1 of", " ".join(caption.lower().split())) for caption in captions]
    return [graph_of(tuples, known) for tuples in parse_captions(worded, _parser(spacy_model))]


def graph_of(tuples: Sequence[SceneTuple], classes: set[str]) -> CaptionGraph:
    """
    >>> graph_of([("man",), ("man", "two"), ("man", "sit on", "bench"), ("bench",), ("bench", "wooden")],
    ...          {"person", "bench"})  # doctest: +NORMALIZE_WHITESPACE
    CaptionGraph(counts={'person': 2, 'bench': None}, attributes=[('bench', 'wood')],
                 relations=[('person', 'above', 'bench')])
    """
    nouns = [fact[0] for fact in tuples if len(fact) == 1]
    modifiers = {noun: [fact[1] for fact in tuples if len(fact) == 2 and fact[0] == noun] for noun in nouns}
    class_of = {noun: name for noun in nouns if (name := _class(noun, modifiers[noun], classes))}
    numbers: dict[str, list[int | None]] = {}
    for noun, name in class_of.items():
        numbers.setdefault(name, []).append(next((NUMBERS[m] for m in modifiers[noun] if m in NUMBERS), None))
    # "A man and a woman" are two of a class.
    counts = {name: None if own == [None] else sum(n or 1 for n in own) for name, own in numbers.items()}
    attributes = [
        (name, ATTRIBUTE_WORDS[word])
        for noun, name in class_of.items()
        for word in modifiers[noun]
        if word in ATTRIBUTE_WORDS
    ]
    relations = [
        (class_of[fact[0]], placement, class_of[fact[2]])
        for fact in [*tuples, *_by_sides(tuples)]
        if len(fact) == 3 and fact[0] in class_of and fact[2] in class_of and (placement := _placement(fact[1]))
    ]
    return CaptionGraph(counts, attributes, relations)


def match_caption(graph: CaptionGraph, candidates: Layout) -> CaptionMatches:
    """Score candidates by the weighted share of the caption's facts that hold in them; 0 if it states none."""
    members = {name: candidates.classes == name.encode() for name in graph.counts}  # [candidates, objects] each
    objects = [_count_agreement(members[name].sum(1), count) for name, count in graph.counts.items()]
    attributes = [
        (scipy.special.expit(candidates.attributes[..., _ATTRIBUTE_COLUMNS[attribute]]) * members[name]).max(1)
        for name, attribute in graph.attributes
    ]
    others = ~np.eye(candidates.real.shape[1], dtype=bool)
    relations = [
        (_PLACEMENTS[placement](candidates) & members[one][:, :, None] & members[other][:, None] & others).any((1, 2))
        for one, placement, other in graph.relations
    ]
    nothing = np.zeros(len(candidates.real))
    local, edge = sum(objects, nothing) + _DETAIL_WEIGHT * sum(attributes, nothing), sum(relations, nothing)
    most_local = max(len(objects) + _DETAIL_WEIGHT * len(attributes), 1)
    return CaptionMatches(
        scores=(local + _DETAIL_WEIGHT * edge) / (most_local + _DETAIL_WEIGHT * len(relations)),
        local=local / most_local,
        edge=edge / max(len(relations), 1),
    )


@cache
def _parser(spacy_model: str | None) -> Any:
    return find_spacy_model(spacy_model).load()


def _class(noun: str, modifiers: list[str], classes: set[str]) -> str | None:
    """The noun's object class, or None. Compounds are tried first, since a hot dog is no dog."""
    phrases = [*(f"{modifier} {noun}" for modifier in modifiers), noun]
    return next((name for phrase in phrases for name in (phrase, CLASS_WORDS.get(phrase)) if name in classes), None)


def _by_sides(tuples: Sequence[SceneTuple]) -> list[SceneTuple]:
    """Relations by side, which the parser splits: (dog, to, left) and (left, of, cat) give (dog, left of, cat)."""
    relations = [fact for fact in tuples if len(fact) == 3]
    return [
        (one, f"{side} of", other)
        for one, _, side in relations
        for same, of, other in relations
        if (same, of) == (side, "of")
    ]


def _placement(relation: str) -> str | None:
    """The spatial relation that the longest known ending names: "near" for "sit next to". None if there is none."""
    words = relation.split()
    endings = (" ".join(words[start:]) for start in range(len(words)))
    return next((PLACEMENT_WORDS[ending] for ending in endings if ending in PLACEMENT_WORDS), None)


def _count_agreement(found: np.ndarray, stated: int | None) -> np.ndarray:
    return np.minimum(found, 1) if stated is None else np.minimum(found, stated) / np.maximum(found, stated)


def _offsets(layout: Layout) -> np.ndarray:
    return layout.centres[:, :, None] - layout.centres[:, None]


# [candidates, objects, objects]: whether one object is so placed to another.
_PLACEMENTS: dict[str, Callable[[Layout], np.ndarray]] = {
    "above": lambda layout: (_offsets(layout)[..., 1] < 0) & (layout.overlaps() > 0),
    "below": lambda layout: (_offsets(layout)[..., 1] > 0) & (layout.overlaps() > 0),
    "touching": lambda layout: layout.overlaps() > 0,
    "near": lambda layout: np.linalg.norm(_offsets(layout), axis=-1) < _NEAR,
    "left": lambda layout: _offsets(layout)[..., 0] < 0,
    "right": lambda layout: _offsets(layout)[..., 0] > 0,
}
