"""Finds the noun phrases of an English text, such as "red shirt" and "yellow board", and how they are related."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tern.language.parser import SceneTuple, single_objects, tree_tuples
from tern.language.syntax import MODIFIER_DEPENDENCIES, dependency_trees
from tern.language.wordnet import synsets

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.tokens import Doc, Span, Token

_DETERMINER_TAGS = ("DT", "PRP$")  # articles and possessives
_POSITIONS = ("left", "right", "front", "top", "bottom", "side", "middle")
_SHORT_NOUNS = ("tv", "pc", "cd", "dj", "ox")
_LEAST_ENGLISH_FRACTION = 0.75
# spaCy reads a bare "left of" as a verb and "right of" as an adverb, so every such wording is rewritten as
# "to the left of" or "to the right of".
_LEFT_OR_RIGHT_OF = re.compile(
    r"\b(?<!what is )(?<!what's )(?:(?:to|on|at) (?:the )?|the )?(?:far )?(left|right)(?:[- ]hand)?(?: side)? of\b"
)


@dataclass(frozen=True)
class Phrase:
    """A noun with the words before it that describe it."""

    text: str  # in lower case, without a leading article or possessive
    noun: str  # the lemma, by which the text's tuples name it
    has_attribute: bool  # an adjective, another noun or a number


@dataclass(frozen=True)
class ParsedText:
    """Both lists are in the order of the words, without repeats, and empty for a text in another language.

    They leave out what the text says is not there.
    """

    phrases: list[Phrase]
    tuples: list[SceneTuple]  # as in `parse_captions`, and (dog, one) for "one dog"
    uncounted: frozenset[str] = frozenset()  # nouns whose tuples do not give their number


def parse_texts(texts: Sequence[str], nlp: Language) -> list[ParsedText]:
    normalised = [_LEFT_OR_RIGHT_OF.sub(r"to the \1 of", " ".join(text.lower().split())) for text in texts]
    return [_parsed(tree) for tree in dependency_trees(normalised, nlp)]


def _parsed(tree: Doc) -> ParsedText:
    if not is_english(tree):
        return ParsedText([], [])
    chunks = [chunk for chunk in tree.noun_chunks if _names_something(chunk.root)]
    present = [chunk for chunk in chunks if not _is_negated(chunk.root)]
    phrases = [_phrase(chunk) for chunk in present]
    absent = {_phrase(chunk).noun for chunk in chunks} - {phrase.noun for phrase in phrases}
    tuples = [words for words in tree_tuples(tree) + single_objects(tree) if absent.isdisjoint(words[::2])]
    return ParsedText(list(dict.fromkeys(phrases)), tuples, _uncounted([chunk.root for chunk in present]))


def _is_negated(noun: Token) -> bool:
    """True for the cars of "no cars" and of "without people or cars"."""
    has_no = any(child.text == "no" for child in noun.children)
    if has_no or noun.head.text == "without":
        return True
    follows_or = any(sibling.text in ("or", "nor") for sibling in noun.head.children)
    return noun.dep_ == "conj" and follows_or and _is_negated(noun.head)


def _uncounted(nouns: Sequence[Token]) -> frozenset[str]:
    """A plural without a number, and a noun that is named twice, since the tuples merge its mentions."""
    mentions = Counter(noun.lemma_.lower() for noun in nouns)
    uncounted = {lemma for lemma, times in mentions.items() if times > 1}
    for noun in nouns:
        if noun.tag_ in ("NNS", "NNPS") and not any(child.dep_ == "nummod" for child in noun.children):
            uncounted.add(noun.lemma_.lower())
    return frozenset(uncounted)


def _names_something(noun: Token) -> bool:
    """False for a pronoun, and for the "top" of "on top of"."""
    return noun.pos_ != "PRON" and not (noun.text in _POSITIONS and noun.nbor().text == "of")


def _phrase(chunk: Span) -> Phrase:
    if len(chunk) > 1 and chunk[0].tag_ in _DETERMINER_TAGS:
        chunk = chunk[1:]
    has_attribute = any(token.dep_ in MODIFIER_DEPENDENCIES for token in chunk[:-1])
    return Phrase(chunk.text.replace(" 's", "'s"), chunk.root.lemma_.lower(), has_attribute)


def is_english(tree: Doc) -> bool:
    """Whether most words are English ones. The parser would cut any other language into chunks at random."""
    words = [token for token in tree if token.is_alpha]
    return sum(map(_is_english_word, words)) >= _LEAST_ENGLISH_FRACTION * len(words)


def _is_english_word(word: Token) -> bool:
    if word.is_stop or word.text in _SHORT_NOUNS:
        return True
    # WordNet lists most pairs of letters as abbreviations, such as "un" and "la".
    return len(word) > 2 and bool(synsets(word.text))
