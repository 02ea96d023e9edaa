"""No figure on `val` or `test` comes from a photo that the run trained on, and none hides how far the run came."""

import json
import re
import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
from PIL import Image

import tern as library
from tern.data.scenes import draw_scenes
from tern.data.store import Store
from tern.export.hub_card import model_card
from tern.models.run import SavedRun

HEADS = ["experiment=siglip2", "model=tern", "data.batch_size=8", "model.remembered=8", "model.neighbours=2"]
QUICK = [*HEADS, "trainer.max_epochs=1", "trainer.accelerator=cpu"]


@pytest.fixture
def prepare(tern, siglip, tmp_path, monkeypatch):
    """Makes a store from rows of a photo's number, its name and its split. 40 photos have 20 titles."""
    monkeypatch.chdir(tmp_path)
    draw_scenes(Path("scenes"), {"train": 41})

    def run(store, rows, *options):
        Path(folder := f"{store}-photos").mkdir()
        for number, name, _ in rows:
            shutil.copy(f"scenes/{number:04}.jpg", f"{folder}/{name}.jpg")
        lines = (f"{name}.jpg,red {chr(97 + number // 2)},{split}\n" for number, name, split in rows)
        Path(folder, "captions.csv").write_text("image,caption,split\n" + "".join(lines))
        return tern("prepare", folder, "--extractor", siglip, "--out", store, *options).err

    return run


@pytest.fixture
def evaluate(tern):
    def run(checkpoint, store, *arguments, status=0):
        given = [f"checkpoint={checkpoint}", f"data.path={store}", "relevance=[]", "out=out", *arguments]
        result = tern("evaluate", *given, status=status)
        return result.err if status else (json.loads(Path("out/metrics.json").read_text()), result.out)

    return run


def evaluated_images():
    return re.findall(r"^i2t,1,(.*?)\.jpg", Path("out/queries.csv").read_text(), re.MULTILINE)


def outputs(tern, printed, run="run"):
    card = model_card(SavedRun.open(Path(run)), "user/name", Path("out"))
    return [printed, Path("out/report.html").read_text(), card, tern("compare", "out", "--format", "markdown").out]


PLAIN = [(number, number, "") for number in range(40)]


def test_data_without_splits_is_scored_on_what_training_held_out(prepare, evaluate, tern, siglip):
    prepare("store", PLAIN)
    said = tern("train", "data.path=store", "out=run", *QUICK).err
    val, test, train = map(int, re.search(r"(\d+) val and (\d+) test .* (\d+) are left", said).groups())
    summary, printed = evaluate("run", "store")
    held_out = list(map(int, evaluated_images()))
    assert (len(held_out), val + test + train) == (test, 40)
    assert {number ^ 1 for number in held_out} == set(held_out)  # with the other photo of its title
    assert all(f"Left out {train} photos that the run trained on" in text for text in outputs(tern, printed))
    assert evaluate("run", "store", "split=val")[0]["counts"]["images"] == val
    assert f"trained on {train} of these photos" in evaluate("run", "store", "split=all")[1]
    summary, printed = evaluate(siglip, "store")
    assert (summary["counts"]["images"], summary["split"]) == (40, "all")
    assert "test split" not in printed

    prepare("renamed", [(number, f"x{number}", "") for number in reversed(range(41))], "--precision", "fp32")
    evaluate("run", "renamed")
    assert sorted(int(name[1:]) for name in evaluated_images()) == [*held_out, 40]
    prepare("split", [(number, f"y{number}", "test") for number in range(40)])
    summary, printed = evaluate("run", "split")
    assert (summary["counts"]["images"], summary["counts"]["training_photos_left_out"]) == (val + test, train)
    prepare("unseen", [(40, "new", "")])
    assert evaluate("run", "unseen")[0]["split"] == "all"


@pytest.mark.slow
def test_joined_stores_and_earlier_runs_count_too(prepare, evaluate, tern):
    prepare("a", [(number, number, "train" if number < 8 else "val") for number in range(12)])
    prepare("b", [(number, f"b{number}", "train" if number < 20 else "val") for number in range(11, 24)])
    prepare("c", [(number, number, "train" if number > 24 else "val") for number in (0, *range(24, 30))])
    prepare("all", [(number, number, "test") for number in range(40)])
    said = tern("train", "data.path=[a,b]", "out=run", *QUICK).err
    assert "b11.jpg of b (as 11.jpg of a in val)" in said
    evaluate("run", "all")
    assert evaluated_images() == list(map(str, [*range(8, 12), *range(20, 40)]))
    said = tern("train", "data.path=c", "out=next", "init_from=run", *QUICK).err
    assert "Validation leaves out 1 photo " in said
    evaluate("next", "all")
    assert evaluated_images() == list(map(str, [*range(8, 12), *range(20, 25), *range(30, 40)]))
    prepare("seen", [(number, number, "test") for number in range(4)])
    assert "No test image is left: the run trained on 4 photos" in evaluate("run", "seen", status=1)


