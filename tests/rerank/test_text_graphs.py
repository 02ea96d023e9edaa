import numpy as np
import pytest

from tern.rerank.graph.gallery import GraphGallery
from tern.rerank.graph.prompts import ATTRIBUTE_PROMPTS
from tern.rerank.graph.text_graphs import PartialGraph, graph_of, parse_text_graphs
from tern.rerank.graph.vocabulary import ATTRIBUTE_WORDS
from tests.rerank.graphs import changed

CLASSES = {"person", "dog", "hot dog", "bench"}


@pytest.mark.parametrize(
    ("tuples", "counts"),
    [
        ([("dog",), ("dog", "hot")], {"hot dog": None}),
        ([("dog",), ("dog", "brown"), ("grass",)], {"dog": None}),
        ([("man",), ("girl",), ("girl", "3")], {"person": 4}),
    ],
)
def test_nouns_become_classes_with_counts(tuples, counts):
    assert graph_of(tuples, CLASSES).counts == counts


@pytest.mark.parametrize("side", ["left", "right"])
def test_every_wording_of_a_side_counts(spacy_model, side):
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
    graphs = parse_text_graphs([wording.format(side) for wording in wordings], [], None)
    assert graphs == [PartialGraph({"person": None, "car": None}, [], [("person", side, "car")])] * len(wordings)


def test_other_senses_of_left_and_right_name_no_side(spacy_model):
    graphs = parse_text_graphs(["a dog eats what is left of a cake", "a dog right next to a car"], [], None)
    assert not {placement for graph in graphs for _, placement, _ in graph.relations} & {"left", "right"}


def test_one_is_a_count_unless_there_is_another(spacy_model):
    graphs = parse_text_graphs(["one dog", "one dog and two cats", "a dog", "one dog chases another dog"], [], None)
    assert [graph.counts for graph in graphs] == [{"dog": 1}, {"dog": 1, "cat": 2}, {"dog": None}, {"dog": None}]


def test_attribute_words_name_attributes():
    assert set(ATTRIBUTE_WORDS.values()) <= ATTRIBUTE_PROMPTS.keys()


def test_a_caption_scores_the_fraction_of_its_statements_that_hold(random_graphs):
    high, low = [0.2, 0.1, 0.6, 0.6], [0.1, 0.5, 0.9, 0.9]
    graphs = changed(
        random_graphs([2, 2, 1, 0]),
        classes=np.array([b"dog", b"bench", b"dog", b"bench", b"dog"]),
        boxes=np.array([high, low, low, high, high]),
    )
    query = PartialGraph({"dog": None, "bench": None}, [], [("dog", "above", "bench")])
    scores = GraphGallery(graphs).match_text(query, graphs).scores
    np.testing.assert_allclose(scores, [1, 2 / 2.5, 1 / 2.5, 0])


def test_an_attribute_prefers_the_object_that_has_it(random_graphs):
    graphs = random_graphs([1, 1], classes=1)
    graphs.attributes[:, list(ATTRIBUTE_PROMPTS).index("wood")] = [0.0, 0.1]  # one deviation below and above
    query = PartialGraph({"person": None}, [("person", "wood")], [])
    scores = GraphGallery(graphs).match_text(query, graphs).scores
    np.testing.assert_allclose(scores, (1 + 0.5 / (1 + np.exp([1, -1]))) / 1.5)
