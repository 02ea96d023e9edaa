import pytest

from tern.language.wordnet import can_be_thing, can_be_verb, stems, synsets, visible_noun


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("axes", ["ax", "axis"]),  # every irregular base form
        ("boxes", ["box"]),  # "boxe" is tried first, and is no word
        ("hoping", ["hope"]),  # though "hop" is a word too
        ("women", ["woman"]),
        ("pass", []),  # though "pas" is a word
        ("as", []),
        ("zzyxes", []),
    ],
)
def test_stems(word, expected):
    assert stems(word) == expected


def test_synsets_span_parts_of_speech_stems_and_phrases():
    assert len(synsets("dog")) == 8  # seven nouns and a verb
    assert synsets("dogs") == synsets("dog")
    assert synsets("hot dog") & synsets("frankfurter")


def test_categories():
    assert [can_be_verb(word) for word in ("splashes", "giraffes")] == [True, False]
    assert [can_be_thing(word) for word in ("building", "yawning")] == [True, False]


def test_visible_nouns_know_what_they_are_a_kind_of():
    poodle = visible_noun("poodle")
    assert poodle.category == "animal"
    assert {"dog", "mammal", "animal"} <= poodle.broader
    assert "poodle" not in visible_noun("dog").broader
    assert [visible_noun(word) for word in ("trick", "paris", "zzyx")] == [None] * 3
