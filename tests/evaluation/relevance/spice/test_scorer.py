import json

import numpy as np
import pytest

from tern.evaluation.relevance.spice import scorer
from tern.evaluation.relevance.spice.graph import meanings, merge_tuples


def spice(candidates, references):
    return np.concatenate(list(scorer.spice_rows(candidates, references)))


def merged(*tuples):
    return [tuple("/".join(sorted(concept)) for concept in concepts) for concepts in merge_tuples(tuples)]


@pytest.fixture(scope="module")
def cases(shared):
    return [json.loads(line) for line in (shared / "golden/spice/tuples.jsonl").read_text().splitlines()]


def test_all_500_cases_equal_the_java_scorer(cases):
    candidates = [merge_tuples(case["candidate"]) for case in cases]
    references = [merge_tuples(case["references"]) for case in cases]
    assert len(cases) == 500
    assert [len(graph) for graph in candidates] == [case["tp"] + case["fp"] for case in cases]
    assert [len(graph) for graph in references] == [case["tp"] + case["fn"] for case in cases]
    expected = np.array([case["f"] for case in cases], np.float32)
    np.testing.assert_array_equal(spice(candidates, references).diagonal(), expected, strict=True)


def test_all_pairs_at_once_equal_one_pair_at_a_time(cases, monkeypatch):
    def match(ours, theirs):
        return len(ours) == len(theirs) and all(meanings(a) & meanings(b) for a, b in zip(ours, theirs, strict=True))

    def f_score(candidate, reference):
        matched = sum(any(match(ours, theirs) for theirs in reference) for ours in candidate)
        return 2 * matched / (len(candidate) + len(reference))

    monkeypatch.setattr(scorer, "_CELLS_PER_BLOCK", 200)
    candidates = [merge_tuples(case["candidate"]) for case in cases[::9]]
    references = [merge_tuples(case["references"]) for case in cases[::17]]
    expected = [[f_score(candidate, reference) for reference in references] for candidate in candidates]
    np.testing.assert_allclose(spice(candidates, references), expected, 1e-6)


def test_synonyms_match_and_an_empty_side_scores_zero():
    auto = merge_tuples([("auto", "red")])  # (auto), (auto, red)
    car = merge_tuples([("car", "on", "road")])  # (car), (road), (car, on, road)
    np.testing.assert_allclose(spice([auto, []], [car, []]), [[2 / 5, 0], [0, 0]], 1e-6)
    assert spice([[]], [[]]).tolist() == [[0]]


def test_synonyms_share_a_node_and_an_attribute():
    assert merged(("car", "big"), ("auto", "large")) == [("auto/car",), ("auto/car", "big/large")]


def test_a_relation_loses_its_copula_and_keeps_its_direction():
    graph = merged(("cat", "be on", "sofa"), ("cat", "on", "sofa"), ("sofa", "on", "cat"))
    assert graph == [("cat",), ("sofa",), ("cat", "on", "sofa"), ("sofa", "on", "cat")]


def test_words_unknown_to_wordnet_match_only_themselves():
    assert merged(("zzyx",), ("qqor",), ("zzyx",)) == [("zzyx",), ("qqor",)]
