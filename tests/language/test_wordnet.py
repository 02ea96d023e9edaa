import pytest

from tern.language.wordnet import can_be_thing, can_be_verb, stems, synsets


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
