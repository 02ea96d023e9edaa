"""Parses a text query into a partial Attribute-Graph, and scores how well images' graphs satisfy it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # which imports its slow parts only on first use

from tern.language.parser import SceneTuple, parse_captions
from tern.language.spacy_model import load_parser
from tern.rerank.graph.padded import PaddedGraphs
from tern.rerank.graph.prompts import ATTRIBUTE_PROMPTS
from tern.rerank.graph.vocabulary import ATTRIBUTE_WORDS, CLASS_WORDS, NUMBERS, PLACEMENT_WORDS

_ATTRIBUTE_COLUMNS = {name: column for column, name in enumerate(ATTRIBUTE_PROMPTS)}
_DETAIL_WEIGHT = 0.5  # the weight of an attribute or a relation; that of an object is 1
_NEAR_DISTANCE = 0.3  # between two centres, as a fraction of the image's diagonal
# The parser reads a bare "left of" as a verb and "right of" as an adverb, so every such wording is rewritten as
# "to the left of" or "to the right of".
_LEFT_OR_RIGHT_OF = re.compile(
    r"\b(?<!what is )(?<!what's )(?:(?:to|on|at) (?:the )?|the )?(?:far )?(left|right)(?:[- ]hand)?(?: side)? of\b"
)


@dataclass(frozen=True)
class PartialGraph:
    """What a text says of objects in the detector's classes."""

    counts: dict[str, int | None]  # by class; None where the text gives no number
    attributes: list[tuple[str, str]]  # class, attribute
    relations: list[tuple[str, str, str]]  # class, placement, class


@dataclass(frozen=True, kw_only=True)
class TextMatches:
    """A text's graph score and its two terms, [candidates] each, and the relations behind them."""

    scores: np.ndarray
    local: np.ndarray  # objects, their numbers and their attributes
    edge: np.ndarray  # the spatial relations between the objects
    relations_hold: np.ndarray  # bool [candidates, relations]


def parse_text_graphs(texts: Sequence[str], classes: Iterable[str], spacy_model: str | None) -> list[PartialGraph]:
    """Parse each text into a graph of the objects in `classes` or `CLASS_WORDS`. Other nouns are ignored."""
    known_classes = {*classes, *CLASS_WORDS.values()}
    normalised = [_LEFT_OR_RIGHT_OF.sub(r"to the \1 of", " ".join(text.lower().split())) for text in texts]
    parsed = parse_captions(normalised, load_parser(spacy_model), counts_one=True)
    return [graph_of(tuples, known_classes) for tuples in parsed]


def graph_of(tuples: Sequence[SceneTuple], classes: set[str]) -> PartialGraph:
    """Translate a text's scene graph tuples into the classes, attributes and placements that image graphs have.

    >>> graph_of([("man",), ("man", "two"), ("man", "sit on", "bench"), ("bench",), ("bench", "wooden")],
    ...          {"person", "bench"})  # doctest: +NORMALIZE_WHITESPACE
    PartialGraph(counts={'person': 2, 'bench': None}, attributes=[('bench', 'wood')],
                 relations=[('person', 'above', 'bench')])
    """
    class_of: dict[str, str] = {}
    numbers: dict[str, list[int | None]] = {}  # by class, one for each noun
    attributes = []
    for noun in dict.fromkeys(words[0] for words in tuples if len(words) == 1):
        modifiers = [words[1] for words in tuples if len(words) == 2 and words[0] == noun]
        name = _object_class(noun, modifiers, classes)
        if name is None:
            continue
        class_of[noun] = name
        number = next((NUMBERS[word] for word in modifiers if word in NUMBERS), None)
        numbers.setdefault(name, []).append(number)
        attributes += [(name, ATTRIBUTE_WORDS[word]) for word in modifiers if word in ATTRIBUTE_WORDS]

    # The nouns of one class add up: "a man and a woman" are two persons.
    counts = {name: None if stated == [None] else sum(n or 1 for n in stated) for name, stated in numbers.items()}

    triples = [words for words in tuples if len(words) == 3]
    relations = []
    for subject, predicate, target in triples + _join_split_relations(triples):
        placement = _placement(predicate)
        if placement and subject in class_of and target in class_of:
            relations.append((class_of[subject], placement, class_of[target]))
    return PartialGraph(counts, attributes, relations)


def match_text_graph(graph: PartialGraph, candidates: PaddedGraphs) -> TextMatches:
    """Score each candidate by the weighted fraction of the text's statements that hold in it; 0 if there are none."""
    candidate_count, object_count = candidates.mask.shape
    is_class = {name: candidates.classes == name.encode() for name in graph.counts}  # [candidates, objects] each

    objects = np.zeros(candidate_count)
    for name, count in graph.counts.items():
        objects += _count_agreement(is_class[name].sum(1), count)

    attributes = np.zeros(candidate_count)
    for name, attribute in graph.attributes:
        probabilities = scipy.special.expit(candidates.attributes[..., _ATTRIBUTE_COLUMNS[attribute]])
        attributes += (probabilities * is_class[name]).max(1)

    relations_hold = np.zeros((candidate_count, len(graph.relations)), bool)
    are_distinct = ~np.eye(object_count, dtype=bool)
    for column, (subject, placement, target) in enumerate(graph.relations):
        pairs = is_class[subject][:, :, None] & is_class[target][:, None] & are_distinct
        relations_hold[:, column] = (pairs & _are_placed(candidates, placement)).any((1, 2))
    relations = relations_hold.sum(1)

    local = objects + _DETAIL_WEIGHT * attributes
    max_local = max(len(graph.counts) + _DETAIL_WEIGHT * len(graph.attributes), 1)
    return TextMatches(
        scores=(local + _DETAIL_WEIGHT * relations) / (max_local + _DETAIL_WEIGHT * len(graph.relations)),
        local=local / max_local,
        edge=relations / max(len(graph.relations), 1),
        relations_hold=relations_hold,
    )


def _object_class(noun: str, modifiers: list[str], classes: set[str]) -> str | None:
    """The noun's class, or None. Compounds are tried first, so that "hot dog" is not read as "dog"."""
    compounds = [f"{modifier} {noun}" for modifier in modifiers]
    for phrase in [*compounds, noun]:
        for name in (phrase, CLASS_WORDS.get(phrase)):
            if name in classes:
                return name
    return None


def _join_split_relations(triples: Sequence[SceneTuple]) -> list[SceneTuple]:
    """The parser splits some relations: (dog, to, left) and (left, of, cat) give (dog, left of, cat)."""
    joined: list[SceneTuple] = []
    for subject, _, direction in triples:
        for head, predicate, target in triples:
            if head == direction and predicate == "of":
                joined.append((subject, f"{direction} of", target))
    return joined


def _placement(predicate: str) -> str | None:
    """The placement that the predicate's longest known suffix names, such as "near" for "sit next to", or None."""
    words = predicate.split()
    for start in range(len(words)):
        ending = " ".join(words[start:])
        if ending in PLACEMENT_WORDS:
            return PLACEMENT_WORDS[ending]
    return None


def _count_agreement(found: np.ndarray, stated: int | None) -> np.ndarray:
    """[candidates]: the smaller count over the larger. Where no number is stated, one object is enough."""
    if stated is None:
        return np.minimum(found, 1)
    return np.minimum(found, stated) / np.maximum(found, stated)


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
