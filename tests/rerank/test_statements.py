"""What a text states of objects and their places, and whether an image bears it out."""

import numpy as np
import pytest

from tern.language.phrases import parse_texts
from tern.rerank.graph.gallery import GraphGallery
from tern.rerank.text.checking import check_statements
from tern.rerank.text.statements import Relation, Statements, statements_of
from tests.rerank.graphs import changed

CLASSES = {"person", "dog", "hot dog", "bench", "car", "cat"}


@pytest.fixture
def stated(nlp):
    def parse(*texts, classes=CLASSES):
        return [
            statements_of(parsed.tuples, parsed.phrases, classes, parsed.uncounted)
            for parsed in parse_texts(texts, nlp)
        ]

    return parse


@pytest.mark.parametrize(
    ("tuples", "counts"),
    [
        ([("dog",), ("dog", "hot")], {"hot dog": None}),
        ([("dog",), ("dog", "brown"), ("grass",)], {"dog": None}),
        ([("man",), ("girl",), ("girl", "3")], {"person": 4}),
    ],
)
def test_nouns_become_classes_with_counts(tuples, counts):
    assert statements_of(tuples, [], CLASSES).counts == counts


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("a man and two women", {"person": 3}),
        ("two black dogs and one white dog", {"dog": None}),
        ("two men and three men", {"person": None}),
        ("a group of people and a man", {"person": None}),
        ("a bench with no cars", {"bench": None}),
        ("a man without a dog or a cat", {"person": None}),
    ],
)
def test_only_what_is_there_and_can_be_counted_is_stated(stated, text, counts):
    assert stated(text) == [Statements(counts, [])]


@pytest.mark.parametrize("side", ["left", "right"])
def test_every_wording_of_a_side_counts(stated, side):
    wordings = [
        "a person to the {} of a car",
        "a person {} of a car",
        "Person {} of car",
        "the man is {} of the taxi",
        "a woman standing {} of a car",
        "a person just {} of a car",
        "a person on the {} side of a car",
        "a person on the {}-hand side of a car",
    ]
    expected = Statements({"person": None, "car": None}, [Relation("person", side, "car")])
    assert stated(*(wording.format(side) for wording in wordings)) == [expected] * len(wordings)


def test_other_senses_of_left_and_right_name_no_side(stated):
    found = stated("a dog eats what is left of a hot dog", "a dog right next to a car")
    assert not {relation.placement for statements in found for relation in statements.relations} & {"left", "right"}


def test_one_is_a_count_unless_there_is_another(stated):
    found = stated("one dog", "one dog and two cats", "a dog", "one dog chases another dog")
    assert [each.counts for each in found] == [{"dog": 1}, {"dog": 1, "cat": 2}, {"dog": None}, {"dog": None}]


@pytest.mark.parametrize(
    ("text", "classes", "expected"),
    [
        ("a red lantern left of a tent", CLASSES, [Relation("red lantern", "left", "tent", (0, 1))]),
        ("a dog under a tree", CLASSES, [Relation("dog", "below", "tree", (0, 1))]),
        ("a white dog right of a black dog", CLASSES, [Relation("white dog", "right", "black dog", (0, 1))]),
        ("a dog under a bench", (), [Relation("dog", "below", "bench", (0, 1))]),
        ("a dog on a beach", CLASSES, []),  # regions cannot show that
    ],
)
def test_phrases_are_related_where_the_detectors_classes_do_not_serve(stated, text, classes, expected):
    assert stated(text, classes=classes)[0].relations == expected


def test_a_caption_scores_the_fraction_of_its_statements_that_hold(random_graphs):
    high, low = [0.2, 0.1, 0.6, 0.6], [0.1, 0.5, 0.9, 0.9]
    graphs = changed(
        random_graphs([2, 2, 1, 0]),
        classes=np.array([b"dog", b"bench", b"dog", b"bench", b"dog"]),
        boxes=np.array([high, low, low, high, high]),
    )
    statements = Statements({"dog": None, "bench": None}, [Relation("dog", "above", "bench")])
    checks = check_statements(statements, GraphGallery(graphs).pad(graphs), np.empty((4, 0, 4)))
    np.testing.assert_allclose(checks.scores, [1, 2 / 2.5, 1 / 2.5, 0])
    np.testing.assert_allclose(checks.failed, [0, 0.5 / 2.5, 1.5 / 2.5, 1])


def test_boxes_decide_a_direction_only_where_they_differ_along_it():
    top_left, top_right, bottom_left = [0, 0, 0.5, 0.5], [0.5, 0, 1, 0.5], [0, 0.5, 0.5, 1]
    boxes = np.array(
        [[top_left, top_right], [top_right, bottom_left], [bottom_left, top_left], [top_left, [np.nan] * 4]]
    )
    relations = [Relation("lantern", placement, "tent", (0, 1)) for placement in ("left", "right", "above", "below")]
    checks = check_statements(Statements({}, relations), None, boxes)
    assert [checks.verdicts(position) for position in range(4)] == [
        [True, False, None, None],
        [False, True, True, False],
        [None, None, False, True],
        [None] * 4,
    ]


def test_a_text_without_statements_fails_none():
    assert check_statements(Statements({}, []), None, np.empty((2, 0, 4))).failed.tolist() == [0, 0]
