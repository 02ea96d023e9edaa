import numpy as np
import pytest
import torch

from tern.data.ragged import Ragged
from tern.models import scorer
from tern.models.encoding import Encoding
from tests.support import POOLINGS, looped_scores, random_encoding, scorer_for


def score_all(captions, images, pooling):
    return scorer_for(pooling).score(captions, images)


def encoding(*sequences):
    values = torch.tensor([token for sequence in sequences for token in sequence])
    tokens = Ragged(values, np.array([len(sequence) for sequence in sequences]))
    return Encoding(tokens.first(), tokens)


@pytest.mark.parametrize(("pooling", "expected"), [("MrSw", 1.8), ("MwSr", 1.2), ("Symm", 3.0), ("MrAVGw", 0.9)])
def test_poolings_by_hand(pooling, expected):
    words = encoding([[1.0, 0.0], [0.0, 1.0]])
    regions = encoding([[1.0, 0.0], [0.6, 0.8], [-0.6, -0.8]])
    assert score_all(words, regions, pooling).item() == pytest.approx(expected)


def test_padding_loses_to_negative_cosines():
    words = encoding([[1.0, 0.0]], [[1.0, 0.0], [0.6, 0.8]])
    regions = encoding([[-1.0, 0.0]], [[-0.6, -0.8], [-0.8, -0.6], [-1.0, 0.0]])
    torch.testing.assert_close(score_all(words, regions, "MrSw"), torch.tensor([[-1.0, -0.6], [-1.6, -1.2]]))
    torch.testing.assert_close(score_all(words, regions, "MwSr"), torch.tensor([[-1.0, -2.4], [-0.6, -2.0]]))


@pytest.mark.parametrize("pooling", [*POOLINGS, "fused"])
@pytest.mark.parametrize("block", [1, 7, 2048])
def test_any_block_size_gives_the_definition(pooling, block, monkeypatch):
    monkeypatch.setitem(scorer._BLOCK_TOKENS, "cpu", block)
    captions, images = random_encoding([3, 1, 9, 4, 4]), random_encoding([5, 12, 1, 5], seed=1)
    torch.testing.assert_close(score_all(captions, images, pooling), looped_scores(captions, images, pooling))


@pytest.mark.parametrize("pooling", POOLINGS)
def test_pairs_are_cells_of_the_matrix(pooling):
    captions, images = random_encoding([3, 1, 9]), random_encoding([5, 12, 1, 5], seed=1)
    pairs = torch.tensor([2, 0, 1, 2]), torch.tensor([3, 2, 1, 3])
    torch.testing.assert_close(
        scorer_for(pooling).score(captions, images, pairs), looped_scores(captions, images, pooling)[pairs]
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_summed_in_fp32(dtype):
    words = Ragged(torch.eye(2, dtype=dtype)[[0] * 40 + [1]], np.array([41]))
    regions = Ragged(torch.tensor([[1, 2**-9], [1, 2**-8]], dtype=dtype), np.array([1, 1]))
    with torch.autocast("cpu", torch.bfloat16):
        scores = score_all(Encoding(words.first(), words), Encoding(regions.first(), regions), "MrSw")
    assert scores.tolist() == [[40 + 2**-9, 40 + 2**-8]]
