import errno
import json
import os
import shutil

import numpy as np
import pytest
import torch
import yaml

import tern as library
from tern.data.store_writer import write_store
from tern.training import module
from tests.support import UNPERTURBED, ArraySource, collection_of, logged, toy_data, toy_store, weights_of


@pytest.mark.parametrize("model", ["tern", "teran"])
@pytest.mark.slow
def test_training_learns_and_keeps_its_best_weights(model, train, tern, tmp_path):
    data = toy_store(tmp_path / "store", ["train"] * 200 + ["val"] * 30).folder
    train(
        f"model={model}",
        "data.batch_size=32",
        "data.captions_per_image=2",
        "trainer.max_epochs=10",
        "optim.lr=5e-3",
        *UNPERTURBED,
        data=data,
    )
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    tern("evaluate", f"checkpoint={moved}", f"data.path={data}", "split=val", f"out={moved}", "relevance=[]")
    metrics = json.loads((moved / "metrics.json").read_text())["metrics"]
    assert metrics["t2i/r1"] > 40  # chance is 3
    assert metrics["rsum"] == pytest.approx(max(logged(moved, "val/rsum").values()))


@pytest.mark.slow
def test_the_best_weights_can_be_chosen_by_ndcg(train, tern, store, tmp_path):
    run = tmp_path / "run"
    said = train("validation.best_by=ndcg_rouge_l", "trainer.max_epochs=4", "optim.lr=0.1", "optim.schedule=step").err
    t2i, i2t = (logged(run, f"val/{direction}/ndcg_rouge_l") for direction in ("t2i", "i2t"))
    best = max(t2i, key=lambda step: t2i[step] + i2t[step])
    assert f"summed ndcg_rouge_l {t2i[best] + i2t[best]:.4f}  (best)" in said
    for checkpoint, step in ((run, best), (run / "last.ckpt", max(t2i))):
        tern(
            "evaluate",
            f"checkpoint={checkpoint}",
            f"data.path={store.folder}",
            "split=val",
            f"out={run}",
            "relevance=[rouge_l]",
        )
        assert json.loads((run / "metrics.json").read_text())["metrics"]["t2i/ndcg_rouge_l"] == pytest.approx(t2i[step])


@pytest.mark.slow
def test_seed_zero_is_a_seed(train, tmp_path):
    for out, seed in (("a", 0), ("b", 0), ("c", 1)):
        train(f"seed={seed}", "trainer.max_steps=3", out=out)
    a, b, c = ((tmp_path / out / "model.safetensors").read_bytes() for out in "abc")
    assert a == b != c


@pytest.mark.parametrize("frozen", ["true", "false"])
@pytest.mark.slow
def test_a_run_continued_from_any_step_ends_alike(frozen, train, tmp_path):
    train(f"model.freeze_text={frozen}", out="whole")
    an_epoch = min(logged(tmp_path / "whole", "val/rsum"))
    for stop in (3, an_epoch - 1, an_epoch, an_epoch + 1, "null"):
        train(f"model.freeze_text={frozen}", f"trainer.max_steps={stop}", out="pieces")
    torch.testing.assert_close(weights_of(tmp_path / "pieces"), weights_of(tmp_path / "whole"), atol=0, rtol=0)
    assert "already" in train(f"model.freeze_text={frozen}", out="pieces").err


def test_a_run_is_never_continued_or_replaced_by_another(train, tmp_path):
    train("trainer.max_steps=2")
    weights = (tmp_path / "run" / "model.safetensors").read_bytes()
    assert "loss.margin=0.2 (now 0.3)" in train("loss.margin=0.3", status=1).err
    assert "other images" in train(data=toy_store(tmp_path / "other", ["train"] * 9, seed=1).folder, status=1).err
    (tmp_path / "run" / "last.ckpt").unlink()
    assert "no last.ckpt" in train(status=1).err
    assert (tmp_path / "run" / "model.safetensors").read_bytes() == weights


@pytest.mark.slow
def test_changed_features_are_not_continued_on(train, store, tmp_path):
    data = shutil.copytree(store.folder, tmp_path / "store")
    train("trainer.max_steps=2", data=data)
    np.load(data / "features.npy", mmap_mode="r+")[40, 3] += 1
    assert "other images, captions or features. Restore its data" in train(data=data, status=1).err


