import json

import numpy as np
import pytest

from tern.errors import TernError
from tern.evaluation.relevance import RelevanceOptions, relevance


def entry(image_id, test_tuples, ref_tuples):
    def listed(tuples):
        return [{"tuple": concepts, "truth_value": False} for concepts in tuples]

    return {"image_id": image_id, "test_tuples": listed(test_tuples), "ref_tuples": listed(ref_tuples)}


STREET = [["auto/car"], ["road"], ["auto/car", "on", "road"]]
YARD = [["dog"], ["machine"]]
ENTRIES = [
    entry(10, [["car"], ["road"], ["car", "on", "road"]], STREET),
    entry("11", YARD, YARD),
    entry(99, [["cat"]], [["cat"]]),
    entry(10, [["automobile"]], STREET[::-1]),
]


@pytest.fixture
def score(tmp_path, collect):
    def run(text, encoding="utf-8"):
        file = tmp_path / "detailed"
        file.write_text(text, encoding=encoding)
        return relevance("spice", collect("ab", "c"), RelevanceOptions(spice_file=file))

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_entries_are_matched_by_image_id_and_scored_against_every_image(score, encoding):
    result = score(json.dumps(ENTRIES, indent=2), encoding)
    # "machine" is a synonym of "car" and of "automobile".
    np.testing.assert_allclose(result.matrix, [[1, 2 / 5], [2 / 4, 2 / 3], [2 / 5, 1]], 1e-6)
    assert result.variant.startswith("official parser, file detailed")


def test_merged_tuples_are_not_merged_again_and_an_edited_file_is_read_again(score):
    assert score(json.dumps(ENTRIES)).matrix[2, 1] == 1
    edited = [ENTRIES[0], ENTRIES[3], entry(11, [["car"]], [["car"], ["auto"], ["dog"]])]
    assert score(json.dumps(edited)).matrix[2, 1] == 2 / 4


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (ENTRIES[:3], "1 entries for image 10, which has 2 captions"),
        ([*ENTRIES[:3], entry(10, [], YARD)], "image 10 .* differ in ref_tuples"),
        ([{"image_id": 10, "scores": {}}], "Entry 1 .* -detailed"),
        ([*ENTRIES, entry(12, ["dog"], [])], "Entry 5"),
        ([*ENTRIES, entry(12, [[None]], [])], "Entry 5"),
        ([*ENTRIES, entry(12, [[]], [])], "Entry 5"),
        ([*ENTRIES, None], "Entry 5"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(score, entries, message):
    with pytest.raises(TernError, match=message):
        score(json.dumps(entries))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(ENTRIES)[:-30], "line 1, column .* cut short"),
        (json.dumps(ENTRIES[0]), "should hold one JSON list"),
        ('[{"image_id": ' + "[" * 200_000, "nested too deeply"),
    ],
    ids=["truncated", "no list", "deep"],
)
def test_json_of_another_shape_is_refused(score, text, message):
    with pytest.raises(TernError, match=message):
        score(text)
