import json
import shutil

import faiss
import numpy as np
import pytest

import tern as library
from tern.data.scenes import draw_scenes


@pytest.fixture(params=["tern", "teran"])
def trained(request, siglip, tern, train, tmp_path):
    """A folder with scenes, their store, and a run."""
    draw_scenes(tmp_path / "scenes", {"train": 8, "val": 3, "test": 3})
    tern("prepare", tmp_path / "scenes", "--extractor", siglip, "--out", tmp_path / "store")
    train(f"model={request.param}", "trainer.max_steps=2", data=tmp_path / "store")
    return tmp_path


def test_search_ranks_as_the_model_scores_from_photos_or_a_store(trained, tern):
    photos, retriever = sorted(trained.glob("scenes/*.jpg")), library.load(trained / "run")
    (scores,) = retriever.score(retriever.encode_texts(["a red boat"]), retriever.encode_images(photos))
    for source in ("scenes", "store"):
        tern("index", trained / source, "--model", trained / "run", "--out", trained / "index")
        hits = json.loads(tern("search", trained / "index", "a red boat", "-k", 99, "--json").out)
        found = {hit["path"]: hit["score"] for hit in hits}
        assert found == pytest.approx(dict(zip(map(str, photos), scores, strict=True)), abs=2e-3)
        assert list(found.values()) == sorted(found.values(), reverse=True)
        assert [list(hit) for hit in hits] == [["id", "score", "path"]] * 14


def test_an_index_stands_alone_and_a_photo_finds_itself(trained, tern):
    library.Index.build(trained / "store", trained / "index", model=trained / "run")
    shutil.rmtree(trained / "run")
    shutil.rmtree(trained / "store")
    moved = shutil.move(trained / "index", trained / "索引 é")
    (hit,) = library.Index.open(moved).search_by_image(trained / "scenes" / "0005.jpg", k=1)
    assert (hit.id, hit.score) == ("0005.jpg", pytest.approx(1, abs=1e-3))
    assert faiss.deserialize_index(np.fromfile(moved / "shortlist.faiss", np.uint8)).ntotal == 14
    assert "empty" in tern("search", moved, " ", status=1).err
    (moved / "shortlist.faiss").write_bytes(b"torn")
    assert "is damaged" in tern("search", moved, "boat", status=1).err


def test_a_broken_photo_is_named_and_skipped(trained, tern):
    (trained / "scenes" / "0002.jpg").write_bytes(b"not a photo")
    assert "0002.jpg" in tern("index", trained / "scenes", "--model", trained / "run", "--out", trained / "index").err
    assert len(library.Index.open(trained / "index")) == 13


def test_exported_vectors_are_indexed_with_their_own_model_only(train, tern, store, tmp_path):
    for out, override in (
        ("run", "seed=0"),
        ("other", "seed=1"),
        ("narrow", "model.width=8"),
        ("teran", "model=teran"),
    ):
        train("model=tern", "trainer.max_steps=1", override, out=out)
    tern("export", store.folder, "--model", tmp_path / "run", "--out", file := tmp_path / "vectors.npz")
    hits = library.Index.build(file, tmp_path / "index", model=tmp_path / "run").search(
        store.collection.split("test").captions[0], 3
    )
    vectors = np.load(file)
    assert [hit.id for hit in hits] == vectors["image_ids"][
        np.argsort(-vectors["images"] @ vectors["captions"][0])[:3]
    ].tolist()
    for run, message in (
        ("other", "not by this one"),
        ("narrow", "width 16, but the model's have 8"),
        ("teran", "regions"),
    ):
        assert message in tern("index", file, "--model", tmp_path / run, "--out", tmp_path / "index", status=1).err
    assert len(library.Index.open(tmp_path / "index")) == 9


def test_a_model_of_ready_features_cannot_read_photos(train, tern, tmp_path):
    train("trainer.max_steps=1")
    draw_scenes(tmp_path / "scenes", {"test": 1})
    result = tern("index", tmp_path / "scenes", "--model", tmp_path / "run", "--out", tmp_path / "index", status=1)
    assert "trained on ready features" in result.err
    assert not (tmp_path / "index").exists()
