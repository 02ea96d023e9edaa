import numpy as np
import pytest
import torch

from tern.backbones.text_cache import CachedStates
from tern.training.losses.hinge import HingeLoss
from tern.training.optimizers import lr_multiplier, make_optimizer
from tern.training.plan import RunPlan
from tern.training.settings import OptimSettings
from tern.training.step import batch_loss
from tests.support import assert_caching_repeats_dropout, batches_for, gradients, hinge_loss, sequences, tiny_model


@pytest.mark.parametrize("captions_per_image", [1, 2, 5])
def test_an_epoch_pairs_each_caption_once_with_its_own_image(captions_per_image, text_model, store):
    model, train = tiny_model(text_model), store.collection.split("train")
    ids = model.text.backbone.tokenizer(train.captions)
    expected = sorted(zip(train.caption_images.tolist(), (row.tolist() for row in sequences(ids)), strict=True))
    batches = batches_for(model, store, batch_size=2 * captions_per_image, captions_per_image=captions_per_image)
    seen = []
    for batch in map(batches.__getitem__, range(batches.steps_per_epoch)):
        rows = batches.step_rows(batch.step)
        assert batch.pairs.caption_counts.max() <= captions_per_image
        assert np.array_equal(batch.images.features.values, store.features[store.region_rows(rows)])
        seen += zip(
            rows[batch.pairs.caption_images].tolist(), (row.tolist() for row in sequences(batch.texts)), strict=True
        )
    for pair in seen:
        expected.remove(pair)
    assert len(expected) <= captions_per_image  # an odd group is left over


def test_the_order_changes_with_epoch_and_seed_alone(text_model, store):
    model = tiny_model(text_model)
    batches, again, other = (batches_for(model, store, seed=seed) for seed in (0, 0, 1))
    first = batches.step_rows(1).tolist()
    assert first == again.step_rows(1).tolist()
    assert first != other.step_rows(1).tolist()
    assert first != batches.step_rows(1 + batches.steps_per_epoch).tolist()


def test_region_dropout_keeps_features_with_their_boxes(text_model, store):
    batch = batches_for(tiny_model(text_model), store, region_dropout=0.4)[0]
    left = {3: 2, 4: 2, 5: 3}
    assert batch.images.features.lengths.tolist() == [
        left[count] for count in store.counts[list(map(int, batch.pairs.image_ids))]
    ]
    stored = np.hstack([store.features, store.boxes]).tolist()
    assert all(
        row in stored for row in torch.hstack([batch.images.features.values, batch.images.boxes.values]).tolist()
    )


def test_word_masking_spares_the_special_tokens(text_model, store):
    model = tiny_model(text_model)
    plain, masked = (batches_for(model, store, batch_size=64, word_masking=chance)[0].texts for chance in (0, 0.5))
    hidden = masked.values == model.text.backbone.tokenizer.mask_id
    assert torch.equal(masked.values[~hidden], plain.values[~hidden])
    assert not any(row[0] or row[-1] for row in sequences(masked.with_values(hidden)))
    assert 0.4 < hidden.sum() / (len(hidden) - 2 * len(masked)) < 0.6


def test_a_frozen_backbone_reads_each_caption_once(text_model, store, tmp_path, monkeypatch):
    monkeypatch.setenv("TERN_CACHE", str(tmp_path))
    model = tiny_model(text_model, freeze_text=True)
    backbone, calls = model.text.backbone, []
    ids = backbone.tokenizer(store.collection.captions[:20])
    expected = model.encode_tokens(ids).vectors
    backbone.register_forward_hook(lambda *_: calls.append(1))
    CachedStates(backbone, ids).fill(np.arange(20))
    states = CachedStates(backbone, ids)[:]
    assert torch.equal(
        CachedStates(backbone, ids[5:9])[np.arange(3, -1, -1)].values, states[np.arange(8, 4, -1)].values
    )
    torch.testing.assert_close(model.encode_states(states).vectors, expected, atol=1e-3, rtol=0)
    assert len(calls) == 1

    next(backbone.parameters()).mul_(2)
    assert not torch.equal(CachedStates(backbone, ids)[:].values, states.values)


