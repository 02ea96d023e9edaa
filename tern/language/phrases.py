"""Finds the noun phrases of an English text, such as "red shirt" and "yellow board"."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tern.language.syntax import dependency_trees
from tern.language.wordnet import synsets

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.tokens import Doc, Span

_DETERMINER_TAGS = ("DT", "PRP$")  # articles and possessives
_ATTRIBUTE_DEPENDENCIES = ("amod", "compound", "nmod", "nummod")
_LEAST_ENGLISH_FRACTION = 0.75


@dataclass(frozen=True)
class Phrase:
    """A noun with the words before it that describe it."""

    text: str  # in lower case, without a leading article or possessive
    has_attribute: bool  # an adjective, another noun or a number


def parse_phrases(texts: Sequence[str], nlp: Language) -> list[list[Phrase]]:
    """Each text's distinct phrases, in the order of its words. A text in another language has none."""
    return [_tree_phrases(tree) if _is_english(tree) else [] for tree in dependency_trees(texts, nlp)]


def _tree_phrases(tree: Doc) -> list[Phrase]:
    chunks = [chunk for chunk in tree.noun_chunks if chunk.root.pos_ != "PRON"]
    return list(dict.fromkeys(_phrase(chunk) for chunk in chunks))


def _phrase(chunk: Span) -> Phrase:
    if len(chunk) > 1 and chunk[0].tag_ in _DETERMINER_TAGS:
        chunk = chunk[1:]
    has_attribute = any(token.dep_ in _ATTRIBUTE_DEPENDENCIES for token in chunk[:-1])
    return Phrase(chunk.text.replace(" 's", "'s"), has_attribute)


def _is_english(tree: Doc) -> bool:
    """Whether most words are English ones. The parser would cut any other language into chunks at random."""
    words = [token for token in tree if token.is_alpha]
    # WordNet lists most pairs of letters as abbreviations, such as "un" and "la".
    known = [token for token in words if token.is_stop or (len(token) > 2 and synsets(token.text))]
    return len(known) >= _LEAST_ENGLISH_FRACTION * len(words)
