"""Training from captions and photos, with no store. The oracle is the same run from a store."""

import hashlib
import json
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

import tern as library
from tern.backbones.text import TextBackbone
from tern.backbones.text_cache import CachedStates
from tern.backbones.tunable_text import TunableTextBackbone
from tern.data.captions import read_captions
from tern.data.image_set import ImageSet
from tern.data.ragged import Ragged
from tern.data.relation import Relation
from tern.data.seen_photos import SeenPhotos
from tern.data.store import FeatureSpec, Store
from tern.models.architecture import build_model
from tern.models.settings import HEADS
from tern.training.losses.infonce import InfoNCE
from tern.training.settings import DataSettings
from tern.training.sources.epoch_order import EpochOrder
from tern.training.sources.pretrained_vectors import PretrainedVectors
from tern.training.step import batch_loss
from tests.support import assert_same_first_step, batches_for, collection_of, finish, start, weights_of
from tests.training.sources.tables import TINY, replace_photo, write_source


def test_a_source_trains_as_its_store_does(tune, prepare, tmp_path):
    table = write_source(tmp_path / "unsplit", [None] * 24)
    photos = shutil.move(table.parent / "pictures", tmp_path / "elsewhere")
    table.write_text(table.read_text().replace("image,caption", "a,b"))
    (photos / "3.png").unlink()
    (photos / "5.png").write_bytes((photos / "5.png").read_bytes()[:50])
    shutil.copy(photos / "6.png", photos / "7.png")

    err = tune(f"data.images={photos}", "data.image_field=a", "data.caption_field=b", data=table).err
    assert f"photos   {photos}" in err and "are held out" in err
    assert "Skipped images whose photo is missing (1): 3.png" in err
    assert f"Skipped images whose photo is unreadable (1): {photos / '5.png'}" in err
    tune(data=prepare(table, "--images", photos, "--image-field", "a", "--caption-field", "b"), out="stored")
    torch.testing.assert_close(weights_of(tmp_path / "run"), weights_of(tmp_path / "stored"), atol=0, rtol=0)
    seen, stored = (SeenPhotos.read(tmp_path / run / "digests.npz") for run in ("run", "stored"))
    assert len(seen.train) and np.array_equal(seen.train, stored.train) and np.array_equal(seen.val, stored.val)
    manifests = [json.loads((tmp_path / run / "run.json").read_text()) for run in ("run", "stored")]
    assert all(manifests[0][key] == manifests[1][key] for key in ("features", "pretrained", "model"))


def test_the_evaluation_that_training_suggests_runs_as_printed(tune, tern, table, tmp_path):
    header, *rows = table.read_text().splitlines()
    table.write_text("\n".join([f"{header},Unit price", *(f"{row},007" for row in rows)]))
    _, *command = shlex.split(tune("data.fields=['Unit price=number']").err.splitlines()[-1])
    assert "Unit price (number)" in tern(*command, "relevance=[]").err
    assert (tmp_path / "run/results/metrics.json").exists()


def test_each_distinct_item_passes_the_frozen_blocks_once(tune, table, frozen_reads):
    shutil.copy(table.parent / "pictures/0.png", table.parent / "pictures/1.png")
    tune("trainer.steps=4", "data.similar_images=2", "validation.times=2", "validation.shares=[0.5]")
    assert frozen_reads == {"photos": 15, "texts": 16 + 3}
    moved = shutil.copytree(table.parent, table.parent.with_name("moved"))
    tune("trainer.steps=1", "data.similar_images=2", data=moved, out="again")
    assert frozen_reads == {"photos": 15, "texts": 16 + 3}


def test_a_short_run_computes_only_what_it_reads_and_equal_texts_once(tune, frozen_reads, monkeypatch):
    sizes, run = [], TunableTextBackbone.trained_part

    def counting(self, texts):
        if torch.is_grad_enabled():
            sizes.append(len(texts))
        return run(self, texts)

    monkeypatch.setattr(TunableTextBackbone, "trained_part", counting)
    tune("trainer.steps=1")
    assert frozen_reads["photos"] == 4 + 4  # one batch, and the val split
    assert frozen_reads["texts"] == 4 + 4 + 3
    assert len(sizes) == 1 and sizes[0] <= 4 + 3  # of eight texts, four are drawn from three


