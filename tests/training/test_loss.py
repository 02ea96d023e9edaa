import numpy as np
import pytest
import torch

from tern.models.settings import POOLINGS
from tern.models.encoding import Encoding
from tern.training.loss import Pairs, distillation_loss, ranking_loss
from tests.support import looped_scores, random_encoding


def pairs_of(image_ids, caption_counts=None):
    ones = np.ones(len(image_ids), int)
    return Pairs(image_ids=np.array(image_ids), caption_counts=np.array(caption_counts or ones), region_counts=ones)


def looped_loss(scores, pairs, margin, hardest):
    """The definition, with a dense backward pass."""
    ids, loss = pairs.image_ids, 0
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
    hinges = ranking_loss(
        Encoding(scores), Encoding(torch.eye(3)), pairs_of([0, 1, 2]), pooling="cls", margin=0.2, hardest=hardest
    )
    assert [float(value) for value in hinges[:3]] == pytest.approx([loss, active, count])


@pytest.mark.parametrize("hardest", [True, False])
def test_another_caption_of_the_same_image_is_no_negative(hardest):
    perfect = Encoding(torch.eye(2)[[0, 0, 1]])
    assert ranking_loss(perfect, perfect, pairs_of([0, 0, 1]), pooling="cls", margin=0.2, hardest=hardest).loss == 0


@pytest.mark.parametrize("hardest", [True, False])
@pytest.mark.parametrize("pooling", ["cls", "MrSw"])
def test_a_batch_of_one_image_has_a_finite_loss_and_gradient(pooling, hardest):
    captions, images = random_encoding([2, 3]), random_encoding([4, 4], seed=1)
    loss = ranking_loss(captions, images, pairs_of([7, 7]), pooling=pooling, margin=0.2, hardest=hardest).loss
    (gradient,) = torch.autograd.grad(loss, captions.vectors if pooling == "cls" else captions.tokens.values)
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("hardest", [True, False])
@pytest.mark.parametrize("pooling", POOLINGS)
def test_loss_and_sparse_gradients_equal_the_plain_ones(pooling, hardest):
    captions, images = random_encoding([3, 1, 6, 4, 4, 2, 5, 3]), random_encoding([5, 2, 7, 1, 4], seed=1)
    pairs = pairs_of([10, 11, 10, 12, 13], [2, 1, 1, 3, 1])
    leaves = [side.vectors if pooling == "cls" else side.tokens.values for side in (captions, images)]
    loss = ranking_loss(captions, images, pairs, pooling=pooling, margin=0.2, hardest=hardest).loss
    plain = looped_loss(looped_scores(captions, images, pooling), pairs, 0.2, hardest)
    assert plain > 0
    torch.testing.assert_close(loss, plain)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), torch.autograd.grad(plain, leaves))


def test_distillation_by_hand():
    # Standardised and doubled, scores of 7 and 3 are 4 apart; the cosines are 15 x 0.1 apart.
    teacher, student = (np.array([1, np.exp(-gap)]) / (1 + np.exp(-gap)) for gap in (4, 1.5))
    loss = distillation_loss(torch.tensor([[0.3, 0.2]]), torch.tensor([[7.0, 3.0]]))
    assert loss.item() == pytest.approx(0.5 * (teacher * np.log(teacher / student)).sum(), rel=1e-5)


def test_distillation_moves_only_the_single_vectors():
    captions, images = random_encoding([2, 3, 1]), random_encoding([4, 4, 2], seed=1)
    options = {"pooling": "MrSw", "margin": 0.2, "hardest": False, "distill": True}
    ranking_loss(captions, images, pairs_of([0, 1, 2]), **options).distillation.backward()
    assert all(side.vectors.grad.any() and side.tokens.values.grad is None for side in (captions, images))


@pytest.mark.parametrize("pooling", ["cls", "MrAVGw"])
def test_infonce_is_the_cross_entropy_in_both_directions(pooling):
    captions, images = random_encoding([3, 1, 4, 2]), random_encoding([2, 5, 3, 3], seed=1)
    leaves = [side.vectors if pooling == "cls" else side.tokens.values for side in (captions, images)]
    logits = looped_scores(captions, images, pooling) / 0.1
    expected = sum(torch.nn.functional.cross_entropy(z, torch.arange(4), reduction="sum") for z in (logits, logits.T))
    found = ranking_loss(captions, images, pairs_of(range(4)), pooling=pooling, margin=0.2, temperature=0.1).loss
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, leaves), torch.autograd.grad(expected, leaves))


def test_infonce_finds_no_negative_among_one_images_captions():
    captions, images = random_encoding([3, 1]), random_encoding([2])
    loss = ranking_loss(captions, images, pairs_of([7], [2]), pooling="cls", margin=0.0, temperature=0.1).loss
    assert loss == 0
    assert not torch.autograd.grad(loss, captions.vectors)[0].any()
