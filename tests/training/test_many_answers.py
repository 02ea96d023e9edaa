"""Training on shared texts, groups, weights and hard negatives."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from scipy.optimize import minimize_scalar

import tern
from tern.data.regions import Regions
from tern.data.relation import text_key
from tern.data.store import Store
from tern.data.store_writer import write_store
from tern.models.encoding import Encoding
from tern.models.scorer import Cosine
from tern.training.losses.base import EncodedBatch
from tern.training.losses.hinge import HingeLoss
from tern.training.losses.infonce import InfoNCE
from tern.training.losses.sigmoid import SigmoidLoss
from tern.training.step import batch_loss
from tests.support import (
    SPEC,
    WIDTH,
    ArraySource,
    batches_for,
    collection_of,
    logged,
    pairs_of,
    shop_store,
    tiny_model,
)

SPLITS = ["train"] * 16 + ["val"] * 4 + ["test"] * 4
LOSSES = {
    "hardest": HingeLoss(0.2),
    "summed": HingeLoss(0.2, 1),
    "infonce": InfoNCE(0.1),
    "sigmoid": SigmoidLoss(0.1, -3),
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return shop_store(tmp_path_factory.mktemp("shop") / "store", splits=SPLITS)


def loss_of(loss, scores, pairs):
    return loss(EncodedBatch(Encoding(scores), Encoding(torch.eye(scores.shape[1])), pairs, Cosine()))[0]


def by_definition(name, scores, weights, columns, pair_weights):
    mean = np.mean([math.log1p(weight) for weight in pair_weights if weight])
    if name == "sigmoid":
        signs, factors = np.where(weights > 0, 1, -1), np.where(weights > 0, np.log1p(weights) / mean, 1)
        return -(torch.tensor(factors) * F.logsigmoid(torch.tensor(signs) * (scores / 0.1 - 3))).sum().float()
    total = 0
    for row, (column, weight) in enumerate(zip(columns, pair_weights, strict=True)):
        for wrong in (scores[row, weights[row] == 0], scores[weights[:, column] == 0, column]):
            gaps = wrong - scores[row, column]
            terms = {
                "hardest": (0.2 + gaps).relu().max(),
                "summed": (0.2 + gaps).relu().sum(),
                "infonce": (gaps / 0.1).exp().sum().log1p(),
            }
            total = total + math.log1p(weight) / mean * terms[name]
    return total


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_follows_its_definition_with_weights_and_hard_negatives(name):
    weights = np.array([[9, 2, 0, 0], [0, 0, 0, 1], [9, 2, 0, 0], [0, 0, 300, 0], [0, 0, 0, 1]], np.float32)
    pairs = pairs_of(range(4), [2, 1, 1, 1], weights=weights, pair_weights=np.array([9.0, 0, 2, 300, 1]))
    scores = torch.rand(5, 4, generator=torch.Generator().manual_seed(0)).requires_grad_()
    found = loss_of(LOSSES[name], scores, pairs)
    expected = by_definition(name, scores, weights, pairs.caption_images, pairs.pair_weights)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, scores), torch.autograd.grad(expected, scores))


def test_the_sigmoid_loss_is_that_of_transformers_siglip(siglip):
    from transformers import AutoModel

    model, generator = AutoModel.from_pretrained(siglip), torch.Generator().manual_seed(0)
    model.logit_scale.data.fill_(math.log(7))
    model.logit_bias.data.fill_(-2)
    ids, pixels = torch.randint(9, (5, 6), generator=generator), torch.randn(5, 3, 56, 56, generator=generator)
    output = model(input_ids=ids, pixel_values=pixels, return_loss=True)
    step = EncodedBatch(Encoding(output.text_embeds), Encoding(output.image_embeds), pairs_of(range(5)), Cosine())
    torch.testing.assert_close(SigmoidLoss(1 / 7, -2)(step)[1]["loss"], output.loss)


def test_without_a_bias_the_sigmoid_loss_takes_the_best_one():
    scores, pairs = torch.rand(6, 6, generator=torch.Generator().manual_seed(0)), pairs_of([0, 1, 2, 2, 3, 4])
    least = minimize_scalar(
        lambda bias: loss_of(SigmoidLoss(0.02, bias), scores, pairs).item(), bounds=(-60, 10), method="bounded"
    )
    assert loss_of(SigmoidLoss(0.02), scores, pairs).item() == pytest.approx(least.fun, rel=1e-4)


def texts_of(batches, batch):
    texts = batches.collection.captions + batches.collection.negatives
    return [texts[row] for row in batches.members(batch.step).texts]


@pytest.mark.parametrize("changes", [{}, {"captions_per_image": 2}, {"positives": "paired"}])
def test_a_batch_marks_every_right_pair_and_holds_hard_negatives_both_ways(changes, text_model, shop):
    images = {image.id: image for image in shop.collection.split("train").images}
    batches, judged_images, judged_texts = batches_for(tiny_model(text_model), shop, **changes), 0, 0
    for batch in map(batches.__getitem__, range(batches.steps_per_epoch)):
        pairs, texts = batch.pairs, texts_of(batches, batch)
        is_right = np.array([[text in images[name].captions for name in pairs.image_ids] for text in texts])
        is_wrong = np.array([[text in images[name].negatives for name in pairs.image_ids] for text in texts])
        if changes.get("positives") == "paired":
            is_right &= np.equal.outer(pairs.image_ids, pairs.image_ids)[pairs.caption_images]
        assert np.array_equal(pairs.positives, is_right)
        assert len(batch.texts) == len(texts)
        for row in np.flatnonzero(pairs.pair_weights):
            column = pairs.caption_images[row]
            assert is_wrong[:, column].any() == bool(images[pairs.image_ids[column]].negatives)
            judged_images += is_wrong[:, column].any()
            if any(texts[row] in image.negatives for image in images.values()) and "captions_per_image" not in changes:
                judged_texts += 1
                assert is_wrong[row].any()
    assert judged_images
    assert judged_texts or "captions_per_image" in changes


def test_similar_images_are_none_that_share_a_text(text_model, tmp_path):
    """Photos of one title are each other's nearest, and would leave the batch without hard negatives."""
    random, collection = np.random.default_rng(0), collection_of([[f"t {n // 2}"] for n in range(40)], ["train"] * 40)
    vectors = np.repeat(random.normal(size=(20, WIDTH)), 2, axis=0) + 0.01 * random.normal(size=(40, WIDTH))
    regions = {str(n): Regions(vector[None], np.array([[0, 0, 1, 1.0]]), vector) for n, vector in enumerate(vectors)}
    write_store(collection, ArraySource(regions), tmp_path / "store")
    model = tiny_model(text_model, features=replace(SPEC, has_whole=True))

    def runs_of_one_title(positives):
        batches = batches_for(model, Store(tmp_path / "store"), batch_size=2, similar_images=2, positives=positives)
        return sum(len(set(batches.step_rows(step) // 2)) == 1 for step in range(20))

    assert runs_of_one_title("paired") == 20
    assert runs_of_one_title("all") <= 1


def test_a_photo_without_a_caption_trains_with_those_of_its_group(text_model, shop):
    first, second, *rest = shop.collection.split("train").images
    images = (replace(first, group="x"), replace(second.with_captions([]), group="x"), *rest)
    store = Store(shop.folder)
    store.collection = replace(shop.collection, images=images)
    trained = batches_for(tiny_model(text_model), store).collection.images[1]
    assert (trained.id, trained.captions) == (second.id, first.captions)


@pytest.mark.parametrize("pooling", ["cls", "MrSw"])
def test_matryoshka_is_the_mean_loss_of_the_models_cut_to_each_size(pooling, text_model, shop):
    def loss(cut_to, dimensions):
        batches = batches_for(tiny_model(text_model, pooling).cut_to(cut_to), shop)
        return batch_loss(batches.model, batches[0], InfoNCE(), dimensions=dimensions)[0].item()

    each = [loss(size, ()) for size in (None, 8, 3)]
    assert len(set(each)) == 3
    assert loss(None, [16, 8, 3]) == loss(None, [8, 3]) == pytest.approx(np.mean(each))


@pytest.mark.slow
def test_dimensions_go_with_any_loss_and_may_not_change(train, train_here, tmp_path):
    train("loss=sigmoid", "loss.dimensions=[8,4]", "trainer.max_epochs=1")
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["loss"]["dimensions"] == [8, 4]
    assert "loss.dimensions=[8, 4]" in train("loss=sigmoid", status=1).err
    assert "have only 16" in train("loss.dimensions=[32]", out="wide", status=1).err
    assert "loss.dimensions" in train("loss.dimensions=8", out="wide", status=1).err
    widths = set()

    def loss(scores, positives, images):
        widths.update(images.widths)
        return scores.mean()

    train_here("loss.dimensions=[4]", "trainer.max_steps=1", out="custom", loss=loss)
    assert widths == {16, 4}


def test_a_custom_loss_gets_the_weights_ids_and_fields_that_it_names(train_here, shop):
    images, calls = {image.id: image for image in shop.collection.images}, []

    def loss(scores, positives, weights, image_ids, caption_ids, fields, unrelated=3):
        calls.append(len(scores))
        assert torch.equal(weights > 0, positives)
        for row, name in enumerate(caption_ids):
            if name is not None:
                image, place = images[name.split("#")[0]], int(name[-1])
                assert weights[row, image_ids.index(image.id)] == image.weights[place]
                assert fields["sku"][row] == image.fields["sku"]
        return scores.mean()

    train_here("trainer.max_steps=2", data=shop.folder, loss=loss)
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda scores, positives, teacher: 0, "missing a required argument: 'teacher'.*caption_ids"),
        (lambda scores: 0, "too many positional"),
        (lambda scores, positives, fields: 0, "asks for fields, and the data has none"),
    ],
)
def test_an_argument_that_cannot_be_given_is_refused_before_anything_is_written(loss, message, train_here, tmp_path):
    with pytest.raises(tern.TernError, match=message):
        train_here(loss=loss)
    assert not (tmp_path / "run").exists()


def test_validation_and_evaluation_credit_the_same_answers(train, tern, shop, tmp_path):
    train("data.group_field=sku", data=shop.folder)
    arguments = [f"checkpoint={tmp_path / 'run'}", f"data.path={shop.folder}", "split=val", "relevance=[]"]
    printed = tern("evaluate", *arguments, f"out={tmp_path / 'out'}").out
    summary = yaml.safe_load((tmp_path / "out/metrics.json").read_text())
    step = summary["origin"]["models"][0]["step"]
    for key in ("rsum", "t2i/map", "i2t/map"):
        assert summary["metrics"][key] == pytest.approx(logged(tmp_path / "run", f"val/{key}")[step])
    assert summary["counts"]["texts"] == len(set(map(text_key, shop.collection.split("val").captions))) < 16
    assert "the same sku" in printed


@pytest.mark.parametrize(
    ("experiment", "rule"),
    [("tern_coco", "paired"), ("teran_flickr30k", "paired"), ("teran_plus", "all"), ("siglip2", "all")],
)
def test_only_the_papers_recipes_keep_the_papers_rule(experiment, rule, tern):
    assert f"positives: {rule}" in tern("train", f"experiment={experiment}", "--cfg", "job").out