@pytest.mark.slow
def test_a_store_from_before_digests_is_recognised_with_or_without_its_photos(prepare, evaluate, tern):
    prepare("store", PLAIN)
    shutil.copytree("store", "old")
    manifest = json.loads(Path("old/store.json").read_text())
    Path("old/store.json").write_text(json.dumps(manifest | {"has_digests": False}))
    tern("train", "data.path=store", "out=run", *QUICK)
    expected = evaluate("run", "store")[0]["counts"]
    assert evaluate("run", "old")[0]["counts"] == expected
    shutil.rmtree("store-photos")
    assert evaluate("run", "old")[0]["counts"] == expected


def test_a_training_copy_of_a_test_photo_is_named_and_not_stored(prepare):
    said = prepare("store", [(0, "a", "train"), (1, "b", "train"), (1, "c", "test"), (0, "d", "train")])
    assert "b.jpg (as c.jpg in test)" in said
    assert Store(Path("store")).collection.image_ids == ["a.jpg", "c.jpg", "d.jpg"]


@pytest.mark.slow
def test_a_run_that_starts_from_unknown_photos_says_so(prepare, evaluate, tern):
    prepare("store", PLAIN)
    tern("train", "data.path=store", "out=first", *QUICK)
    for name in ("digests.npz", "config.yaml"):
        Path("first", name).unlink()
    prepare("more", [*PLAIN, (40, 40, "")])
    assert "does not record all" in tern("train", "data.path=more", "out=run", "init_from=first", *QUICK).err
    assert "does not record all its training photos" in evaluate("run", "more")[1]
    assert "The run trained on" in tern("export", "more", "--model", "run", "--out", "v.npz").err


@pytest.mark.slow
def test_an_index_takes_the_weights_and_groups_that_the_run_chose(tern, evaluate, prepare, siglip):
    rows = (f"{n:04}.jpg,red {n},1,p{n // 2}\n{n:04}.jpg,blue {n},0,p{n // 2}\n" for n in range(40))
    Path("log.csv").write_text("image,query,clicks,sku\n" + "".join(rows) + "0040.jpg,blue,0,p0\n")
    tern("prepare", "log.csv", "--images", "scenes", "--extractor", siglip, "--out", "store")
    tern("train", "data.path=store", "out=run", "data.weight_field=clicks", "data.group_field=sku", *QUICK)
    tern("index", "store", "--model", "run", "--out", "index")
    tern("index", "store", "--out", "index")
    tern("evaluate", "index=index", "split=all", "relevance=[]", "out=of-index")
    of_index, of_run = json.loads(Path("of-index/metrics.json").read_text()), evaluate("run", "store", "split=all")[0]
    assert (of_index["counts"]["captions"], of_index["group_field"]) == (40, "sku")
    assert of_index["counts"] == of_run["counts"]


def test_a_time_limit_only_stops_a_run(prepare, evaluate):
    prepare("store", PLAIN)
    library.train("store", "run", *QUICK, "+trainer.max_time={microseconds:1}")
    assert "stopped before its end" in evaluate("run", "store")[1]


class Crash(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2:
            raise KeyError


@pytest.mark.slow
def test_a_stopped_run_says_so_until_it_has_finished(prepare, evaluate, tern):
    prepare("store", PLAIN)
    with pytest.raises(KeyError):
        library.train("store", "run", *QUICK, callbacks=[Crash()])
    _, printed = evaluate("run", "store")
    *texts, table = outputs(tern, printed)
    assert all("stopped before its end: these are its starting weights, from step 0" in text for text in texts)
    assert "(stopped, step 0)" in table
    assert "at step 0" in printed
    assert "stopped before its end" in tern("index", "store", "--model", "run", "--out", "index").err
    assert "stopped before its end" in tern("evaluate", "index=index", "relevance=[]", "out=of-index").out
    library.train("store", "run", *QUICK, "trainer.max_steps=3")
    assert "these weights are from step 3" in evaluate("run/last.ckpt", "store")[1]
    library.train("store", "run", *QUICK)
    assert not any("stopped before" in text for text in outputs(tern, evaluate("run", "store")[1]))


@pytest.mark.slow
def test_the_baseline_reads_the_photos_that_a_fine_tuned_run_reads(prepare, evaluate):
    """With a learning rate of 0 both are one model. Photos that have changed under the store are refused."""
    prepare(
        "store", [(number, number, "train" if number < 8 else "val" if number < 12 else "test") for number in range(40)]
    )
    library.train("store", "run", *QUICK, "model.unfrozen_layers=1", "model.hubness=0", "optim.lr=0")
    summary, _ = evaluate("run", "store")
    assert summary["pretrained"]["metrics"] == pytest.approx(summary["metrics"])
    for number in range(12, 40):
        Image.open(f"scenes/{(number * 7) % 41:04}.jpg").save(f"store-photos/{number}.jpg")
    with pytest.raises(library.TernError, match=r"12\.jpg has been replaced since the store was prepared"):
        library.evaluate("run", "store", "changed")
