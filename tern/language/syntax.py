"""Parses captions into dependency trees with spaCy, and parses again where it took the main verb for a noun."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tern.language.wordnet import can_be_thing, can_be_verb, synsets

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.tokens import Doc, Token

# Clitics stand alone and hyphenated words stay whole, as in the Penn Treebank. Punctuation is dropped.
_WORD = re.compile(r"'s\b|n't\b|\w+(?=n't\b)|\w+(?:[-&]\w+)*")
MODIFIER_DEPENDENCIES = ("amod", "compound", "nmod", "nummod")  # of a word that describes the noun after it
_FINITE_VERB_TAGS = ("VBZ", "VBP", "VBD", "MD")
_SINGULAR_DETERMINERS = ("a", "an", "another", "one")
# For each word ending, a verb of that form which spaCy never takes for a noun.
_UNAMBIGUOUS_VERBS = {"ing": "going", "s": "carries", "": "carry"}
_CAPTIONS_AT_ONCE = 1024
_SPACY_BATCH_SIZE = 128


def dependency_trees(captions: Sequence[str], nlp: Language) -> Iterator[Doc]:
    """One tree for each caption, in lower case and without punctuation."""
    for start in range(0, len(captions), _CAPTIONS_AT_ONCE):
        batch = captions[start : start + _CAPTIONS_AT_ONCE]
        trees = list(nlp.pipe((_sentence(caption, nlp) for caption in batch), batch_size=_SPACY_BATCH_SIZE))
        missed_verbs = {}  # by row, the verb's position
        for row, tree in enumerate(trees):
            position = _missed_verb(tree)
            if position is not None:
                missed_verbs[row] = position
        hinted = (_hint_verb(_sentence(batch[row], nlp), position) for row, position in missed_verbs.items())
        for row, tree in zip(missed_verbs, nlp.pipe(hinted, batch_size=_SPACY_BATCH_SIZE), strict=True):
            if tree[missed_verbs[row]].pos_ == "VERB":
                trees[row] = tree
        yield from trees


def word_spans(caption: str) -> list[tuple[int, int]]:
    """Where each word of the caption's tree starts and ends in `caption.lower()`. The closing full stop has no span."""
    return [word.span() for word in _WORD.finditer(_normalised(caption))]


def _normalised(caption: str) -> str:
    return caption.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def _sentence(caption: str, nlp: Language) -> Doc:
    """The caption's words as one unparsed sentence, closed by the full stop that the model expects."""
    from spacy.tokens import Doc

    words = _WORD.findall(_normalised(caption))
    words.append(".")
    return Doc(nlp.vocab, words, sent_starts=[position == 0 for position in range(len(words))])


def _hint_verb(sentence: Doc, position: int) -> Doc:
    """Make the word at `position` read as a verb by setting its `norm`. Its text and lemma stay as they are."""
    word = sentence[position]
    word.norm_ = next(verb for ending, verb in _UNAMBIGUOUS_VERBS.items() if word.text.endswith(ending))
    return sentence


def _missed_verb(tree: Doc) -> int | None:
    """In a tree without a finite verb, the position of a noun that is more likely the verb.

    Trained on news, spaCy reads "a dog splashes" as it would "a tax cut".
    """
    if any(token.tag_ in _FINITE_VERB_TAGS for token in tree):
        return None
    for token in tree[1:]:
        if token.tag_.startswith("NN") and _acts_as_verb(token) and can_be_verb(token.text):
            return token.i
    return None


def _acts_as_verb(noun: Token) -> bool:
    """Whether the grammar around a word that was tagged as a noun suggests a verb."""
    previous = noun.nbor(-1)
    if synsets(f"{previous.text} {noun.text}") and not noun.text.endswith("ing"):  # "tennis rackets"
        return False
    ends_compound = previous.tag_.startswith("NN") or previous.dep_ == "compound"
    return _agrees_with_subject(noun) or (ends_compound and (_defies_determiner(noun) or _is_participle(noun)))


def _agrees_with_subject(noun: Token) -> bool:
    """Whether spaCy gave the noun a subject with which it would agree as a verb, as in "two men cheer"."""
    subjects = [child for child in noun.lefts if child.dep_ == "nsubj"]
    are_plural = any(subject.tag_.endswith("S") or subject.conjuncts for subject in subjects)
    return bool(subjects) and (noun.text.endswith("ing") or are_plural != noun.text.endswith("s"))


def _defies_determiner(noun: Token) -> bool:
    """Whether a plural follows a singular determiner, as in "a dog splashes" but not "a helmet and knee pads"."""
    if not (noun.tag_.endswith("S") and noun.text.endswith("s")):
        return False
    for token in reversed(noun.doc[noun.left_edge.i : noun.i]):
        if token.text in _SINGULAR_DETERMINERS:
            return True
        ends_phrase = token.pos_ == "NOUN" and token.nbor().pos_ in ("CCONJ", "ADP")
        if ends_phrase or token.pos_ == "NUM":
            return False
    return False


def _is_participle(noun: Token) -> bool:
    """Whether an -ing noun is really a participle, as in "a dog yawning" but not "a brick building"."""
    return noun.text.endswith("ing") and noun.dep_ not in ("compound", "amod") and not can_be_thing(noun.text)
