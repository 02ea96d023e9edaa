"""Looks words up in WordNet 3.0, for SPICE's synonyms, to tell verbs from nouns, and for what a noun is a kind of.

`scripts/build_wordnet_table.py` builds the tables. See WORDNET-LICENSE.
"""

import json
import lzma
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

# Endings and their replacements, which give a word's stem, in the order in which they are tried.
_REWRITES = (
    *(("s", ""), ("ses", "s"), ("xes", "x"), ("zes", "z"), ("ches", "ch"), ("shes", "sh"), ("men", "man")),
    *(("ies", "y"), ("es", "e"), ("es", ""), ("ed", "e"), ("ed", ""), ("ing", "e"), ("ing", "")),
    *(("er", ""), ("est", ""), ("er", "e"), ("est", "e")),
)

# WordNet puts each synset in one of 45 numbered categories, its lexicographer files.
_VERBS = frozenset(range(29, 44))
_THINGS = frozenset({6, 13, 15, 17})  # nouns for artifacts, food, places and natural objects


@dataclass(frozen=True)
class _WordNetTable:
    synsets: dict[str, list[int]]  # of each word, with "_" for a space
    categories: list[int]  # of each synset
    exceptions: dict[str, list[str]]  # the base forms of each irregular word


@dataclass(frozen=True)
class VisibleNoun:
    """A noun for something that a photo can show."""

    category: str  # of its first sense: animal, artifact, food, object, person, phenomenon, place, plant or substance
    broader: frozenset[str]  # the synonyms and hypernyms of its three most common senses: "dog" for "poodle"


@cache
def synsets(phrase: str) -> frozenset[int]:
    """The synsets of a lower-case phrase and of its stem, in every part of speech."""
    word = phrase.replace(" ", "_")
    return frozenset(synset for form in (word, *stems(word)) for synset in _table().synsets.get(form, ()))


def stems(word: str) -> list[str]:
    """An irregular word's base forms. For a regular word, the first result of `_REWRITES` that is in WordNet."""
    table = _table()
    if word in table.exceptions:
        return table.exceptions[word]
    if word.endswith("ss") or len(word) <= 2:
        return []
    rewritten = (word.removesuffix(ending) + base for ending, base in _REWRITES if word.endswith(ending))
    return [stem for stem in rewritten if stem in table.synsets][:1]


def can_be_verb(word: str) -> bool:
    """Whether the word is a form of some verb."""
    return any(_table().categories[synset] in _VERBS for synset in synsets(word))


def can_be_thing(word: str) -> bool:
    """Whether this exact form, unstemmed, names a visible thing: "building" does, "yawning" does not."""
    return any(_table().categories[synset] in _THINGS for synset in _table().synsets.get(word, ()))


@cache
def visible_noun(lemma: str) -> VisibleNoun | None:
    """None for a name, an unknown word, and a noun whose first sense is abstract, such as "trick"."""
    if lemma not in _nouns():
        return None
    category, *broader = _nouns()[lemma].split()
    return VisibleNoun(category, frozenset(broader))


@cache
def _nouns() -> dict[str, str]:
    nouns: dict[str, str] = _read("wordnet_nouns.json.xz")["nouns"]
    return nouns


def _read(name: str) -> Any:
    return json.loads(lzma.decompress(Path(__file__).with_name(name).read_bytes()))


@cache
def _table() -> _WordNetTable:
    stored = _read("wordnet.json.xz")
    table = _WordNetTable(synsets={}, categories=[], exceptions=stored["exceptions"])
    for category, word_lists in stored["synsets"].items():
        for words in word_lists:
            for word in words.split():
                table.synsets.setdefault(word, []).append(len(table.categories))
            table.categories.append(int(category))
    return table
