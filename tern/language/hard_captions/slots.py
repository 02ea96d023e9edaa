"""Finds the slots of a caption: the words for its attributes, objects and relations, which may be changed."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

from tern.language.hard_captions import lexicon
from tern.language.parser import SceneTuple, tree_tuples
from tern.language.phrases import is_english
from tern.language.syntax import MODIFIER_DEPENDENCIES, word_spans
from tern.language.wordnet import visible_noun

if TYPE_CHECKING:
    from spacy.tokens import Doc, Token

ATTRIBUTE, OBJECT, RELATION = "attribute", "object", "relation"

_NOUN_ROLES = ("nsubj", "nsubjpass", "dobj", "pobj", "conj", "attr", "ROOT")
_BACK_REFERENCES = ("he", "his", "him", "himself", "she", "her", "herself", "it", "its", "itself", "who")
_COMPARISONS = ("another", "other", "others", "one", "both")  # these depend on a noun or a number elsewhere
_NEGATIONS = ("no", "not", "n't", "without", "or")  # under these, a caption with a changed word may stay true
_PREPOSITION_STARTS = {text.split()[0] for text in lexicon.PREPOSITIONS.places}
_LONGEST_PREPOSITION = 3  # words


class Slot(NamedTuple):
    """A word, or a preposition of several words, with its surroundings. All texts are in lower case."""

    part: str  # of the scene graph: ATTRIBUTE, OBJECT or RELATION
    start: int  # in the caption's characters
    end: int
    text: str
    lemma: str
    before: str  # the word or punctuation on either side, with "a" for "an"
    after: str
    partner: str  # what it is said of or with: an attribute's noun, a noun's verb or preposition, a relation's object
    grammar: str  # all that another word must agree with, such as the number and the article


class ParsedCaption(NamedTuple):
    """Empty, apart from its words, for a text that is not English."""

    is_english: bool
    words: list[str]  # every word, its lemma, and the prepositions of several words
    tuples: list[SceneTuple]
    slots: list[Slot]
    pairs: list[tuple[int, int]]  # of slots that may change places, as far as grammar goes


def parse_caption(caption: str, tree: Doc) -> ParsedCaption:
    """`tree` is the caption's, from `dependency_trees`."""
    words = [word for token in tree[:-1] for word in (token.text, token.lemma_.lower())]
    words += [text for token in tree if (text := _preposition_at(token))]
    words = list(dict.fromkeys(words))
    if not is_english(tree):
        return ParsedCaption(False, words, [], [], [])
    tuples = tree_tuples(tree)
    # A few letters grow in lower case, which would shift the words' spans.
    if len(caption.lower()) != len(caption) or any(word in _NEGATIONS for word in words):
        return ParsedCaption(True, words, tuples, [], [])
    finder = _SlotFinder(caption, tree, tuples)
    slots = dict(finder.slots())
    numbers = {token: number for number, token in enumerate(slots)}
    pairs = [
        (numbers[first], numbers[second])
        for first, second in combinations(slots, 2)
        if slots[first].grammar == slots[second].grammar and finder.may_swap(slots[first].part, first, second)
    ]
    return ParsedCaption(True, words, tuples, list(slots.values()), pairs)


