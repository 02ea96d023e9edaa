"""A collection is searched as the local index that it was uploaded from, which is the oracle here."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import tern as library
from tern import Index, TernError
from tern.index.databases.errors import DatabaseDown, NotInDatabase
from tern.index.items import Item
from tern.index.location import locate_index
from tern.index.queries import Query, SearchOptions
from tern.index.search import Searcher
from tern.rerank.base import Bonuses, Reranker

TEXTS = ["a red ball", "blue boat on the sea", "dog"]
FILTERS = [
    "brand=ACME",
    "brand!=acme|e\u0301toile",
    "brand=x' OR 1=1 --",
    "price<50",
    "added=2024-02",
    "added>2024-09",
    "in_stock=false",
    "tags=sale",
    ["tags!=new", "price>=30"],
]


def assert_same(hits, expected):
    assert expected
    assert [replace(hit, score=0) for hit in hits] == [replace(hit, score=0) for hit in expected]
    assert [hit.score for hit in hits] == pytest.approx([hit.score for hit in expected], rel=1e-3, abs=1e-3)


def uploaded(index, url, **options):
    library.upload(index, url, "shop")
    return Index.open(url, collection="shop", **options)


@pytest.mark.parametrize("model", ["tern", "teran"])
def test_a_collection_gives_the_local_indexs_top_ten(catalogue, database, model):
    local, remote = Index.open(catalogue.indexes[model]), uploaded(catalogue.indexes[model], database.url)
    assert (len(remote), remote.fields, remote.get("0007.jpg")) == (130, local.fields, local.get("0007.jpg"))
    for hits, expected in zip(remote.search_batch(TEXTS), local.search_batch(TEXTS), strict=True):
        assert len(hits) == 10
        assert_same(hits, expected)

    photo = catalogue.photos / "0003.jpg"
    searches = [
        *({"query": TEXTS[0], "where": where} for where in FILTERS),
        *({"query": TEXTS[1], "group_by": field} for field in ("sku", "brand", "added", "tags", "price")),
        {"query": TEXTS[1], "offset": 10},
        {"query": photo},
        {"query": photo, "text": "red", "without": "boat"},
        {"query": local.encode(["dog"]).vectors[0]},
        {"like": "0005.jpg", "where": "in_stock=true"},
    ]
    for search in searches:
        assert_same(remote.search(**search), local.search(**search))
    assert remote.search("dog", where="brand=nobody") == []
    for unknown in ("absent.jpg", "half\udce9.jpg", "nul\0.jpg"):
        with pytest.raises(TernError, match="There is no image"):
            remote.search(like=unknown)


def test_a_search_reads_its_rows_once_and_matches_words_to_regions(catalogue, qdrant):
    remote = uploaded(catalogue.indexes["teran"], qdrant.url)
    qdrant.requests.clear()
    remote.search("a red ball", where="price<50")
    assert [action for action, *_ in qdrant.requests if action != "query"] == ["info", "retrieve"]

    search = [Query(text="red ball")], SearchOptions(k=3, words=True)
    (hits,) = Searcher(locate_index(qdrant.url, "shop")).search(*search)
    (expected,) = Searcher(catalogue.indexes["teran"]).search(*search)
    boxes = [[word.box for word in hit.words] for hit in expected]
    assert np.array([[word.box for word in hit.words] for hit in hits]) == pytest.approx(np.array(boxes), abs=1e-3)


class ByFirstNumber(Reranker):
    def score(self, query, rows, model_scores, context):
        ids = context.image_ids(rows)
        return Bonuses(context.encode_images(rows).vectors[:, 0].numpy(), lambda position: {"id": ids[position]})


def test_a_reranker_without_arrays_reorders_a_collection(catalogue, qdrant, monkeypatch):
    monkeypatch.setattr("tern.index.queries.load_reranker", lambda *_: ByFirstNumber(weight=50))
    local, remote = Index.open(catalogue.indexes["tern"]), uploaded(catalogue.indexes["tern"], qdrant.url)
    hits = remote.search("dog", rerank="mine")
    assert [hit.reasons["id"] for hit in hits] == [hit.id for hit in local.search("dog", rerank="mine")]
    assert [hit.id for hit in hits] != [hit.id for hit in local.search("dog")]


def test_phrases_rerank_a_teran_collection(catalogue, qdrant, spacy_model):
    local, remote = Index.open(catalogue.indexes["teran"]), uploaded(catalogue.indexes["teran"], qdrant.url)
    hits, expected = (index.search("a red ball and a blue boat", rerank="phrases") for index in (remote, local))
    assert [(hit.id, len(hit.phrases)) for hit in hits] == [(hit.id, 2) for hit in expected]
    assert [hit.score for hit in hits] == pytest.approx([hit.score for hit in expected], abs=1e-3)


def test_what_needs_a_local_index_is_refused_by_name(catalogue, qdrant, tmp_path):
    remote, photo = uploaded(catalogue.indexes["tern"], qdrant.url), catalogue.photos / "0003.jpg"
    refusals = [
        ("be edited", lambda: remote.add([photo])),
        ("be edited", lambda: remote.update(["0003.jpg"], {"price": 1})),
        ("be edited", lambda: remote.delete(["0003.jpg"])),
        ("be edited", lambda: library.create_app(qdrant.url, collection="shop", key="k", writable=True)),
        ("list duplicates", remote.duplicates),
        ("search captions", lambda: remote.search(photo, captions=True)),
        ("search by keywords", lambda: remote.search("dog", match="words")),
        ("hold what the reranker graph reads", lambda: remote.search(photo, rerank="graph")),
        ("hold what the reranker phrases reads", lambda: remote.search("a dog", rerank="phrases")),
        ("be the source of an index", lambda: Index.build(qdrant.url, tmp_path / "index")),
    ]
    for action, call in refusals:
        with pytest.raises(NotInDatabase, match=f"A collection in a database cannot {action}"):
            call()


def test_the_model_is_the_recorded_one_wherever_it_lies(catalogue, qdrant, tmp_path):
    run, index = shutil.copytree(catalogue.runs["teran"], tmp_path / "run"), tmp_path / "index"
    expected = Index.build(catalogue.store, index, model=run, dimensions=4, text_fields=[]).search("dog")
    library.upload(index, qdrant.url, "shop")

    def search(**options):
        return Index.open(qdrant.url, collection="shop", **options).search("dog")

    moved_run = run.rename(tmp_path / "moved-run")
    assert_same(search(), expected)  # by the index's copy
    moved_index = index.rename(tmp_path / "moved-index")
    shutil.copytree(catalogue.runs["tern"], run)
    with pytest.raises(TernError, match=r"is another model.*Say where it lies with `model`"):
        search()
    with pytest.raises(TernError, match="is another model"):
        search(model=run)
    assert_same(search(model=moved_run), expected)
    assert_same(search(model=moved_index), expected)


def test_an_export_by_a_pretrained_model_is_searched_with_that_model(photos, siglip, qdrant, tern, tmp_path):
    tern("export", photos, "--model", siglip, "--dimensions", 4, "--out", f"{tmp_path / 'vectors'}/")
    local = Index.build(photos, tmp_path / "index", model=siglip, dimensions=4)
    assert_same(uploaded(tmp_path / "vectors", qdrant.url).search("dog"), local.search("dog"))


def test_a_record_cannot_make_tern_run_code(catalogue, qdrant, tmp_path, monkeypatch):
    index = shutil.copytree(catalogue.indexes["tern"], tmp_path / "index")
    library.upload(index, qdrant.url, "shop")
    (tmp_path / "planted.py").write_text("raise SystemError('it ran')")
    monkeypatch.syspath_prepend(tmp_path)
    manifest = json.loads((index / "model/run.json").read_text())
    manifest["model"]["_target_"] = "planted.Model"
    (index / "model/run.json").write_text(json.dumps(manifest))

    assert len(Index.open(qdrant.url, collection="shop", trust_code=True)) == 130  # by the original run
    with pytest.raises(TernError, match="names code outside tern"):
        Index.open(qdrant.url, collection="shop", model=index)
    with pytest.raises(SystemError, match="it ran"):
        Index.open(qdrant.url, collection="shop", model=index, trust_code=True)


def test_a_rows_file_cannot_lead_out_of_the_photo_folder(catalogue, qdrant):
    library.upload(catalogue.indexes["tern"], qdrant.url, "shop")
    snapshot, inside = Searcher(locate_index(qdrant.url, "shop")).snapshot, catalogue.photos / "a/b.jpg"
    assert [snapshot.path(Item("x", file)) for file in ("a/b.jpg", str(inside))] == [inside, inside]
    for file in ("../b.jpg", "a/../../b.jpg", "/b.jpg", f"{catalogue.photos}/../b.jpg", f"{catalogue.photos}2/b.jpg"):
        assert snapshot.path(Item("x", file)) is None


@pytest.mark.parametrize("is_absolute", [True, False])
def test_photos_that_lie_outside_their_tables_folder_are_found(is_absolute, catalogue, qdrant, tmp_path):
    table, photos = tmp_path / "tables/shop.csv", tmp_path / "disk/a/b/c/d"
    table.parent.mkdir()
    for name in ("0001.jpg", "0002.jpg"):
        (photos / name[:4]).mkdir(parents=True)
        shutil.copy(catalogue.photos / name, photos / name[:4])
    folder = photos if is_absolute else "../disk/a/b/c/d"
    table.write_text(f"id,image\none,{folder}/0001/0001.jpg\ntwo,{folder}/0002/0002.jpg\n")
    Index.build(table, tmp_path / "index", model=catalogue.runs["tern"], text_fields=[])
    hits = uploaded(tmp_path / "index", qdrant.url).search("dog")
    assert {hit.path for hit in hits} == {photos / "0001/0001.jpg", photos / "0002/0002.jpg"}

    snapshot = Searcher(locate_index(qdrant.url, "shop")).snapshot
    assert snapshot.path(Item("x", f"{folder}/../secret.jpg")) is None
    shutil.rmtree(table.parent)  # as on a server that has only the photos
    assert snapshot.has_photos


def test_an_open_collection_follows_uploads_and_outages(catalogue, database, tmp_path):
    index = shutil.copytree(catalogue.indexes["tern"], tmp_path / "index")
    local, remote = Index.open(index), uploaded(index, database.url)
    first, second = (hit.id for hit in remote.search("dog", 2))
    local.delete([first])
    local.update([second], {"colour": "Red"})
    library.upload(index, database.url, "shop")
    assert len(remote) == 129
    assert_same(remote.search("dog", where="colour=red"), local.search("dog", 1))

    database.stop()
    with pytest.raises(DatabaseDown):
        remote.search("dog")
    database.start()
    assert_same(remote.search("dog"), local.search("dog"))
