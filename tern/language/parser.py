"""A scene graph parser: turns a caption into its objects, attributes and relations, by rules over spaCy's dependency
tree. The rules approximate the parser of SPICE."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tern.language.syntax import dependency_trees
from tern.runtime.progress import progress

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.tokens import Doc, Token

# Lower-case lemmas: (object,), (object, attribute) or (subject, relation, object).
SceneTuple = tuple[str, ...]

_QUANTITIES = ("lot", "number", "couple", "bunch", "pair", "variety")  # "a lot of X" is about X
_NOUN_LIKE_PRONOUNS = ("someone", "somebody", "something", "everyone", "everybody")
_RELATIVE_PRONOUN_TAGS = ("WDT", "WP")


def parse_captions(captions: Sequence[str], nlp: Language) -> list[list[SceneTuple]]:
    """Each caption's tuples, in the order of its words.

    "Two dogs chase a ball" gives (dog,), (dog, two), (dog, chase, ball) and (ball,). As in SPICE, only a plural has a
    number.
    """
    distinct = list(dict.fromkeys(captions))
    tuples = {}
    with progress("Parsing captions", len(distinct)) as advance:
        for caption, tree in zip(distinct, dependency_trees(distinct, nlp), strict=True):
            tuples[caption] = tree_tuples(tree)
            advance(1)
    return [tuples[caption] for caption in captions]


def tree_tuples(tree: Doc) -> list[SceneTuple]:
    """The distinct tuples of one of `dependency_trees`."""
    return list(dict.fromkeys(_all_tuples(tree)))


def _all_tuples(tree: Doc) -> Iterator[SceneTuple]:
    for token in tree:
        if _is_object(token):
            yield from _noun_tuples(token)
        elif _is_inside_preposition(token):
            yield (_lemma(token),)  # SPICE's parser also lists the "front" of "in front of" as an object
        elif _is_verb(token) and token.dep_ not in ("aux", "auxpass", "amod"):
            yield from _verb_tuples(token)


def single_objects(tree: Doc) -> list[SceneTuple]:
    """(dog, one) for "one dog", but not for "one dog chases another"."""
    if any(token.text in ("another", "other", "others") for token in tree):
        return []
    ones = [token for token in tree if token.dep_ == "nummod" and token.text in ("one", "1")]
    return [(_lemma(one.head), "one") for one in ones if _is_object(one.head)]


def _noun_tuples(noun: Token) -> Iterator[SceneTuple]:
    """The object itself, its modifiers and number, its possessors, and the prepositional phrases under it."""
    name = _lemma(noun)
    yield (name,)
    for modifier in _modifiers(noun):
        yield name, _lemma(modifier)
    if noun.tag_ in ("NNS", "NNPS"):
        for number in _children(noun, "nummod"):
            yield name, number.text
    for owner in _owners(noun):
        yield _lemma(owner), "have", name
    for preposition, target in _prepositional_phrases(noun):
        yield name, preposition, _lemma(target)


def _verb_tuples(verb: Token) -> Iterator[SceneTuple]:
    """Relations between the verb's subjects and objects. A verb without any object is an attribute: (dog, run)."""
    action = _lemma(verb)
    phrase = " ".join([action, *(particle.text for particle in _children(verb, "prt"))])
    relations = [(phrase, target) for target in _objects_under(verb, "dobj")]
    relations += [(f"{phrase} {preposition}", target) for preposition, target in _prepositional_phrases(verb)]
    agents = [agent for by in _children(verb, "agent") for agent in _objects_under(by, "pobj")]
    complements = [word for word in _children(verb, "acomp") if not _opens_preposition(word)]
    stands_alone = action != "be" and not (relations or agents or _children(verb, "xcomp"))
    for subject in map(_lemma, _subjects(verb)):
        for relation, target in relations:
            yield subject, relation, _lemma(target)
        for agent in agents:
            yield _lemma(agent), action, subject
        for complement in complements:
            yield from ((subject, _lemma(adjective)) for adjective in _coordinated(complement))
        if stands_alone:
            yield subject, action


def _modifiers(noun: Token) -> Iterator[Token]:
    """The adjectives and compound parts before a noun. In "light brown dog", both words modify the dog."""
    for modifier in _children(noun, "amod", "compound"):
        yield from _coordinated(modifier)
        for inner in _children(modifier, "amod", "nmod", "npadvmod"):
            yield from _coordinated(inner)


def _owners(noun: Token) -> Iterator[Token]:
    """The noun's possessors: the dog of "the dog's ball". For "its ball", the caption's first object is taken."""
    for possessor in _children(noun, "poss"):
        if possessor.tag_ == "PRP$":
            earlier_objects = [token for token in noun.doc[: possessor.i] if _is_object(token)]
            yield from earlier_objects[:1]
        else:
            yield from _objects(possessor)


