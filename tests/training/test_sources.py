"""Training from captions and photos, with no store. The oracle is the same run from a store."""

import csv
import json
import os
import shutil
from collections import Counter

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image

import tern as library
from tern.backbones.tunable_image import TunableImageBackbone
from tern.backbones.tunable_text import TunableTextBackbone
from tern.backbones.tuning import Tunable
from tern.data.seen_photos import SeenPhotos
from tests.support import WORDS, save_dual_encoder, weights_of

TINY = ["experiment=finetune", "model.unfrozen_layers=1", "model.lora_rank=2", "data.batch_size=8"]
TINY += ["data.captions_per_image=2", "data.similar_images=null", "trainer.precision=32-true", "trainer.steps=2"]
TINY += ["optim.lr=3e-3", "optim.warmup_steps=0", "validation.shares=null", "validation.times=1"]


def write_source(folder, splits=("train",) * 12 + ("val",) * 4 + ("test",) * 4, seed=0):
    """A table and photos of noise. Each photo has a caption of its own, and one that it shares with every third."""
    random = np.random.default_rng(seed)
    (folder / "pictures").mkdir(parents=True)
    with (folder / "table.csv").open("w", newline="") as stream:
        rows = csv.writer(stream)
        rows.writerow(["image", "caption", *(["split"] if splits[0] else [])])
        for number, split in enumerate(splits):
            Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(
                folder / f"pictures/{number}.png"
            )
            for caption in (f"{WORDS[number % 5]} {WORDS[5 + number // 5]}", WORDS[number % 3]):
                rows.writerow([f"{number}.png", caption, *([split] if split else [])])
    return folder / "table.csv"


def replace_photo(photo):
    """Only the bytes tell: the time of modification stays."""
    status = photo.stat()
    Image.new("RGB", (4, 4), "red").save(photo)
    os.utime(photo, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return save_dual_encoder(tmp_path_factory.mktemp("model"), layers=2)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("TERN_CACHE", str(tmp_path / "cache"))
    return write_source(tmp_path / "data")


@pytest.fixture
def tune(tern, table, pretrained, tmp_path):
    def run(*overrides, data=table, out="run", status=0):
        arguments = [f"data.path={data}", f"model.pretrained={pretrained}", f"out={tmp_path / out}"]
        return tern("train", *arguments, *TINY, *overrides, status=status)

    return run


@pytest.fixture
def prepare(tern, pretrained, tmp_path):
    def run(source, *options):
        tern("prepare", source, "--extractor", pretrained, "--out", tmp_path / "store", *options)
        return tmp_path / "store"

    return run


@pytest.fixture
def frozen_reads(monkeypatch):
    """Counts the photos and the texts that go through the frozen blocks."""
    counts, run = Counter(), Tunable._run_frozen_blocks

    def counting(self, states, *more):
        counts["photos" if isinstance(self, TunableImageBackbone) else "texts"] += len(states)
        return run(self, states, *more)

    monkeypatch.setattr(Tunable, "_run_frozen_blocks", counting)
    return counts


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
