"""`tern export --to qdrant`, the query in docs/databases.md, and a collection that tern 0.2 uploaded."""

import json
import re
import shutil

import pytest

import tern as library
from tern.index.snapshot import IndexSnapshot
from tern.models.encoding import Encoding
from tests.export.runs import fused_model, save_run, scene_store
from tests.support import ROOT, looped_scores, tiny_model, toy_store

models = pytest.importorskip("qdrant_client").models


@pytest.fixture
def export(tern, qdrant):
    def run(index, status=0):
        return tern("export", index, "--to", "qdrant", "--url", qdrant.url, "--collection", "shop", status=status).err

    return run


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """More images than the query shortlists."""
    return toy_store(tmp_path_factory.mktemp("toy") / "store", ["test"] * 120)


@pytest.fixture(scope="module")
def scenes(siglip, tmp_path_factory):
    return scene_store(tmp_path_factory.mktemp("scenes"), siglip, 20)


@pytest.fixture(scope="module")
def indexed(toy, scenes, text_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("indexes")

    def build(pooling):
        if not (folder / pooling).exists():
            store, model = (
                (scenes, fused_model(scenes)) if pooling == "fused" else (toy, tiny_model(text_model, pooling))
            )
            library.Index.build(store.folder, folder / pooling, model=save_run(folder / "runs" / pooling, model))
        return folder / pooling

    return build


def payloads(qdrant):
    return {point.id: point.payload for point in qdrant.client.scroll("shop", limit=1000)[0]}


def search_in(code):
    exec(code, names := {})
    return names["search"]


def documented_search():
    page = (ROOT / "docs/databases.md").read_text("utf-8")
    return search_in(re.search(r"```python\n(from qdrant.*?)```", page, re.S)[1])


@pytest.mark.parametrize("pooling", ["cls", "MrSw", "MrAVGw", "fused"])
def test_tern_and_the_documented_query_give_the_exact_top_ten(pooling, indexed, toy, scenes, export, qdrant):
    folder = indexed(pooling)
    assert "warning" not in export(folder)
    index, entries = library.Index.open(folder), list(IndexSnapshot(folder).images.batches())
    ids = [item.id for batch in entries for item in batch.items]
    images = Encoding.cat([batch.encoding for batch in entries])
    collection = library.Index.open(qdrant.url, collection="shop")
    for text in (scenes if pooling == "fused" else toy).collection.captions[:30:6]:
        query = index.encode([text])
        exact = looped_scores(query, images, "MrSw" if pooling == "MrAVGw" else pooling)[0].topk(10)
        points = documented_search()(qdrant.client, "shop", index, text)
        assert [point.payload["id"] for point in points] == [ids[row] for row in exact.indices]
        assert [point.payload["id"] for point in points] == [hit.id for hit in index.search(text)]
        assert [point.score for point in points] == pytest.approx(exact.values.tolist(), abs=1e-5)
        assert [hit.id for hit in collection.search(text)] == [ids[row] for row in exact.indices]
    assert {len(request["ids"]) for request in qdrant.sent("retrieve")} == {10}  # not the whole shortlist


@pytest.mark.parametrize("pooling", ["cls", "MrSw"])
def test_an_edited_catalogue_ranks_as_its_live_photos_do(pooling, scenes, text_model, export, qdrant, tmp_path):
    run = save_run(tmp_path / "run", tiny_model(text_model, pooling, scenes.spec))
    photos = [scenes.collection.photo(image) for image in scenes.collection.images]
    rows = [f"{n:03},{photo.name},{n}.5,2024-05-{n + 1:02}" for n, photo in enumerate(photos[:16])]
    (tmp_path / "shop.csv").write_text("\n".join(["sku,image,price,added", *rows]))
    folder, live = tmp_path / "index", {f"{n:03}": photo for n, photo in enumerate(photos[:16])}
    index = library.Index.build(tmp_path / "shop.csv", folder, model=run, images=photos[0].parent, id_field="sku")
    export(folder)

    added = {"003": photos[16], "new": photos[17], "brief": photos[18]}
    index.add(list(added.values()), ids=list(added), fields=[{"tags": ["a", "é"], "sale": True}] * 3)
    index.delete(["000", "brief"])
    assert [len(rows) for rows in IndexSnapshot(folder).images.segments.deleted] == [2, 0]  # of two segments
    assert "2 uploaded, 14 unchanged, 1 removed" in export(folder)
    fields = {payload["id"]: payload["fields"] for payload in payloads(qdrant).values()}
    assert fields["003"] == {"tags": ["a", "é"], "sale": True}
    assert (fields["004"]["price"], fields["004"]["added"]) == (4.5, "2024-05-05")

    live = {name: photo for name, photo in (live | added).items() if name not in ("000", "brief")}
    assert set(fields) == set(live)
    images = (model := library.load(run)).encode_images(list(live.values()))
    for text in scenes.collection.captions[:20:5]:
        exact = dict(zip(live, model.score(model.encode_texts([text]), images)[0], strict=True))
        points = documented_search()(qdrant.client, "shop", index, text)
        assert [point.payload["id"] for point in points] == [hit.id for hit in index.search(text)]
        # An index rounds what the model gives, to as few as 8 bits.
        assert [point.score for point in points] == pytest.approx(
            [exact[point.payload["id"]] for point in points], abs=0.05
        )


def test_an_index_of_format_1_is_uploaded_and_left_as_it_is(export, qdrant):
    folder = ROOT / "tests/fixtures/v1/teran-index"
    before = {file: file.stat().st_mtime_ns for file in folder.rglob("*")}
    export(folder)
    index = library.Index.open(folder)
    points = documented_search()(qdrant.client, "shop", index, "a red circle")
    assert [point.payload["id"] for point in points] == [hit.id for hit in index.search("a red circle")]
    assert {file: file.stat().st_mtime_ns for file in folder.rglob("*")} == before


def test_a_collection_of_tern_0_2_is_brought_up_to_date(export, qdrant, tmp_path):
    released = json.loads((ROOT / "tests/fixtures/v2_qdrant.json").read_text("utf-8"))
    folder = shutil.copytree(ROOT / "tests/fixtures/v2", tmp_path / "v2") / "shop-index"
    index = library.Index.open(folder)
    qdrant.answer("create", "shop", released["create"])
    qdrant.answer("upsert", "shop", {"points": released["points"]})
    qdrant.client.create_payload_index("shop", "fields.added", "datetime")  # as its docs asked
    before = payloads(qdrant)

    def check_programs_of_0_2():
        points = search_in(released["query"])(qdrant.client, "shop", index, "a red circle")
        hits = index.search("a red circle")
        assert [point.payload["id"] for point in points] == [hit.id for hit in hits]
        assert [point.score for point in points] == pytest.approx([hit.score for hit in hits], abs=1e-5)
        late = models.FieldCondition(key="fields.added", range=models.DatetimeRange(gt="2024-03-07T00:00:00Z"))
        points, _ = qdrant.client.scroll("shop", models.Filter(must=[late]))
        assert sorted(point.payload["id"] for point in points) == ["0007.jpg", "0008.jpg"]

    check_programs_of_0_2()
    with pytest.raises(library.TernError, match=r"from tern 0\.2.*upload again"):
        library.Index.open(qdrant.url, collection="shop")
    assert "belongs to file:///FIXTURES/shop-index" in export(folder, status=1)
    qdrant.client.update_collection("shop", metadata={"tern_index": folder.as_uri()})  # its docs' step after a move

    qdrant.strict["upsert_max_batchsize"] = 4
    qdrant.faults["upsert"] = [None, 400]
    export(folder, status=1)
    check_programs_of_0_2()
    with pytest.raises(library.TernError, match="upload"):  # a filter would miss the points that are still as they were
        library.Index.open(qdrant.url, collection="shop")

    assert "5 uploaded, 4 unchanged, 0 removed" in export(folder)
    check_programs_of_0_2()
    after = payloads(qdrant)
    for key in ("id", "file", "fields"):
        assert {point: after[point][key] for point in after} == {point: before[point][key] for point in before}
    where = ["brand=A", "price>10", "added<2024-03-09"]
    hits = library.Index.open(qdrant.url, collection="shop").search("a red circle", where=where)
    assert [hit.id for hit in hits] == [hit.id for hit in index.search("a red circle", where=where)]
    assert sorted(hit.id for hit in hits) == ["0002.jpg", "0004.jpg", "0006.jpg"]

    moved = folder.rename(tmp_path / "v2/moved")
    qdrant.client.update_collection("shop", metadata={"tern_index": moved.as_uri()})
    assert "0 uploaded, 9 unchanged" in export(moved)
