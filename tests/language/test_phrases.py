import pytest

from tern.language.phrases import parse_texts


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A red shirt and a yellow board.", {"red shirt": True, "yellow board": True}),
        ("Two dogs chase the tennis ball in a park", {"two dogs": True, "tennis ball": True, "park": False}),
        ("She holds her umbrella", {"umbrella": False}),
        ("a dog next to a dog", {"dog": False}),
        ("a cat on top of a car left of a tree", {"cat": False, "car": False, "tree": False}),
        ("a street with no cars", {"street": False}),
        ("a man with no shirt and a red hat", {"man": False, "red hat": True}),
        ("a room without a dog or a cat", {"room": False}),
        ("a TV", {"tv": False}),
        ("running quickly", {}),
        ("?!", {}),
        ("ein roter Hund am Strand", {}),
        ("un chien rouge sur la table", {}),
        ("una camisa roja y una tabla amarilla", {}),
        ("红色的衬衫", {}),
    ],
)
def test_phrases_and_whether_they_have_attributes(text, expected, nlp):
    (parsed,) = parse_texts([text], nlp)
    assert [(phrase.text, phrase.has_attribute) for phrase in parsed.phrases] == list(expected.items())
