"""Turns a parsed text into statements about objects, their numbers and their places, which an image can bear out.

This is the text's side of an Attribute-Graph. A node is a class that the detector knows, or else a phrase, which
stands where its best region is.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tern.language.parser import SceneTuple
from tern.language.phrases import Phrase
from tern.rerank.text.vocabulary import CLASS_WORDS, DIRECTION_WORDS, NUMBERS, PLACEMENT_WORDS


@dataclass(frozen=True)
class Relation:
    """Where one object is, relative to another."""

    subject: str  # a class, or the text of a phrase
    placement: str  # a value of `PLACEMENT_WORDS`
    target: str
    phrases: tuple[int, int] | None = None  # the positions of its two phrases, if it is not between classes


@dataclass(frozen=True)
class Statements:
    """What can be checked of a text."""

    counts: dict[str, int | None]  # by class; None where the text gives no number
    relations: list[Relation]


def statements_of(
    tuples: Sequence[SceneTuple], phrases: Sequence[Phrase], classes: Collection[str], uncounted: Collection[str] = ()
) -> Statements:
    """`phrases` are those that are matched with regions. `classes` is empty if the images have no graphs.

    A class gets no number if any of its nouns is among the `uncounted`.

    >>> statements_of([("man",), ("man", "two"), ("man", "sit on", "bench"), ("bench",)], [], {"person", "bench"})
    ... # doctest: +NORMALIZE_WHITESPACE
    Statements(counts={'person': 2, 'bench': None},
               relations=[Relation(subject='person', placement='above', target='bench', phrases=None)])
    """
    class_of: dict[str, str] = {}
    numbers: dict[str, list[int | None]] = {}  # by class, one for each noun
    for noun in dict.fromkeys(words[0] for words in tuples if len(words) == 1):
        modifiers = [words[1] for words in tuples if len(words) == 2 and words[0] == noun]
        name = _object_class(noun, modifiers, classes)
        if name is not None:
            class_of[noun] = name
            numbers.setdefault(name, []).append(next((NUMBERS[word] for word in modifiers if word in NUMBERS), None))
    # The nouns of one class add up: "a man and a woman" are two persons.
    counts = {name: None if stated == [None] else sum(n or 1 for n in stated) for name, stated in numbers.items()}
    counts |= {class_of[noun]: None for noun in uncounted if noun in class_of}

    triples = [words for words in tuples if len(words) == 3]
    relations = [_relation(triple, class_of, phrases) for triple in triples + _join_split_relations(triples)]
    return Statements(counts, [relation for relation in relations if relation is not None])


def _relation(triple: SceneTuple, class_of: dict[str, str], phrases: Sequence[Phrase]) -> Relation | None:
    """A detector's boxes are tighter than regions, so they are used unless only phrases tell the two objects apart."""
    subject, predicate, target = triple
    wording = _placement_wording(predicate)
    if wording is None:
        return None
    placement = PLACEMENT_WORDS[wording]
    between_phrases = None
    positions = _positions_of(subject, target, phrases)
    if positions is not None and wording in DIRECTION_WORDS:
        between_phrases = Relation(phrases[positions[0]].text, placement, phrases[positions[1]].text, positions)
    if subject not in class_of or target not in class_of:
        return between_phrases
    if between_phrases is not None and class_of[subject] == class_of[target]:  # "a man left of a woman"
        return between_phrases
    return Relation(class_of[subject], placement, class_of[target])


def _positions_of(subject: str, target: str, phrases: Sequence[Phrase]) -> tuple[int, int] | None:
    """The phrases of two nouns. Of two phrases with one noun, the first is the subject."""
    subjects = [position for position, phrase in enumerate(phrases) if phrase.noun == subject]
    targets = [position for position, phrase in enumerate(phrases) if phrase.noun == target]
    if not subjects or not targets or subjects[0] == targets[-1]:
        return None
    return subjects[0], targets[-1]


def _object_class(noun: str, modifiers: list[str], classes: Collection[str]) -> str | None:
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


def _placement_wording(predicate: str) -> str | None:
    """The predicate's longest ending that names a placement, such as "next to" for "sit next to"."""
    words = predicate.split()
    endings = (" ".join(words[start:]) for start in range(len(words)))
    return next((ending for ending in endings if ending in PLACEMENT_WORDS), None)