class _SlotFinder:
    def __init__(self, caption: str, tree: Doc, tuples: list[SceneTuple]) -> None:
        self.caption = caption.lower()
        self.names = _names(caption)
        self.tree = tree
        self.tuples = tuples
        self.spans = word_spans(caption)
        self.lemmas = [token.lemma_ for token in tree]
        self.pronouns = _words_among(tree, _BACK_REFERENCES)
        self.compares = bool(_words_among(tree, _COMPARISONS))

    def slots(self) -> Iterator[tuple[Token, Slot]]:
        taken_until = 0
        for token in self.tree[:-1]:
            if token.i < taken_until or token.i in self.names:
                continue
            slot = self._attribute(token) or self._object(token) or self._verb(token) or self._preposition(token)
            if slot:
                taken_until = token.i + len(slot.text.split())
                yield token, slot

    def may_swap(self, part: str, first: Token, second: Token) -> bool:
        if part == RELATION or second in first.conjuncts:
            return False
        if part == ATTRIBUTE:
            return _described_noun(first) != _described_noun(second)
        if self.pronouns and lexicon.is_living(first.lemma_):  # a swap would leave "his" with the woman
            return False
        # spaCy often misses a conjunct, as in "a man in a hat and a woman".
        return not any(word.text == "and" for word in self.tree[max(second.left_edge.i - 1, 0) : second.i])

    def _attribute(self, word: Token) -> Slot | None:
        if word.text not in lexicon.ATTRIBUTES or (word.pos_ == "NUM" and (self.compares or word.dep_ != "nummod")):
            return None
        noun = _described_noun(word)
        if noun is None or (word.pos_ == "NOUN" and word.dep_ not in (*MODIFIER_DEPENDENCIES, "conj", "acomp", "pobj")):
            return None
        if word.text in lexicon.COLOURS and word.i < noun.i and lexicon.is_person(noun.lemma_):
            return None  # the colour of someone's skin or hair, which no other colour may stand in for
        return self._slot(ATTRIBUTE, word, word.text, noun.lemma_, ATTRIBUTE)

    def _object(self, noun: Token) -> Slot | None:
        lemma = noun.lemma_
        if noun.tag_ not in ("NN", "NNS") or noun.dep_ not in _NOUN_ROLES or (lemma,) not in self.tuples:
            return None
        is_repeated = self.lemmas.count(lemma) > 1
        if not visible_noun(lemma) or lemma in lexicon.VAGUE_NOUNS or is_repeated or noun.nbor().text == "of":
            return None
        if lexicon.is_living(lemma) and self.compares:
            return None
        articles = [child.text for child in noun.lefts if child.dep_ in ("det", "poss")]
        grammar = [noun.tag_, *map(_without_an, articles)]
        if lexicon.is_living(lemma):
            grammar += ["living", *self.pronouns]
        return self._slot(OBJECT, noun, lemma, _governor(noun), " ".join(grammar))

    def _verb(self, verb: Token) -> Slot | None:
        is_attribute = verb.dep_ in MODIFIER_DEPENDENCIES or verb.tag_ == "VBN"
        if verb.pos_ != "VERB" or verb.lemma_ not in lexicon.VERBS or is_attribute:
            return None
        # Its subject and its object, since a dog does not throw what a boy does.
        said = next((found for found in self.tuples if len(found) > 1 and found[1].split()[0] == verb.lemma_), None)
        if said is None:
            return None
        subject = visible_noun(said[0])
        grammar = f"{verb.tag_} {subject.category if subject else said[0]}"
        return self._slot(RELATION, verb, verb.lemma_, said[-1] if len(said) == 3 else "", grammar)

    def _preposition(self, first: Token) -> Slot | None:
        text = _preposition_at(first)
        if not text:
            return None
        last = self.tree[first.i + len(text.split()) - 1]
        target = next((child for child in last.rights if child.dep_ == "pobj"), None)
        if target is None or target.pos_ != "NOUN" or target.lemma_ in lexicon.VAGUE_NOUNS:
            return None
        if text in ("up", "down") and target.lemma_ in lexicon.LEVEL_WAYS:
            return None
        return self._slot(RELATION, first, text, target.lemma_, "preposition", last)

    def _slot(self, part: str, first: Token, lemma: str, partner: str, grammar: str, last: Token | None = None) -> Slot:
        end = (first if last is None else last).i
        text = self.tree[first.i : end + 1].text
        before = self._gap(first.i) or _without_an(first.nbor(-1).text) if first.i else ""
        after = _without_an(self.tree[end + 1].text)
        if end + 1 < len(self.spans):
            after = self._gap(end + 1) or after
        return Slot(part, self.spans[first.i][0], self.spans[end][1], text, lemma, before, after, partner, grammar)

    def _gap(self, position: int) -> str:
        """Any punctuation before the word at `position`, since the tree has none."""
        return self.caption[self.spans[position - 1][1] : self.spans[position][0]].strip()


def _names(caption: str) -> list[int]:
    """The positions of capitalised words after the first, as in "a Red Sox fan". A title in capitals has no names."""
    spans = word_spans(caption)
    capitalised = [place for place, (start, _) in enumerate(spans) if place and caption[start].isupper()]
    return capitalised if len(capitalised) < len(spans) / 2 else []


def _preposition_at(token: Token) -> str | None:
    """The longest listed preposition that starts here."""
    if token.text not in _PREPOSITION_STARTS:
        return None
    texts = (token.doc[token.i : token.i + length].text for length in range(_LONGEST_PREPOSITION, 0, -1))
    return next((text for text in texts if text in lexicon.PREPOSITIONS), None)


def _described_noun(attribute: Token) -> Token | None:
    """The dog of "a black and white dog" and of "the dog is black", and the man of "a man in black"."""
    word = attribute
    while word.dep_ in (*MODIFIER_DEPENDENCIES, "conj"):
        is_modifier = word.dep_ != "conj"
        word = word.head
        if is_modifier and word.pos_ in ("NOUN", "PROPN") and word.text not in lexicon.ATTRIBUTES:
            return word
    if word.dep_ == "acomp":
        return next((child for child in word.head.lefts if child.dep_ == "nsubj"), None)
    if word.dep_ == "pobj" and word.head.text == "in" and not any(child.dep_ == "det" for child in word.lefts):
        return word.head.head
    return None


def _governor(noun: Token) -> str:
    """The verb or preposition that the noun belongs to."""
    while noun.dep_ == "conj":
        noun = noun.head
    if noun.dep_ == "ROOT":
        return next((child.lemma_ for child in noun.rights if child.pos_ == "VERB"), "")
    if noun.dep_ == "pobj" and noun.head.head.pos_ == "VERB":
        return f"{noun.head.head.lemma_} {noun.head.text}"
    return noun.head.lemma_


def _words_among(tree: Doc, words: tuple[str, ...]) -> list[str]:
    return sorted({token.text for token in tree if token.text in words})


def _without_an(word: str) -> str:
    return "a" if word == "an" else word
