"""`tern export --out`, for `.npz` and Parquet."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import tern as library
from tern.data.embeddings import open_embeddings
from tern.errors import TernError
from tests.export.runs import fused_model, save_run, scene_store, store_with_copies
from tests.support import sequences, tiny_model


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return store_with_copies(tmp_path_factory.mktemp("toy") / "store", ["test"] * 60 + ["train"] * 3)


@pytest.fixture(scope="module")
def scenes(siglip, tmp_path_factory):
    return scene_store(tmp_path_factory.mktemp("scenes"), siglip, 12)


@pytest.fixture(scope="module")
def runs(text_model, scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    models = {pooling: tiny_model(text_model, pooling) for pooling in ("cls", "MrSw")}
    models |= {"Symm": tiny_model(text_model, "Symm", floor_regions=True), "fused": fused_model(scenes)}
    models["custom"] = tiny_model(text_model, scorer={"_target_": "examples.log_sum_exp.LogSumExp"})
    return {name: save_run(folder / name, model) for name, model in models.items()}


@pytest.fixture
def evaluate(tern):
    def run(store, *arguments):
        tern("evaluate", f"data.path={store.folder}", "out=results", "relevance=[]", "save_scores=true", *arguments)
        return json.loads(Path("results/metrics.json").read_text())["metrics"], np.load("results/scores.npy")

    return run


def said_rsums(err):
    return [float(figure) for figure in re.search(r"rsum ([\d.]+), and the full model ([\d.]+)\.", err).groups()]


@pytest.mark.parametrize("pooling", ["MrSw", "Symm", "fused"])
def test_exported_tokens_give_the_runs_own_metrics(pooling, runs, toy, scenes, tern, evaluate, monkeypatch):
    monkeypatch.setattr("tern.export.parquet._ROW_GROUP_BYTES", 1)  # a row group for each batch
    store = scenes if pooling == "fused" else toy
    assert len(set(captions := store.collection.split("test").captions)) < len(captions)
    metrics, scores = evaluate(store, f"checkpoint={runs[pooling]}")
    for file in ("all/", "all.npz", "all.parquet"):
        command = ["export", store.folder, "--model", runs[pooling], "--split", "test"]
        err = tern(*command, "--out", file, "--tokens").err
        found, found_scores = evaluate(store, f"embeddings={file}")
        assert found == metrics
        np.testing.assert_allclose(found_scores, scores, atol=1e-5)
        assert "warning" not in err
    single, _ = evaluate(store, "embeddings=all.npz", "pooling=cls")
    assert said_rsums(err) == pytest.approx([single["rsum"], metrics["rsum"]], abs=0.051)
    assert single["rsum"] != metrics["rsum"]


def test_terans_single_vectors_are_its_mean_words_and_are_compared_on_the_first_images(runs, toy, tern, monkeypatch):
    monkeypatch.setattr("tern.export.sample.MOST_IMAGES", 58)  # within the second batch
    err = tern("export", toy.folder, "--model", runs["MrSw"], "--out", "v.npz").err
    file, split = np.load("v.npz"), toy.collection.split("test")
    assert set(file) == {"images", "captions", "image_ids", "caption_ids", "model_sha256"}
    assert (file["image_ids"].tolist(), file["caption_ids"].tolist()) == (split.image_ids, split.caption_ids)
    words = sequences(library.load(runs["MrSw"]).encode_texts(split.captions).tokens)
    means = np.stack([caption.mean(0) / caption.mean(0).norm() for caption in words])
    np.testing.assert_allclose(file["captions"], means, atol=1e-5)

    first = split.head(58)
    rows = [first.captions.index(text) for text in dict.fromkeys(first.captions)]
    right = [[first.captions[row] in image.captions for image in first.images] for row in rows]
    cosines = file["captions"][rows].astype(float) @ file["images"][:58].T
    assert said_rsums(err)[0] == pytest.approx(library.evaluate(cosines.astype("f4"), right)["rsum"], abs=0.051)
    for said in ("the test split of", "Left out 3 images", "On the first 58 images", "which --tokens adds"):
        assert said in err
    assert "Left out" not in tern("export", toy.folder, "--model", runs["cls"], "--out", "v.npz", "--split", "all").err
    assert len(np.load("v.npz")["images"]) == 63


def test_parquet_can_be_scored_by_its_formula_without_tern(runs, scenes, tern, evaluate):
    out = Path("a b", "é: 1.parquet")
    tern("export", scenes.folder, "--model", runs["fused"], "--out", out, "--tokens")
    images, captions = (pq.read_table(file.resolve()) for file in (out, out.with_suffix(".captions.parquet")))
    metadata = json.loads(images.schema.metadata[b"tern"])
    assert metadata["formula"] == "caption vector . image vector + sum over words of max over regions of word . region"
    assert metadata["model"] == str(runs["fused"])
    collection = scenes.collection
    assert images["path"].to_pylist() == [str(collection.photo(image).resolve()) for image in collection.images]
    assert captions["text"].to_pylist() == collection.captions
    assert captions["image_id"].to_pylist() == [collection.image_ids[row] for row in collection.caption_images]
    caption = captions.to_pylist()[3]
    scores = [
        np.dot(caption["vector"], image["vector"]) + np.inner(caption["tokens"], image["tokens"]).max(1).sum()
        for image in images.to_pylist()
    ]
    np.testing.assert_allclose(scores, evaluate(scenes, f"checkpoint={runs['fused']}")[1][3], atol=1e-5)


def test_a_folder_of_photos_is_exported_whole(runs, scenes, tern):
    photos = sorted(shutil.copytree(scenes.collection.photo_folder, Path("photos")).rglob("*.jpg"))
    Path("photos/torn.jpg").write_bytes(photos[0].read_bytes()[:40])
    tern("export", scenes.folder, "--model", runs["fused"], "--out", "v.parquet")
    err = tern("export", "photos", "--model", runs["fused"], "--out", "v.parquet").err
    assert "Left out 1 image: " in err
    assert "torn.jpg" in err
    assert not Path("v.captions.parquet").exists()
    table, expected = pq.read_table("v.parquet"), library.load(runs["fused"]).encode_images(photos).vectors
    assert table["path"].to_pylist() == [str(photo.resolve()) for photo in photos]
    np.testing.assert_allclose(table["vector"].to_pylist(), expected, atol=1e-5)
    assert "ready features" in tern("export", "photos", "--model", runs["cls"], "--out", "v.npz", status=1).err


def test_an_index_is_exported_with_its_own_model(runs, toy, tern, evaluate):
    tern("index", toy.folder, "--model", runs["MrSw"], "--out", "index")
    err = tern("export", "index", "--out", "v.npz", "--tokens").err
    assert "On all 63 images" in err
    found, expected = (evaluate(toy, setting)[1] for setting in ("embeddings=v.npz", f"checkpoint={runs['MrSw']}"))
    np.testing.assert_allclose(found, expected, atol=0.05)  # an index keeps tokens in 8 bits
    for option in (["--model", runs["MrSw"]], ["--split", "test"]):
        assert f"Leave out {option[0]}" in tern("export", "index", "--out", "v.npz", *option, status=1).err


def test_an_indexs_fields_leave_with_it(siglip, scenes, tern):
    index = library.Index.build(scenes.folder, "index", model=siglip)
    index.add([scenes.collection.photo(scenes.collection.images[0])], ids=["007"], fields=[{"brand": "é", "price": 5}])
    index.delete(scenes.collection.image_ids[:1])
    tern("export", "index", "--out", "v.parquet")
    fields = {row["id"]: (row["brand"], row["price"]) for row in pq.read_table("v.parquet").to_pylist()}
    assert set(fields) == {"007", *scenes.collection.image_ids[1:]}
    assert fields["007"] == ("é", 5)
    images, captions = (pq.read_table(file).to_pydict() for file in ("v.parquet", "v.captions.parquet"))
    assert set(captions["image_id"]) == set(scenes.collection.image_ids[1:])
    np.testing.assert_allclose(images["vector"], library.load(siglip).encode_images(images["path"]).vectors, atol=2e-3)


def test_a_parquet_file_of_version_0_2_still_opens(siglip, scenes, tern, evaluate):
    """Its fields are one column of JSON, and its metadata lists no columns."""
    tern("export", scenes.folder, "--model", siglip, "--out", "new.parquet")
    for suffix, names in ((".parquet", []), (".captions.parquet", ["image_id", "text"])):
        table = pq.read_table(f"new{suffix}")
        said = json.loads(table.schema.metadata[b"tern"])
        metadata = {key: said[key] for key in ("tern", "export", "model", "model_sha256", "pooling", "formula")}
        table = table.select(["id", "path", *names, "vector"]).append_column("fields", [['{"a": 1}'] * len(table)])
        pq.write_table(table.replace_schema_metadata({"tern": json.dumps(metadata)}), f"old{suffix}")
    assert evaluate(scenes, "embeddings=old.parquet")[0] == evaluate(scenes, "embeddings=new.parquet")[0]
    assert "holds 12 images" in tern("index", "old.parquet", "--model", siglip, "--out", "index").out


def test_a_custom_scorer_is_not_passed_off_as_a_built_in_one(runs, toy, tern):
    err = tern("export", toy.folder, "--model", runs["custom"], "--out", "v.parquet", "--tokens", "--trust-code").err
    assert "LogSumExp, is your own" in err
    assert open_embeddings(Path("v.parquet")).setting("formula") is None
    assert "LogSumExp" in tern("evaluate", "embeddings=v.parquet", f"data.path={toy.folder}", "out=r", status=1).err


@pytest.mark.parametrize("name", ["v.npz", "v.parquet"])
def test_a_failure_leaves_the_earlier_export(name, runs, toy, text_model, tern, full_disk):
    def files():
        return {file.name: file.read_bytes() for file in Path("out").iterdir()}

    command, model = ["export", toy.folder, "--out", Path("out", name), "--model"], tiny_model(text_model)
    tern(*command, runs["cls"])
    before = files()
    for size in (100, 25_000):  # the second lets the images through
        with full_disk(size):
            assert "too large" in tern(*command, runs["MrSw"], "--tokens", status=1).err
    with torch.no_grad():
        for weight in model.text.parameters():
            weight.fill_(torch.nan)
    assert "not finite" in tern(*command, save_run(Path("broken"), model), status=1).err
    assert "Leave out --tokens" in tern(*command, runs["cls"], "--tokens", status=1).err
    assert files() == before


def test_parquet_files_of_two_exports_are_refused_and_a_strangers_is_kept(runs, toy, tern):
    for name in "ab":
        tern("export", toy.folder, "--model", runs["cls"], "--out", f"{name}.parquet")
    shutil.copy("a.captions.parquet", "b.captions.parquet")
    with pytest.raises(TernError, match="different exports"):
        open_embeddings(Path("b.parquet"))
    pq.write_table(pa.table({"text": ["mine"]}), "c.captions.parquet")
    assert "is no export" in tern("export", toy.folder, "--model", runs["cls"], "--out", "c.parquet", status=1).err
    assert pq.read_table("c.captions.parquet")["text"].to_pylist() == ["mine"]


@pytest.mark.parametrize("vectors", [[[1.0], [1.0, 2.0, 3.0]], [[1.0, 2.0], None], [[], []], [["a"], ["b"]], [1, 2]])
def test_parquet_that_holds_no_matrix_is_refused(vectors):
    pq.write_table(pa.table({"id": ["a", "b"], "vector": vectors}), "v.parquet")
    with pytest.raises(TernError, match=r"`vector` in v\.parquet must hold"):
        open_embeddings(Path("v.parquet")).shape("image")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (". --model run", "needs --out"),
        ("--out v.npz", "Name what to export"),
        (". --out v.npz", "--model RUN"),
        (". --out v.npz --model siglip2 --id-field sku", "--id-field names a field of --catalogue"),
        (". --out v.csv", "--out takes a folder"),
        (". --out v.npz --no-captions", "are for a folder"),
        (". --out ../", "a folder that holds it"),
        (". --url http://127.0.0.1 --collection c", "--url goes with --to postgres or qdrant"),
        (". --to qdrant", "needs --url and --collection"),
        (". --to qdrant --url http://127.0.0.1 --collection c --tokens", "--tokens goes with --to file"),
        (". --to qdrant --url http://127.0.0.1 --collection c", "not a tern index"),
        ("run --to hub --repo a/b --out v.npz", "--out goes with --to file"),
        ("run --to hub --repo a/b --model other", "Name the run once"),
        ("run --to milvus", "file, postgres, qdrant, hub"),
    ],
)
def test_options_that_do_not_belong_together_are_refused(arguments, message, tern):
    assert message in tern("export", *arguments.split(), status=1).err