def _subjects(verb: Token) -> list[Token]:
    """The verb's stated subject, else the noun that its clause describes, else the main clause's subject."""
    stated = _children(verb, "nsubj", "nsubjpass")
    if any(subject.tag_ not in _RELATIVE_PRONOUN_TAGS for subject in stated):
        return _objects_under(verb, "nsubj", "nsubjpass")
    if verb.dep_ in ("acl", "relcl"):
        return _referents(_described_noun(verb))
    if verb.dep_ in ("conj", "advcl", "xcomp") and _is_verb(verb.head):
        return _subjects(verb.head)
    return []


def _described_noun(clause: Token) -> Token:
    """The noun that a clause describes: the man of "a man in a hat riding a bike", even if spaCy picks the hat."""
    noun = clause.head
    if clause.tag_ == "VBG":
        while noun.dep_ == "pobj" and noun.head.text == "in" and _is_object(noun.head.head):
            noun = noun.head.head
    return noun


def _prepositional_phrases(head: Token) -> Iterator[tuple[str, Token]]:
    """Each preposition under a word, with its object. A preposition may have several words."""
    for preposition in _children(head, "prep", "dative"):
        words = preposition.text
        if words == "to" and preposition.i and preposition.nbor(-1).text == "next":
            words = "next to"
        for noun in _children(preposition, "pobj"):
            if _is_inside_preposition(noun):
                yield from ((f"{words} {noun.text} of", target) for target in _objects_of(noun))
            else:
                yield from ((words, target) for target in _objects(noun))
        for inner, target in _prepositional_phrases(preposition):  # "out of"
            yield f"{words} {inner}", target
    for adverb in _children(head, "advmod", "acomp"):  # spaCy attaches "from" to "away" in "runs away from"
        if adverb.pos_ == "ADV" or _opens_preposition(adverb):
            yield from _prepositional_phrases(adverb)


def _objects_under(head: Token, *dependencies: str) -> list[Token]:
    return [noun for child in _children(head, *dependencies) for noun in _objects(child)]


def _objects(phrase: Token) -> list[Token]:
    """The objects that a noun phrase names: both of "a man and a couple of dogs"."""
    return [noun for conjunct in _coordinated(phrase) for noun in _referents(conjunct)]


def _referents(noun: Token) -> list[Token]:
    """The objects that one noun stands for: itself, or the dogs of "a couple of dogs"."""
    if _is_quantity(noun):
        return _objects_of(noun)
    return [noun] if _is_object(noun) else []


def _objects_of(noun: Token) -> list[Token]:
    """The objects X in "<noun> of X"."""
    prepositions = [child for child in _children(noun, "prep") if child.text == "of"]
    return [target for preposition in prepositions for target in _objects_under(preposition, "pobj")]


def _is_object(token: Token) -> bool:
    """Whether the word is a node of the scene graph."""
    if token.pos_ not in ("NOUN", "PROPN"):
        return token.text in _NOUN_LIKE_PRONOUNS
    return not (_is_modifier(token) or _is_quantity(token) or _is_inside_preposition(token))


def _is_modifier(noun: Token) -> bool:
    if noun.dep_ == "conj":
        return noun.head.dep_ == "amod"
    if noun.dep_ == "compound":
        return noun.head.pos_ != "VERB"  # a "compound" under a verb is really a misparsed subject
    return noun.dep_ == "amod"


def _is_quantity(noun: Token) -> bool:
    return _lemma(noun) in _QUANTITIES and any(child.text == "of" for child in _children(noun, "prep"))


def _is_inside_preposition(noun: Token) -> bool:
    """Whether this is the "front" of "in front of"."""
    return noun.text == "front" and noun.i > 0 and (noun.nbor(-1).text, noun.nbor(1).text) == ("in", "of")


def _opens_preposition(word: Token) -> bool:
    """Whether this is the "next" of "next to", which spaCy may tag as an adjective."""
    return word.text == "next"


def _is_verb(token: Token) -> bool:
    return token.pos_ in ("VERB", "AUX")


def _coordinated(first: Token) -> list[Token]:
    """The word, and those joined to it by "and" or "or"."""
    words = [first]
    for word in words:  # the list grows, so that a conjunct's conjuncts are visited too
        words += _children(word, "conj")
    return words


def _children(head: Token, *dependencies: str) -> list[Token]:
    return [child for child in head.children if child.dep_ in dependencies]


def _lemma(token: Token) -> str:
    return token.lemma_.lower()