def test_a_photo_replaced_after_prepare_is_refused(tune, prepare, table):
    store = prepare(table)
    replace_photo(table.parent / "pictures/2.png")
    assert "2.png has been replaced since the store was prepared" in tune(data=store, status=1).err


@pytest.mark.slow
def test_a_photo_replaced_before_resuming_is_refused(tune, table):
    tune("trainer.max_steps=1")
    replace_photo(table.parent / "pictures/13.png")
    assert "The photo of 13.png has been replaced since" in tune(status=1).err


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], ["model.unfrozen_layers=all"]])
@pytest.mark.parametrize("name", ["2.png", "13.png"])
def test_a_photo_replaced_during_a_run_is_refused(name, overrides, table, pretrained, tmp_path):
    class Replace(pl.Callback):
        def on_train_batch_end(self, *_):
            replace_photo(table.parent / "pictures" / name)

    settings = [*TINY, f"model.pretrained={pretrained}", "trainer.steps=6", *overrides]
    with pytest.raises(library.TernError, match=f"{name} has been replaced since this command began"):
        library.train(table, tmp_path / "run", *settings, callbacks=[Replace()])


def test_another_model_than_the_stores_is_refused(tune, prepare, table, siglip):
    assert "model.pretrained is" in tune(f"model.pretrained={siglip}", data=prepare(table), status=1).err


@pytest.mark.slow
def test_init_from_keeps_the_runs_model(tern, tune, table, pretrained, siglip, tmp_path):
    tune()
    start = f"init_from={tmp_path / 'run'}"
    assert "was built on" in tune(start, f"model.pretrained={siglip}", out="next", status=1).err
    tern("train", f"data.path={table}", f"out={tmp_path / 'next'}", *TINY, start)
    assert json.loads((tmp_path / "next/run.json").read_text())["features"]["extractor"] == str(pretrained)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["siglip2", "small"])