@pytest.mark.parametrize("hardest", [True, False])
@pytest.mark.parametrize("pooling", ["cls", "MrSw"])
def test_gradient_caching_gives_the_plain_gradients(pooling, hardest, text_model, store):
    model = tiny_model(text_model, pooling)
    batches = batches_for(model, store)
    plain, cached = (gradients(model, hinge_loss(batches, hardest=hardest, chunk_size=size)) for size in (None, 3))
    torch.testing.assert_close(cached, plain, atol=1e-4, rtol=1e-4)


def test_gradient_caching_repeats_each_chunks_dropout(text_model, store, monkeypatch):
    assert_caching_repeats_dropout(tiny_model(text_model, dropout=0.3), store, monkeypatch)


@pytest.mark.parametrize(("chunk_size", "passes"), [(64, [8]), (8, [8]), (4, [4, 4, 4, 4])])
def test_gradient_caching_runs_a_batch_that_fits_one_chunk_only_once(chunk_size, passes, text_model, store):
    model, sizes = tiny_model(text_model), []
    model.image.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    hinge_loss(batches_for(model, store), chunk_size=chunk_size).backward()
    assert sizes == passes


def test_gradient_caching_holds_few_activations(text_model, store):
    model = tiny_model(text_model, "cls")
    batches = batches_for(model, store, batch_size=48)

    def held(chunk_size):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            hinge_loss(batches, chunk_size=chunk_size)
        return sum(sizes)

    assert held(8) < held(None) / 10


@pytest.mark.parametrize("hardest", [True, False])
@pytest.mark.parametrize("pooling", ["cls", "Symm"])
def test_a_step_never_reads_a_value_back_from_the_device(pooling, hardest, text_model, store):
    """Meta tensors have no values, so whatever would make a GPU wait raises here."""
    model = tiny_model(text_model, pooling, dropout=0.1)
    batches = batches_for(model.to("meta"), store, captions_per_image=2, region_dropout=0.2, word_masking=0.2)
    hinge_loss(batches, hardest=hardest).backward()
    assert all(weight.grad.is_meta for weight in model.parameters())


def test_distillation_moves_only_the_single_vectors(text_model, store):
    def token_and_vector_gradients(distill):
        model, encodings = tiny_model(text_model, distill=distill), []
        model.image.register_forward_hook(lambda *hooked: encodings.append(hooked[2]))
        batches = batches_for(model, store)
        loss, figures = batch_loss(batches.model, batches[0], HingeLoss())
        assert ("distillation" in figures) == distill
        return torch.autograd.grad(loss, [encodings[0].tokens.values, encodings[0].vectors], allow_unused=True)

    (plain_tokens, plain_vectors), (tokens, vectors) = map(token_and_vector_gradients, (False, True))
    assert torch.equal(tokens, plain_tokens)
    assert plain_vectors is None
    assert vectors.any()


def optim(**changes):
    settings = {"lr": 1.0, "pretrained_lr_scale": 0.1, "weight_decay": 0.0, "clip": None, "warmup_steps": 4}
    return OptimSettings(**settings | {"schedule": "step", "decay_epoch": 2} | changes)


def test_schedules_by_hand():
    plan = RunPlan(steps=30, steps_per_epoch=10, batches=30, warmup_steps=4, validation_interval=10, log_interval=1)
    assert [lr_multiplier(optim(), plan, step) for step in (0, 3, 19, 20)] == [0.25, 1, 1, 0.1]
    assert lr_multiplier(optim(schedule="cosine"), plan, 10) == pytest.approx(0.75)


def test_the_text_backbone_has_its_own_rate(text_model):
    model = tiny_model(text_model)
    rates = {
        weight: group["lr"]
        for group in make_optimizer(model, HingeLoss(), optim()).param_groups
        for weight in group["params"]
    }
    assert all(
        rates[weight] == (0.1 if name.startswith("text.backbone") else 1) for name, weight in model.named_parameters()
    )
