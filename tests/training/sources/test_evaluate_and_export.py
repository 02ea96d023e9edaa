"""Evaluating, exporting and indexing with a run, from captions and photos. The oracle is the same from a store."""

import json
import shutil
import tarfile
from datetime import date

import numpy as np
import pyarrow.parquet as pq
import pytest

import tern as library
from tests.training.sources.tables import replace_photo, write_source


@pytest.fixture
def evaluate(tern, tmp_path):
    def run(data, *overrides, checkpoint=tmp_path / "run/last.ckpt", status=0):
        out = tmp_path / "results"
        arguments = [f"checkpoint={checkpoint}", f"data.path={data}", f"out={out}", "relevance=[]", "save_scores=true"]
        result = tern("evaluate", *arguments, *overrides, status=status)
        return result.err if status else (json.loads((out / "metrics.json").read_text()), np.load(out / "scores.npy"))

    return run


def test_a_run_and_its_baseline_share_the_frozen_blocks(tune, evaluate, table, pretrained, frozen_reads, tmp_path):
    tune()
    frozen_reads.clear()
    summary, scores = evaluate(table)
    assert frozen_reads == {"photos": 4, "texts": 4}  # the three texts that all splits have were read in training
    assert "data:image/jpeg" in (tmp_path / "results/report.html").read_text()

    model = library.load(tmp_path / "run/last.ckpt")
    rows = [line.split(",") for line in table.read_text().splitlines()[-8:]]
    photos = [table.parent / "pictures" / row[0] for row in rows[::2]]
    expected = model.score(model.encode_texts([row[1] for row in rows]), model.encode_images(photos))
    np.testing.assert_allclose(scores, expected, atol=3e-4)
    zero_shot, other_scores = evaluate(table, checkpoint=pretrained)
    assert summary["pretrained"]["metrics"] == zero_shot["metrics"]
    assert np.abs(scores - other_scores).max() > 3e-3


@pytest.mark.slow
def test_the_held_out_images_of_a_source_are_those_of_its_store(tune, evaluate, prepare, table, tmp_path):
    table = write_source(tmp_path / "unsplit", [None] * 24)
    photos = shutil.move(table.parent / "pictures", tmp_path / "elsewhere")
    (photos / "3.png").unlink()
    (photos / "5.png").write_bytes(b"")
    err = tune(f"data.images={photos}", "data.test_share=0.3", data=table).err
    assert f"data.path={table} data.images={photos}" in err
    summary, scores = evaluate(table, f"data.images={photos}")
    assert f"{summary['counts']['images']} test images are held out" in err

    store = prepare(table, "--images", photos)
    stored_summary, stored_scores = evaluate(store)
    assert stored_summary["counts"] == summary["counts"] and np.array_equal(stored_scores, scores)
    for photo in photos.iterdir():
        replace_photo(photo)
    assert "has been replaced since the store was prepared" in evaluate(store, status=1)


@pytest.mark.slow
def test_a_source_is_exported_and_indexed_as_its_store(tune, tern, prepare, table, tmp_path):
    tune()
    run = tmp_path / "run/last.ckpt"
    (table.parent / "pictures/17.png").write_bytes(b"no photo")
    store = prepare(table)
    sources = {"store": [store], "table": [table], "folder": [table.parent, "--split", "test"]}
    for name, source in sources.items():
        tern("export", *source, "--model", run, "--out", tmp_path / f"{name}.parquet")
    expected = pq.read_table(tmp_path / "store.parquet")
    assert len(expected) >= 3
    for name in ("table", "folder"):
        rows = pq.read_table(tmp_path / f"{name}.parquet").to_pylist()
        # A store keeps fewer digits of a photo's hash.
        assert [row | {"photo_hash": row["photo_hash"][:16]} for row in rows] == expected.to_pylist()

    tern("index", table, "--model", run, "--out", tmp_path / "index")
    assert library.Index.open(tmp_path / "index").search(table.parent / "pictures/4.png")[0].id == "4.png"
    replace_photo(table.parent / "pictures/18.png")
    assert "has been replaced" in tern("export", store, "--model", run, "--out", tmp_path / "x.npz", status=1).err


def test_an_export_has_its_fields_in_the_chosen_kinds(tern, table, pretrained, tmp_path):
    table.write_text("image,caption,price,cost,added\n0.png,A mug,1.500,3,03/04/2024\n")
    command = ["export", table, "--model", pretrained, "--out", tmp_path / "v.parquet"]
    tern(*command, "--field", "price=number:decimal-comma", "--field", "cost=skip", "--field", "added=date:%m/%d/%Y")
    (row,) = pq.read_table(tmp_path / "v.parquet").to_pylist()
    assert (row["price"], row["added"], "cost" in row) == (1500, date(2024, 3, 4), False)
    assert "no field 'prize' for --field" in tern(*command, "--field", "prize=number", status=1).err


@pytest.mark.slow
def test_a_custom_tower_is_evaluated_on_all_its_regions(tune, evaluate, table, tmp_path):
    tune("+model.image_tower._target_=tests.own_parts.FirstTwo")
    _, scores = evaluate(table, "trust_code=true")
    model = library.load(tmp_path / "run/last.ckpt", trust_code=True)
    photos = [table.parent / f"pictures/{number}.png" for number in range(16, 20)]
    texts = [line.split(",")[1] for line in table.read_text().splitlines()[-8:]]
    np.testing.assert_allclose(scores, model.score(model.encode_texts(texts), model.encode_images(photos)), atol=1e-3)


@pytest.mark.slow
def test_shards_are_evaluated_and_exported_as_their_files(evaluate, tern, table, pretrained, tmp_path):
    photos, shards = table.parent / "pictures", tmp_path / "shards"
    (photos / "3.png").write_bytes(b"no photo")
    shards.mkdir()
    with tarfile.open(shards / "0.tar", "w") as shard:
        for number in range(10):
            (photos / f"{number}.txt").write_text(f"{number} dog {'red ' * number}")
            for suffix in ("png", "txt"):
                shard.add(photos / f"{number}.{suffix}", f"{number}.{suffix}")
    summary, scores = evaluate(shards, checkpoint=pretrained)
    assert summary["counts"]["images"] == 9
    np.testing.assert_allclose(scores, evaluate(photos, checkpoint=pretrained)[1], atol=1e-3)
    assert "9 images and 9 captions" in tern("export", shards, "--model", pretrained, "--out", tmp_path / "v.npz").err
