"""Reading a collection in Qdrant. The images are made up, and need no model."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from tern.index.aliases import public_id
from tern.index.candidates import CandidateQuery
from tern.index.databases.connecting import open_collection
from tern.index.databases.errors import DatabaseDown, DatabaseError
from tern.index.items import Item
from tests.export.made_up_source import encoding_of, source_of, upload
from tests.support import looped_scores

models = pytest.importorskip("qdrant_client").models

QUERY = CandidateQuery(encoding_of(["query"]).vectors[0].numpy(), None)
ITEMS = [
    Item("/home/ann/1.jpg", "copies/1.jpg", sha256="ab" * 16, is_copied=True),
    Item("features", stamp="36 regions"),
    *(Item(f"{number:03}", f"{number}.jpg") for number in range(58)),
]
IDS = [item.id for item in ITEMS]
BEST_FIRST = [IDS[row] for row in np.argsort(-encoding_of(IDS).vectors.numpy() @ QUERY.vector)]


@pytest.fixture
def collection(qdrant):
    upload(source_of(ITEMS, has_regions=True), qdrant.url)
    with closing(open_collection(qdrant.url, "shop")) as collection:
        yield collection


def test_images_come_back_as_they_were_uploaded(collection):
    entries = collection.entries([*IDS[:5], IDS[0], "absent", "\udcff"], with_tokens=True)
    assert sorted(entries.items) == sorted(ITEMS[:5])
    expected = encoding_of([item.id for item in entries.items], has_regions=True)
    torch.testing.assert_close(entries.encoding.vectors, expected.vectors, atol=1e-7, rtol=0)
    torch.testing.assert_close(entries.encoding.tokens.values, expected.tokens.values, atol=1e-7, rtol=0)
    torch.testing.assert_close(entries.encoding.boxes.values, expected.boxes.values.float(), atol=1e-7, rtol=0)
    assert entries.encoding.tokens.lengths.tolist() == expected.tokens.lengths.tolist()

    without_regions = collection.entries(IDS[:5], with_tokens=False).encoding
    assert (without_regions.tokens, without_regions.boxes) == (None, None)
    assert collection.entries(["absent"], with_tokens=True) is None
    assert collection.entries([], with_tokens=True) is None


@pytest.mark.parametrize("pooling", ["MrSw", "fused", "Symm"])
def test_qdrant_ranks_a_shortlist_where_it_has_the_models_score(pooling, qdrant):
    upload(source_of(ITEMS, has_regions=True, pooling=pooling), qdrant.url)
    qdrant.collections["shop"].shard.optimize()
    qdrant.strict["max_query_limit"] = 30
    text = encoding_of(["query"], has_regions=True)
    shortlist = BEST_FIRST[:40]
    best = looped_scores(text, encoding_of(shortlist, has_regions=True), pooling)[0].topk(10).indices
    with closing(open_collection(qdrant.url, "shop")) as collection:
        collection.read_record()
        ids = collection.best_ids(replace(QUERY, words=text.tokens.values.numpy(), top=10), 40, [])
    assert ids == (shortlist if pooling == "Symm" else [shortlist[row] for row in best])


def test_an_alias_finds_its_id(collection):
    assert collection.id_of_alias(public_id(IDS[0])) == IDS[0]
    assert collection.id_of_alias(public_id("/home/ann/2.jpg")) is None


def test_a_users_own_points_take_no_places(collection, qdrant):
    nearest = [models.PointStruct(id=number, vector={"vector": QUERY.vector.tolist()}) for number in range(35)]
    qdrant.client.upsert("shop", nearest)
    assert collection.best_ids(QUERY, 10, []) == BEST_FIRST[:10]
    assert sorted(item.id for item in collection.items()) == sorted(IDS)


def test_reads_keep_to_the_limits_of_strict_mode(collection, qdrant):
    qdrant.strict |= {"max_query_limit": 7, "search_max_hnsw_ef": 50}
    collection.read_record()
    assert collection.best_ids(QUERY, 30, []) == BEST_FIRST[:30]
    assert collection.best_ids(QUERY, 100, []) == BEST_FIRST
    assert len(collection.entries(IDS, with_tokens=False).items) == len(list(collection.items())) == 60


def test_a_server_that_is_down_fails_at_once_and_is_read_again_later(collection, qdrant, monkeypatch):
    monkeypatch.setattr("tern.index.databases.qdrant.connection.time", None)  # so that a pause would fail
    qdrant.stop()
    for read in (collection.read_record, lambda: collection.best_ids(QUERY, 10, [])):
        with pytest.raises(DatabaseDown, match="does not answer"):
            read()
    qdrant.start()
    qdrant.faults["query"] = [503, 429, "lost"]
    for _ in range(3):
        with pytest.raises(DatabaseDown):
            collection.best_ids(QUERY, 10, [])
    assert collection.best_ids(QUERY, 10, []) == BEST_FIRST[:10]


def test_an_absent_or_damaged_collection_is_named(collection, qdrant):
    with closing(open_collection(qdrant.url, "a/b")) as absent, pytest.raises(DatabaseError, match="`a/b` doesn't"):
        absent.read_record()
    qdrant.client.update_collection("shop", metadata={"tern_record": "{"})
    with pytest.raises(DatabaseError, match="metadata of the collection shop is damaged"):
        collection.read_record()