def test_a_frozen_backbone_trains_on_a_source_as_on_its_store(
    recipe, tern, table, prepare, pretrained, text_model, tmp_path
):
    settings = [f"experiment={recipe}", "data.batch_size=8", "data.captions_per_image=1", "trainer.max_epochs=1"]
    settings += ["data.region_dropout=0", "data.word_masking=0", "data.similar_images=2"]
    if recipe == "small":
        settings += [f"model.text_model={text_model}", "model.width=16"]
    for name, data in (("direct", table), ("stored", prepare(table))):
        tern("train", f"data.path={data}", f"model.pretrained={pretrained}", f"out={tmp_path / name}", *settings)
    torch.testing.assert_close(weights_of(tmp_path / "direct"), weights_of(tmp_path / "stored"), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_store_and_a_source_train_together_with_crops_and_resume(tune, prepare, table, tmp_path):
    both = f"[{prepare(table)},{write_source(tmp_path / 'more', seed=1)}]"
    settings = ["data.crop=0.5", "data.similar_images=2", "trainer.steps=3"]
    assert "Training on 24 images" in tune(*settings, data=both).err
    tune(*settings, "trainer.max_steps=1", data=both, out="broken")
    shutil.rmtree(tmp_path / "cache")
    tune(*settings, data=both, out="broken")
    torch.testing.assert_close(weights_of(tmp_path / "broken"), weights_of(tmp_path / "run"), atol=1e-6, rtol=0)


class LayerOf(TextBackbone):
    frozen, width = True, 1

    def __init__(self, layer=1):
        super().__init__()
        self.layer = layer
        self.register_buffer("one", torch.ones(1))

    def forward(self, ids):
        return ids.map(lambda values: self.layer * self.one * values[:, None])


def test_a_custom_backbones_arguments_are_in_the_cache_key(table):
    ids = Ragged.of([torch.tensor([1, 2])])
    states = [CachedStates(backbone, ids)[:].values.flatten().tolist() for backbone in (LayerOf(), LayerOf(layer=3))]
    assert states == [[1, 2], [3, 6]]


def test_equal_texts_give_the_gradients_of_separate_ones(table, pretrained):
    store = ImageSet("table", read_captions(table))
    features = FeatureSpec(extractor=str(pretrained), width=16, has_boxes=True, has_whole=True)
    settings = {"pooling": "fused", "word_weight": 0.5, "hubness": 0.0, "neighbours": 2, "remembered": 6}
    model = build_model({"_target_": HEADS, "unfrozen_layers": 1} | settings, features)
    for backbone in (model.image.backbone, model.text.backbone):
        backbone.start_training()
    batches = batches_for(model, store, captions_per_image=2)
    shared = batches[0]
    assert len(shared.texts.distinct) < len(shared.texts) == 8
    separate = replace(shared, texts=batches.texts.read(batches.members(0).texts))

    def gradients(batch, chunk_size):
        model.zero_grad()
        batch_loss(model, batch, InfoNCE(0.1), chunk_size)[0].backward()
        return [weight.grad for weight in model.text.parameters() if weight.grad is not None]

    expected = gradients(separate, None)
    assert max(gradient.abs().max() for gradient in expected) > 0.1
    for chunk_size in (None, 5):
        torch.testing.assert_close(gradients(shared, chunk_size), expected, atol=1e-4, rtol=1e-4)


def test_a_short_run_compares_only_the_first_pool_of_images(monkeypatch):
    monkeypatch.setattr("tern.training.sources.neighbours._POOL", 8)
    collection, asked = collection_of([[str(number)] for number in range(30)]), []
    vectors = np.random.default_rng(0).normal(size=(30, 4))

    def new_order():
        settings = DataSettings(path="", batch_size=6, similar_images=2)
        return EpochOrder(
            np.arange(30), Relation.of(collection), settings, [0], lambda rows: asked.extend(rows) or vectors[rows]
        )

    order = new_order()
    order.captions(0)
    assert len(asked) == 8 and sorted(asked) == order.compared_images(range(1)).tolist()
    epoch = [order.captions(step)[0].tolist() for step in range(5)]
    assert sorted(np.concatenate(epoch)) == list(range(30))
    assert new_order().captions(3)[0].tolist() == epoch[3]


def test_one_pass_gives_the_digests_that_runs_have_recorded(store):
    files = b"".join((store.folder / f"{name}.npy").read_bytes() for name in ("features", "boxes"))
    assert store.features_digest() == hashlib.sha256(store.counts.tobytes() + files).hexdigest()
    rows = np.arange(len(store))
    expected = [int(store.rows_digest(row[None])[:16], 16) for row in rows]
    assert store.feature_digests(rows).tolist() == expected and store.feature_digests(rows[3:]).tolist() == expected[3:]


@pytest.mark.slow
def test_similar_images_are_found_by_the_pretrained_vectors_whatever_the_weights_now(tune, prepare, table, monkeypatch):
    found, read = {}, PretrainedVectors.__getitem__

    def recording(self, rows):
        found.update(zip(rows.tolist(), read(self, rows), strict=True))
        return read(self, rows)

    tune("optim.lr=0.1")
    monkeypatch.setattr(PretrainedVectors, "__getitem__", recording)
    tune("data.similar_images=2", f"init_from={table.parents[1] / 'run/last.ckpt'}", out="next")
    np.testing.assert_allclose([found[row] for row in range(12)], Store(prepare(table)).whole[:12], atol=1e-2)


@pytest.mark.slow
def test_two_ranks_take_the_step_of_one(tune, table, pretrained, tmp_path):
    (table.parent / "pictures/3.png").write_bytes(b"no photo")
    settings = ["data.similar_images=2", "trainer.max_steps=1", "optim.clip=null", "trainer.log_every_n_steps=1"]
    tune(*settings, out="one")
    arguments = [f"data.path={table}", f"model.pretrained={pretrained}", f"out={tmp_path / 'two'}", *TINY, *settings]
    ranks = ["trainer.accelerator=cpu", "trainer.devices=2", "data.workers=1"]
    _, err = finish(start("train.py", *arguments, *ranks, TERN_CACHE=str(tmp_path / "other")))
    assert err.count("Skipped images whose photo is unreadable") == 1
    assert_same_first_step(tmp_path / "two", tmp_path / "one", tolerance=1e-2)
