import pickle
import re
from collections import Counter
from itertools import pairwise
from random import Random

import pytest

from tern.language.hard_captions.generator import KINDS, Corpus, make_hard_captions
from tern.language.hard_captions.slots import parse_caption
from tern.language.syntax import dependency_trees
from tests.support import finish, start


@pytest.fixture(scope="module")
def corpus_of(nlp):
    def of(photos, groups=None):
        photos = [[captions] if isinstance(captions, str) else captions for captions in photos]
        texts = [text for captions in photos for text in captions]
        parses = dict(zip(texts, map(parse_caption, texts, dependency_trees(texts, nlp)), strict=True))
        return Corpus(photos, parses, groups or range(len(photos)))

    return of


def possible(corpus, kinds=KINDS):
    """The first photo's wrong captions, under any of 20 seeds."""
    made = (hard for seed in range(20) for hard in make_hard_captions(corpus, 3, seed, kinds))
    return {hard.wrong for hard in made if hard.photo == 0}


@pytest.mark.parametrize(
    ("caption", "other", "kind", "expected"),
    [
        ("A man in a red shirt.", "A boy in an orange shirt.", "attribute", None),  # people mix these up
        ("A man in a blue shirt.", "A boy in an orange shirt.", "attribute", "A man in an orange shirt."),
        ("An  orange car ,parked", "a blue car, parked", "attribute", "A  blue car ,parked"),
        ("A BLUE CAR IS PARKED", "an orange car is parked", "attribute", "AN ORANGE CAR IS PARKED"),
        ("Two dogs are running", "three dogs are playing", "attribute", "Three dogs are running"),
        ("A brown dog runs", "A large dog runs", "attribute", None),  # it may be both
        ("A blue car", "A green hat", "attribute", None),  # only what is said of cars
        ("A black man sings", "A white man sings", "attribute", None),
        ("A man who has no red hat", "A boy who has no blue hat", "attribute", None),
        ("A fan of the Red Sox smiles at us", "A man in the blue sox", "attribute", None),
        ("A man is holding a guitar.", "A man is holding an umbrella.", "object", "A man is holding an umbrella."),
        ("A man is holding an umbrella.", "A man is holding a unicycle.", "object", "A man is holding a unicycle."),
        ("The women are singing", "The men are singing", "object", "The men are singing"),
        ("She feeds the horses", "She feeds the dog", "object", None),  # another number
        ("A poodle is running", "A dog is running", "object", None),
        ("A dog is running", "A poodle is running", "object", None),
        ("A man is smiling", "A surfer is smiling", "object", None),
        ("He sleeps on a couch", "He sleeps on a sofa", "object", None),
        ("A man is waving his hand", "A woman is waving her hand", "object", None),
        ("A cat is sitting on a bed", "A dog is standing on a bed", "relation", "A cat is standing on a bed"),
        ("A dog is jumping on a bed", "A dog is leaping on a bed", "relation", None),
        ("A man stands behind a car", "A boy stands in front of a car", "relation", "A man stands in front of a car"),
        ("A man walks up a hill", "A boy walks down a hill", "relation", "A man walks down a hill"),
        ("A man walks up a street", "A boy walks down a street", "relation", None),
    ],
)
def test_a_word_is_traded_for_one_that_contradicts_it_in_the_same_place(caption, other, kind, expected, corpus_of):
    assert possible(corpus_of([caption, other]), [f"replace_{kind}"]) == ({expected} if expected else set())


@pytest.mark.parametrize(
    ("captions", "kind", "expected"),
    [
        (["A red shirt and an orange hat"], "attribute", None),
        (["A blue shirt and an orange hat"], "attribute", "An orange shirt and a blue hat"),
        (["A blue shirt and an orange hat", "He wears a blue hat"], "attribute", None),
        (["A black and white dog"], "attribute", None),
        (["A black dog and a white puppy"], "attribute", None),
        (["A dog is chasing a cat"], "object", "A cat is chasing a dog"),
        (["A dog is chasing a cat", "The cat chases the dog"], "object", None),
        (["A dog and a cat are sleeping"], "object", None),
        (["A dog is next to a cat"], "object", None),
        (["A dog is playing with a cat"], "object", None),
        (["A dog is chasing cats"], "object", None),
    ],
)
def test_two_words_are_swapped_where_that_changes_the_scene(captions, kind, expected, corpus_of):
    assert possible(corpus_of([captions, "A tree"]), [f"swap_{kind}"]) == ({expected} - {None})