@pytest.mark.slow
def test_the_log_gives_the_real_batch_size_where_images_have_few_captions(train, tmp_path):
    data = toy_store(tmp_path / "store", ["train"] * 12 + ["val"] * 3)
    captions = len(data.collection.head(12).captions)  # two to four an image
    settings = ["trainer.max_steps=1", "data.batch_size=30"]
    short = train(*settings, "data.captions_per_image=5", data=data.folder, out="short").err
    assert f"A batch has about {round(captions / 2)} pairs" in short  # six of the twelve images
    full = train(*settings, "data.captions_per_image=1", data=data.folder, out="full").err
    assert "A batch has about" not in full


@pytest.mark.slow
def test_a_finished_run_names_the_limit_that_it_reached(train):
    train("trainer.max_steps=2", "~optim.clip")
    assert "Raise trainer.max_steps to go on" in train("trainer.max_steps=2", "~optim.clip").err
    train("~optim.clip")
    assert "Raise trainer.max_epochs to go on" in train("~optim.clip").err


@pytest.mark.parametrize("splits", [[None] * 2, ["train", "val"]])
@pytest.mark.slow
def test_three_images_are_the_least(splits, train, tmp_path):
    assert "at least three images" in train(data=toy_store(tmp_path / "two", splits).folder, status=1).err
    three = toy_store(tmp_path / "three", splits[:1] + splits).folder
    assert "Training on 2 images" in train("data.val_share=0.9", "trainer.max_steps=1", data=three).err


def test_data_without_splits_is_split_and_says_so(train, tern, tmp_path):
    data = toy_store(tmp_path / "store", [None] * 30).folder
    assert "held out by a seeded hash" in train("trainer.max_steps=1", data=data).err
    result = tern("evaluate", f"checkpoint={tmp_path / 'run'}", f"data.path={data}", f"out={tmp_path}", "relevance=[]")
    assert "4 images" in result.out
    assert "The data has no splits. Left out" in result.out


@pytest.mark.slow
def test_collapse_is_warned_of_once(train, tmp_path):
    _, regions = toy_data([None] * 2)
    alike = collection_of([["red dog"]] * 20, ["train"] * 19 + ["val"])
    write_store(
        alike, ArraySource(dict.fromkeys(alike.image_ids, regions["0"]) | {"19": regions["1"]}), tmp_path / "store"
    )
    still = [
        *UNPERTURBED,
        "data.batch_size=2",
        "data.positives=paired",
        "trainer.max_epochs=8",
    ]
    err = train(*still, data=tmp_path / "store").err
    assert err.count("collapsed") == 1
    assert "loss.warmup_epochs" in err
    assert "collapsed" not in train(*still[:-1], out="healthy").err


@pytest.mark.parametrize(("row", "value"), [(5, np.nan), (5, np.inf), (26, np.nan)])
@pytest.mark.slow
def test_a_broken_feature_names_its_image_and_keeps_the_checkpoint(row, value, train, store, tmp_path):
    data = shutil.copytree(store.folder, tmp_path / "store")
    train("data.region_dropout=0", "trainer.max_steps=2", data=data)
    before = weights_of(tmp_path / "run")
    np.load(data / "features.npy", mmap_mode="r+")[store.starts[row], 0] = value
    assert f"Image {row} " in train("data.region_dropout=0", data=data, status=1).err
    torch.testing.assert_close(weights_of(tmp_path / "run"), before, atol=0, rtol=0)


@pytest.mark.slow
def test_a_nan_loss_names_its_step_and_keeps_the_checkpoint(train, tmp_path, monkeypatch):
    real = module.batch_loss

    def spoiled(model, batch, *more):
        loss, figures = real(model, batch, *more)
        return (loss * torch.nan, figures | {"loss": loss.detach() * torch.nan}) if batch.step == 4 else (loss, figures)

    monkeypatch.setattr(module, "batch_loss", spoiled)
    assert "nan at step 5" in train("trainer.checkpoint_every_n_steps=3", status=1).err
    assert torch.load(tmp_path / "run" / "last.ckpt", weights_only=True)["global_step"] == 3
    assert all(weight.isfinite().all() for weight in weights_of(tmp_path / "run").values())


