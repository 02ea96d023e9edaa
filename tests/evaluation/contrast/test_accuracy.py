"""Accuracies on contrast items, and how wide their intervals are."""

import numpy as np
import pytest
from scipy.stats import binom

from tern.evaluation.contrast.accuracy import Accuracies
from tern.evaluation.contrast.items import ItemScores
from tern.evaluation.metrics import intervals


@pytest.mark.parametrize(
    ("right", "wrong", "rank"),
    [([2], [1], 1), ([1], [1], 2), ([3, 1], [2], 2), ([3, 2], [1], 1), ([2], [1, 2, 3], 3)],
)
def test_every_right_caption_must_beat_every_wrong_one_and_a_tie_loses(right, wrong, rank):
    assert ItemScores(right, wrong).rank == rank


def test_the_mean_is_over_kinds_and_stays_defined_when_a_rare_kind_is_not_drawn():
    accuracies = Accuracies(["a", "a", "a", "a", "b"], np.arange(5), np.array([False, False, False, True, True]))
    assert accuracies.metrics() == {"contrast/a": 25, "contrast/b": 100, "contrast/mean": 62.5}
    samples = accuracies.samples()
    assert set(samples["contrast/b"]) == {100}
    assert samples["contrast/mean"] == pytest.approx(samples["contrast/a"] / 2 + 50)


def test_items_of_one_photo_count_as_one_draw_within_and_across_kinds():
    """400 photos, each all right or all wrong, are 400 coin tosses however many items they have."""
    photos = np.repeat(np.arange(400), 6)
    bounds = intervals(Accuracies(["a", "b"] * 1200, photos, photos < 280).samples())
    expected = np.array(binom.interval(0.95, 400, 0.7)) / 4
    for key in ("contrast/a", "contrast/mean"):
        assert bounds[key] == pytest.approx(expected, abs=0.6)  # as 2,400 tosses, each end would be off by 2.7
