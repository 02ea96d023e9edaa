import numpy as np
import pytest
import torch

from tern.models.encoding import Encoding
from tern.training.batch import Pairs
from tern.training.losses.base import EncodedBatch
from tern.training.losses.distillation import distillation_loss
from tern.training.losses.hinge import HingeLoss
from tern.training.losses.infonce import InfoNCE
from tests.support import POOLINGS, looped_scores, pairs_of, random_encoding, scorer_for


def hinge(captions, images, pairs, pooling, hardest):
    return HingeLoss(0.2, 0 if hardest else 1)(EncodedBatch(captions, images, pairs, scorer_for(pooling)))


def infonce(captions, images, pairs, pooling, temperature):
    return InfoNCE(temperature)(EncodedBatch(captions, images, pairs, scorer_for(pooling)))[0]


def looped_loss(scores, pairs, margin, hardest):
    """The definition, with a dense backward pass."""
    ids, loss = np.array(pairs.image_ids), 0
    for caption, image in enumerate(pairs.caption_images):
        other_images = scores[caption, ids != ids[image]]
        other_captions = scores[ids[pairs.caption_images] != ids[image], image]
        for negatives in (other_images, other_captions):
            hinges = (margin + negatives - scores[caption, image]).relu()
            loss = loss + (hinges.max() if hardest else hinges.sum())
    return loss


@pytest.mark.parametrize(("hardest", "loss", "active", "count"), [(True, 1.4, 5, 6), (False, 1.5, 6, 12)])
def test_by_hand(hardest, loss, active, count):
    scores = torch.tensor([[0.9, 0.8, 0.0], [0.1, 0.5, 0.4], [0.95, 0.4, 0.7]])
    # Hinges against images: 0.1 | 0.1 | 0.45. Against captions: 0.25 | 0.5 and 0.1 | none.
    found, figures = hinge(Encoding(scores), Encoding(torch.eye(3)), pairs_of([0, 1, 2]), "cls", hardest)
    assert [found, figures["loss"], figures["active_hinges"]] == pytest.approx([loss, loss / 3, active / count])


@pytest.mark.parametrize("hardest", [True, False])
def test_another_caption_of_the_same_image_is_no_negative(hardest):
    perfect = Encoding(torch.eye(2)[[0, 0, 1]])
    assert hinge(perfect, perfect, pairs_of([0, 0, 1]), "cls", hardest)[0] == 0


@pytest.mark.parametrize("hardest", [True, False])
@pytest.mark.parametrize("pooling", ["cls", "MrSw"])
def test_a_batch_of_one_image_has_a_finite_loss_and_gradient(pooling, hardest):
    captions, images = random_encoding([2, 3]), random_encoding([4, 4], seed=1)
    loss = hinge(captions, images, pairs_of([7, 7]), pooling, hardest)[0]
    (gradient,) = torch.autograd.grad(loss, captions.vectors if pooling == "cls" else captions.tokens.values)
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("hardest", [True, False])
@pytest.mark.parametrize("pooling", POOLINGS)
def test_loss_and_sparse_gradients_equal_the_plain_ones(pooling, hardest):
    captions, images = random_encoding([3, 1, 6, 4, 4, 2, 5, 3]), random_encoding([5, 2, 7, 1, 4], seed=1)
    pairs = pairs_of([10, 11, 10, 12, 13], [2, 1, 1, 3, 1])
    leaves = [side.vectors if pooling == "cls" else side.tokens.values for side in (captions, images)]
    loss = hinge(captions, images, pairs, pooling, hardest)[0]
    plain = looped_loss(looped_scores(captions, images, pooling), pairs, 0.2, hardest)
    assert plain > 0
    torch.testing.assert_close(loss, plain)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), torch.autograd.grad(plain, leaves))


def test_distillation_by_hand():
    # Standardised and doubled, scores of 7 and 3 are 4 apart; the cosines are 15 x 0.1 apart.
    teacher, student = (np.array([1, np.exp(-gap)]) / (1 + np.exp(-gap)) for gap in (4, 1.5))
    loss = distillation_loss(torch.tensor([[0.3, 0.2]]), torch.tensor([[7.0, 3.0]]))
    assert loss.item() == pytest.approx(0.5 * (teacher * np.log(teacher / student)).sum(), rel=1e-5)


@pytest.mark.parametrize("pooling", ["cls", "MrAVGw"])
def test_infonce_is_the_cross_entropy_in_both_directions(pooling):
    captions, images = random_encoding([3, 1, 4, 2]), random_encoding([2, 5, 3, 3], seed=1)
    leaves = [side.vectors if pooling == "cls" else side.tokens.values for side in (captions, images)]
    logits = looped_scores(captions, images, pooling) / 0.1
    expected = sum(torch.nn.functional.cross_entropy(z, torch.arange(4), reduction="sum") for z in (logits, logits.T))
    found = infonce(captions, images, pairs_of(range(4)), pooling, 0.1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, leaves), torch.autograd.grad(expected, leaves))


def test_infonce_finds_no_negative_among_one_images_captions():
    captions, images = random_encoding([3, 1]), random_encoding([2])
    loss = infonce(captions, images, pairs_of([7], [2]), "cls", 0.1)
    assert loss == 0
    assert not torch.autograd.grad(loss, captions.vectors)[0].any()


@pytest.mark.parametrize(("pooling", "temperature"), [("cls", 0.05), ("MrAVGw", 0.05), ("MrSw", 0.5)])
def test_infonces_default_temperature_follows_the_scale_of_the_scores(pooling, temperature):
    given = random_encoding([3, 1]), random_encoding([2, 2], seed=1), pairs_of([0, 1]), pooling
    assert infonce(*given, None) == infonce(*given, temperature)


def test_infonces_term_for_hard_negatives_by_hand():
    # Image 0 has a right text and two wrong ones. Image 1 has no wrong text, and so no such term.
    scores = torch.tensor([[0.5, 0.1], [0.45, 0.9], [0.55, 0.2], [0.6, 0.7]])
    weights = np.array([[1, 0], [0, 0], [0, 0], [0, 1]], np.float32)
    pairs = Pairs(caption_counts=np.array([3, 1]), weights=weights, pair_weights=weights.sum(1))
    batch = EncodedBatch(Encoding(scores), Encoding(torch.eye(2)), pairs, scorer_for("cls"))
    added = InfoNCE(0.2, hard_negative_weight=3)(batch)[0] - InfoNCE(0.2)(batch)[0]
    # At a quarter of the temperature, the gaps of -0.05 and 0.05 are -1 and 1.
    assert added.item() == pytest.approx(3 * np.log(1 + np.exp(-1) + np.exp(1)), rel=1e-5)
