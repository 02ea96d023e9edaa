import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from tern.evaluation.relevance import RelevanceOptions, relevance
from tern.evaluation.relevance.rouge import rouge_l_rows


def rouge_l(queries, references, variant="paper"):
    return np.concatenate(list(rouge_l_rows(queries, references, variant)))


def by_rouge_score(queries, references):
    scorer = RougeScorer(["rougeL"])
    return [[scorer.score_multi(group, query)["rougeL"].fmeasure for group in references] for query in queries]


@pytest.fixture(scope="module")
def golden_captions(shared):
    source = json.loads((shared / "golden/evaluation/captions.json").read_text())
    groups = {image["id"]: [] for image in source["images"]}
    for annotation in source["annotations"]:
        groups[annotation["image_id"]].append(annotation["caption"])
    return list(groups.values())


def test_the_papers_variant_equals_the_authors_matrix(shared, golden_captions, collect):
    result = relevance("rouge_l", collect(*golden_captions))
    expected = np.load(shared / "golden/evaluation/rouge-l.npz")["relevance"]
    np.testing.assert_allclose(result.matrix, expected, rtol=0, atol=1e-6)
    assert (result.variant, result.matrix.dtype) == ("paper", np.float32)


def test_the_second_variant_equals_rouge_score_on_real_captions(golden_captions, collect):
    collection = collect(*golden_captions[:20])
    result = relevance("rouge_l", collection, RelevanceOptions(rouge_variant="rouge-score"))
    np.testing.assert_allclose(result.matrix, by_rouge_score(collection.captions, golden_captions[:20]), 1e-7)
    assert result.variant == "rouge-score"


captions = st.text("abB1 -.é\t猫", max_size=25)


@settings(deadline=None, max_examples=100)
@given(
    st.lists(captions, min_size=1, max_size=4),
    st.lists(st.lists(captions, min_size=1), min_size=1, max_size=3),
)
def test_the_second_variant_equals_rouge_score_on_any_text(queries, references):
    np.testing.assert_allclose(rouge_l(queries, references, "rouge-score"), by_rouge_score(queries, references), 1e-7)


@pytest.mark.parametrize("vocabulary", ["a", "ab", "abcdefghijklmnopqrstuvwxyz"])
def test_captions_may_have_any_length(vocabulary):
    draw = random.Random(0)
    lengths = [1, 30, 31, 32, 33, 61, 62, 63, 64, 65, 93, 94, 129, 300]
    queries = [" ".join(draw.choices(vocabulary, k=length)) for length in lengths]
    references = [[query] for query in queries]
    np.testing.assert_allclose(rouge_l(queries, references, "rouge-score"), by_rouge_score(queries, references), 1e-7)


def test_the_papers_variant_takes_precision_and_recall_from_different_references():
    # Precision 3/4 from the first reference, recall 1/1 from the second.
    score = rouge_l(["a b c d"], [["a b c x y z", "d"]])
    assert score.item() == pytest.approx(2.44 * 0.75 / (1 + 1.44 * 0.75))


def test_the_papers_variant_keeps_punctuation_and_splits_on_single_spaces():
    # ["a", "", "dog."] and ["a", "dog"] share one word.
    score = rouge_l(["A  dog."], [["a dog"]])
    assert score.item() == pytest.approx(2.44 * (1 / 3) * (1 / 2) / (1 / 2 + 1.44 / 3))


@pytest.mark.parametrize("variant", ["paper", "rouge-score"])
def test_an_image_without_captions_or_without_shared_words_scores_zero(variant):
    assert rouge_l(["a dog"], [[], ["the cat"], ["x", "a dog"]], variant).tolist() == [[0, 0, 1]]
