import json
import shutil

import faiss
import numpy as np
import pytest
import torch

import tern as library
from tern.data.store import Store
from tern.index.queries import Query, SearchOptions
from tern.index.query_encoding import EncodedQuery, QueryPart
from tern.index.search import Searcher
from tern.models.encoding import Encoding
from tests.support import toy_store

MODELS = ["model=tern", "model=teran", "model.distill=true"]
EIGHT_BITS = 2e-2  # on a sum of a dozen cosines between 16-wide vectors


@pytest.mark.parametrize("model", MODELS)
def test_search_scores_as_the_model_does_from_photos_or_a_store(model, trained, tern):
    scenes, store, run, index = trained(model)
    photos, retriever = sorted(scenes.glob("*.jpg")), library.load(run)
    (scores,) = retriever.score(retriever.encode_texts(["red boat"]), retriever.encode_images(photos))
    for source in (scenes, store):
        assert "14 images, searched exactly" in tern("index", source, "--model", run, "--out", index, "--replace").out
        hits = json.loads(tern("search", index, "red boat", "-k", 99, "--json").out)
        found = {hit["path"]: hit["score"] for hit in hits}
        assert found == pytest.approx(dict(zip(map(str, photos), scores, strict=True)), abs=EIGHT_BITS)
        assert list(found.values()) == sorted(found.values(), reverse=True)
        assert [list(hit) for hit in hits] == [["id", "score", "path", "fields"]] * 14


@pytest.mark.parametrize("model", MODELS[:2])
def test_a_photo_finds_captions_as_the_model_scores_them(model, trained, tern):
    scenes, store, run, index = trained(model, "model.max_tokens=12")
    collection, retriever, photo = Store(store).collection, library.load(run), scenes / "0003.jpg"
    scores = retriever.score(retriever.encode_texts(collection.captions), retriever.encode_images([photo]))[:, 0]
    tern("index", store, "--model", run, "--out", index)
    hits = json.loads(tern("search", index, "--image", photo, "--captions", "-k", 99, "--json").out)
    assert {hit["id"]: hit["caption"] for hit in hits} == dict(
        zip(collection.caption_ids, collection.captions, strict=True)
    )
    assert {hit["id"]: hit["score"] for hit in hits} == pytest.approx(
        dict(zip(collection.caption_ids, scores, strict=True)), abs=EIGHT_BITS
    )
    tern("index", scenes, "--out", index, "--replace")
    assert "holds no captions" in tern("search", index, "--image", photo, "--captions", status=1).err


@pytest.mark.parametrize("model", MODELS[:2])
def test_an_index_stands_alone_and_a_photo_finds_itself(model, trained):
    scenes, store, run, index = trained(model)
    library.Index.build(store, index, model=run)
    shutil.rmtree(run)
    shutil.rmtree(store)
    moved = shutil.move(index, index.with_name("索引 é"))
    first, *others = library.Index.open(moved).search(scenes / "0005.jpg", k=4)
    assert (first.id, first.score) == ("0005.jpg", pytest.approx(1, abs=1e-3))
    alike = library.Index.open(moved).search(like="0005.jpg", k=3)
    assert [hit.score for hit in alike] == pytest.approx([hit.score for hit in others], abs=2e-3)
    assert "0005.jpg" not in [hit.id for hit in alike]


def test_a_batch_gives_what_its_queries_give_alone(train, tern, store, tmp_path):
    train("trainer.max_steps=2")
    index, texts = (
        library.Index.build(store.folder, tmp_path / "index", model=tmp_path / "run"),
        ["red dog", "a cat and bird"],
    )
    alone = [[hit.id for hit in index.search(text, 5)] for text in texts]
    assert alone[0] != alone[1]
    (tmp_path / "queries.txt").write_text("red dog\r\n\r\na cat and bird\r\n", encoding="utf-16")
    for arguments in (texts, ["--queries", tmp_path / "queries.txt"]):
        batch = json.loads(tern("search", tmp_path / "index", *arguments, "-k", 5, "--json").out)
        assert [[hit["id"] for hit in hits] for hits in batch] == alone