@pytest.mark.parametrize(
    ("said", "expected"),
    [("It is sunny", {"A girl holds a hat"}), ("A hat is wet", set()), ("Two sombreros are wet", set())],
)
def test_no_word_comes_in_that_the_photo_or_its_group_is_said_to_show(said, expected, corpus_of):
    caption, other = "A girl holds a guitar", "A girl holds a hat"
    assert possible(corpus_of([[caption, said], other])) == expected
    assert possible(corpus_of([caption, other, said], groups=["a", "b", "a"])) == expected


def test_nouns_that_describe_the_same_photos_are_not_traded(corpus_of):
    photos = ["A girl holds a guitar", "A girl holds a cup", *["It rains"] * 12]
    assert possible(corpus_of(photos))
    assert not possible(corpus_of(photos + [["The guitar", "The cup"]] * 3))


@pytest.mark.parametrize("texts", [("ein roter Hund mit red Ball", "ein kleiner Hund mit blue Ball"), ("", "?!")])
def test_other_texts_get_none(texts, corpus_of):
    assert not possible(corpus_of(texts))


def test_a_letter_that_grows_in_lower_case_shifts_nothing(corpus_of):
    assert not possible(corpus_of(["\u0130zmir has a blue car on the road", "A town has a green car on the road"]))


@pytest.fixture(scope="module")
def street_scenes(corpus_of):
    random = Random(0)

    def caption():
        person, other = random.sample(["man", "woman", "baby"], 2)
        first, second = random.choices(["a blue", "an orange", "a black", "a green"], [8, 4, 2, 1], k=2)
        action = random.choices(["sitting", "standing", "walking"], [4, 2, 1])[0]
        thing = random.choices(["a car", "a bench", "an elephant"], [6, 2, 1])[0]
        return random.choice(
            [
                f"A {person} in {first} shirt is {action} behind {thing} .",
                f"A {person} wears {first} shirt and {second} hat.",
                f"A {person} is holding a {other}",
            ]
        )

    return corpus_of([[caption() for _ in range(random.randint(1, 2))] for _ in range(120)])


def word_pairs(texts):
    words = (re.sub(r"\ban\b", "a", text.lower()).split() for text in texts)
    return Counter(pair for text in words for pair in pairwise(["", *text, ""]))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("per_caption", [1, 3])
def test_wrong_captions_are_new_and_grammatical_and_have_the_right_ones_word_pairs(seed, per_caption, street_scenes):
    made = make_hard_captions(street_scenes, per_caption, seed)
    assert {hard.kind for hard in made} == set(KINDS)
    assert max(Counter((hard.photo, hard.right) for hard in made).values()) == per_caption
    assert len({(hard.photo, hard.wrong) for hard in made}) == len(made)
    for hard in made:
        rights = street_scenes.photos[hard.photo]
        assert hard.right in rights
        assert hard.wrong not in rights
        assert not re.search(r"\b[Aa] [aeiou]|\b[Aa]n [^aeiou]", hard.wrong)
        new_words = set(hard.wrong.split()) - set(hard.right.split()) - {"a", "an", "A", "An"}
        assert len(new_words) == hard.kind.startswith("replace")
        assert new_words.isdisjoint(" ".join(rights).split())
    traded = [hard for hard in made if hard.kind.startswith("replace")]
    assert word_pairs(hard.wrong for hard in traded) == word_pairs(hard.right for hard in traded)
    assert made != make_hard_captions(street_scenes, per_caption, seed + 1)


def test_each_kind_stops_at_its_limit(street_scenes):
    made = make_hard_captions(street_scenes, 3, 0, per_kind=2)
    assert Counter(hard.kind for hard in made) == dict.fromkeys(KINDS, 2)


IN_ANOTHER_PROCESS = """
import pickle, sys
from tern.language.hard_captions.generator import Corpus, make_hard_captions
print(make_hard_captions(Corpus(*pickle.load(open(sys.argv[1], "rb"))), 2, 0))
"""


@pytest.mark.slow
def test_another_process_makes_the_same_whatever_its_hash_seed(street_scenes, tmp_path):
    (tmp_path / "corpus").write_bytes(pickle.dumps((street_scenes.photos, street_scenes.parses, street_scenes.groups)))
    printed, _ = finish(start("-c", IN_ANOTHER_PROCESS, tmp_path / "corpus", PYTHONHASHSEED="7"))
    assert printed.strip() == str(make_hard_captions(street_scenes, 2, 0))