@pytest.mark.slow
def test_a_full_disk_keeps_the_checkpoint_and_a_rerun_continues(train, tmp_path, full_disk):
    train(out="whole")
    train("trainer.max_steps=2")
    with full_disk(after=(tmp_path / "run" / "last.ckpt").stat().st_size // 2):
        err = train(status=1).err
    assert os.strerror(errno.EFBIG) in err
    assert torch.load(tmp_path / "run" / "last.ckpt", weights_only=True)["global_step"] == 2
    train()
    torch.testing.assert_close(weights_of(tmp_path / "run"), weights_of(tmp_path / "whole"), atol=0, rtol=0)
    assert not list((tmp_path / "run").glob(".*"))


@pytest.mark.slow
def test_mixed_precision_trains_with_clipping_and_the_fused_optimiser(train, tmp_path):
    for out, precision in (("half", "bf16-mixed"), ("full", "32-true")):
        train(f"trainer.precision={precision}", "trainer.max_steps=2", "model.dropout=0", out=out)
    half, full = (logged(tmp_path / out, "train/loss")[2] for out in ("half", "full"))
    assert half != full
    assert half == pytest.approx(full, rel=0.05)


def test_a_sweep_gives_each_job_its_own_run(train, tmp_path):
    train("--multirun", "seed=0,1", "trainer.max_steps=1", out="a, sweep")
    runs = sorted((tmp_path / "a, sweep").iterdir())
    assert [(run.name, yaml.safe_load((run / "config.yaml").read_text())["seed"]) for run in runs] == [
        ("seed=0", 0),
        ("seed=1", 1),
    ]


def test_awkward_paths_need_no_quoting(train, store, tmp_path):
    data = shutil.copytree(store.folder, tmp_path / "my data, v=2 [é] (it's)")
    train("trainer.max_steps=1", data=data, out="索引 {1}, a=b")
    assert library.load(tmp_path / "索引 {1}, a=b").encode_texts(["red dog"]).vectors.shape == (1, 16)


BAD_SETTINGS = [
    ("model.heads=3", "does not divide"),
    ("+trainer.limit_trian_batches=2", "Did you mean trainer.limit_train_batches?"),
    ("data.path=nowhere", "data.path: nowhere does not exist"),
    ("+optim._target_=torch.optim.Sgd", "cannot import torch.optim.Sgd"),
]
MORE_BAD_SETTINGS = [
    ("model.pooling=max", "'cls', 'MrSw', 'MwSr', 'Symm' or 'MrAVGw'"),
    ("model.text_layers=9", "has 2 layers"),
    ("model.freeze_text=maybe", "model.freeze_text should be a valid boolean"),
    ("data.batch_size=many", "data.batch_size should be a valid integer"),
    ("data.region_dropout=1", "less than 1"),
    ("trainer.devices=0", "devices must be"),
    ("optim.rate=1", "optim.rate"),
    ("+optim.momentum=0.9", "no setting optim.momentum"),
    ("+optim._target_=torch.nn.Tanh", "optim"),
    ("+model.scorer._target_=nowhere.Scorer", "no module 'nowhere'"),
    ("+model.scorer._target_=torch.nn.Tanh", "must be a Scorer"),
    ("+loss.margins=1", "no setting loss.margins"),
    ("~loss", "loss"),
    ("+trainer.limit_train_batches=-3", "Lightning refuses"),
    ("+trainer.callbacks=[stop]", "pytorch_lightning.Callback"),
    ("model.text_model=./no/such/folder", "no such folder"),
    ("init_from=nowhere", "nowhere is not a tern run"),
    ("experiment=huge", "teran_coco"),
]


@pytest.mark.parametrize(
    ("override", "message"),
    [*BAD_SETTINGS, *(pytest.param(*case, marks=pytest.mark.slow) for case in MORE_BAD_SETTINGS)],
)
def test_bad_settings_get_one_message_and_leave_nothing(override, message, train, tmp_path):
    err = train(override, status=1).err
    assert message in err
    assert "Traceback" not in err
    assert not list(tmp_path.iterdir())