def test_each_word_is_matched_with_its_best_region(train, store, tmp_path):
    train("trainer.max_steps=2")
    library.Index.build(store.folder, tmp_path / "index", model=tmp_path / "run")
    searcher = Searcher(tmp_path / "index")
    ((hit,),) = searcher.search([query := Query(text="Red zebra dog")], SearchOptions(k=1, words=True))
    matches = hit.words
    assert [match.word for match in matches] == ["Red", "zebra", "dog"]
    boxes = store.boxes[store.region_rows(np.array([int(hit.id)]))]
    words, regions = (
        searcher.encode([query]).tokens.values,
        searcher.snapshot.images.encoding([hit.id]).tokens.values,
    )
    best = (regions @ words[-1]).max(0)
    assert (*matches[2].box, matches[2].cosine) == pytest.approx((*boxes[best.indices], best.values.item()), abs=1e-3)


def test_empty_and_nan_queries_are_refused(train, tern, store, tmp_path):
    train("model=tern", "trainer.max_steps=1")
    index = library.Index.build(store.folder, tmp_path / "index", model=tmp_path / "run")
    assert "empty" in tern("search", tmp_path / "index", " ", status=1).err
    encoded = EncodedQuery([QueryPart("text", Encoding(torch.full((1, 16), torch.nan)))])
    with pytest.raises(library.TernError, match="not finite"):
        Searcher(tmp_path / "index").answer(Query(text="dog"), SearchOptions(), encoded)
    with pytest.raises(library.TernError, match="k must be"):
        index.search("dog", k=0)


def test_a_probe_that_finds_too_few_is_made_up_for(train, tmp_path):
    train("model=tern", "trainer.max_steps=1")
    data = toy_store(tmp_path / "store", ["test"] * 200).folder
    index = library.Index.build(data, tmp_path / "index", model=tmp_path / "run", factory="IVF16,Flat", recall=0.01)
    ids = [hit.id for hit in index.search("red dog", k=200)]
    assert len(ids) == len(set(ids)) == 200
    assert faiss.read_index(str(next(tmp_path.glob("index/*/images/shortlist.faiss")))).ntotal == 200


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
        assert message in tern("index", file, "--model", tmp_path / run, "--out", tmp_path / "new", status=1).err
    err = tern("index", store.folder, "--model", tmp_path / "other", "--out", tmp_path / "index", status=1).err
    assert str(tmp_path / "run") in err
    assert str(tmp_path / "other") in err
    assert len(library.Index.open(tmp_path / "index")) == 9


def test_other_features_than_the_models_are_refused(trained, train, tern, store, tmp_path):
    scenes, _, run, index = trained()
    assert "holds features (width 16)" in tern("index", store.folder, "--model", run, "--out", index, status=1).err
    train("trainer.max_steps=1", out="ready")
    assert (
        "trained on ready features"
        in tern("index", scenes, "--model", tmp_path / "ready", "--out", index, status=1).err
    )
    assert (
        "FAISS cannot make 'IVF,Oops'"
        in tern("index", scenes, "--model", run, "--out", index, "--factory", "IVF,Oops", status=1).err
    )
    assert not index.exists()


@pytest.mark.slow
def test_a_damaged_index_is_refused(train, store, tmp_path):
    train("trainer.max_steps=1")
    library.Index.build(store.folder, tmp_path / "index", model=tmp_path / "run")
    files = [*tmp_path.glob("index/*/images/*"), tmp_path / "index" / "model" / "model.safetensors"]
    assert len(files) == 11
    for file in files:
        whole = file.read_bytes()
        file.write_bytes(whole[:-20])
        with pytest.raises(library.TernError, match="is damaged"):
            library.Index.open(tmp_path / "index")
        file.write_bytes(whole)
