"""An upload to Qdrant: its indexes, its limits and its failures. The images are made up, and need no model."""

import sys
import uuid
from contextlib import closing
from types import SimpleNamespace

import pytest

from tern.errors import TernError
from tern.index.candidates import CandidateQuery
from tern.index.conditions import FieldCondition
from tern.index.databases.connecting import open_collection
from tern.index.databases.errors import DatabaseDown, DatabaseError, NotInDatabase
from tern.index.items import Item
from tests.export.made_up_source import encoding_of, shop_items, source_of, upload

models = pytest.importorskip("qdrant_client").models

QUERY = CandidateQuery(encoding_of(["query"]).vectors[0].numpy(), None)


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds that an upload would have waited."""
    pauses = []
    monkeypatch.setattr("tern.index.databases.qdrant.connection.time", SimpleNamespace(sleep=pauses.append))
    return pauses


def plain_source(count=120, **options):
    return source_of([Item(f"{number:03}") for number in range(count)], batch_size=count, **options)


def payloads(qdrant):
    return {point.id: point.payload for point in qdrant.client.scroll("shop", limit=1000)[0]}


def upsert_sizes(qdrant):
    return [len(request["points"]) for request in qdrant.sent("upsert")]


def passing(qdrant, *condition, **options):
    with closing(open_collection(qdrant.url, "shop")) as collection:
        return sorted(collection.best_ids(QUERY, 100, [FieldCondition(*condition, **options)]))


def test_each_field_is_indexed_before_its_first_point(qdrant):
    def changes():
        actions = [action for action, _, _ in qdrant.requests if action in ("create_index", "upsert", "delete_index")]
        qdrant.requests.clear()
        return actions

    def indexes():
        return {key: index.data_type for key, index in qdrant.client.get_collection("shop").payload_schema.items()}

    upload(source_of([Item("a", fields={"size": "7"})]), qdrant.url)
    assert changes() == ["create_index"] * 3 + ["upsert"]
    assert indexes() == {"tern.alias": "keyword", "tern.folded.size": "keyword", "tern.text.size": "keyword"}

    qdrant.client.create_payload_index("shop", "fields.size", "keyword")  # the user's own
    changes()
    upload(source_of([Item("a", fields={"size": 7, "sale": True})]), qdrant.url)
    assert changes() == ["create_index"] * 2 + ["upsert"] + ["delete_index"] * 2
    assert indexes() == {
        "tern.alias": "keyword",
        "fields.size": "keyword",
        "tern.number.size": "float",
        "tern.boolean.sale": "bool",
    }
    assert passing(qdrant, "size", "number", "<", (8.0,)) == ["a"]


def test_a_text_that_becomes_a_date_is_written_again(qdrant):
    items = [Item("a", fields={"added": "2024-05-31"})]
    upload(source_of(items), qdrant.url)
    assert upload(source_of(items, {"added": "date"}), qdrant.url) == (1, 0, 0)
    assert passing(qdrant, "added", "date", "=", ("2024",)) == ["a"]


def test_with_too_few_indexes_allowed_filters_come_before_groups(qdrant, caplog):
    qdrant.strict["max_payload_index_count"] = 3
    assert upload(source_of(shop_items(3)), qdrant.url) == (3, 0, 0)
    assert "allows 3 payload indexes" in caplog.text
    assert passing(qdrant, "brand", "text", "=", ("acme",), ignore_case=True) == ["00000"]
    with pytest.raises(NotInDatabase, match=r"strict mode refuses .*tern\.text\.brand"):
        passing(qdrant, "brand", "text", "!=", ("Acme",))


def test_regions_stay_on_disk_without_a_graph(qdrant):
    upload(plain_source(3, has_regions=True), qdrant.url)
    (created,) = qdrant.sent("create")
    assert created["vectors"]["regions"] == {
        "size": 8,
        "distance": "Dot",
        "multivector_config": {"comparator": "max_sim"},
        "hnsw_config": {"m": 0},
        "memory": "cold",
    }


def test_a_users_own_points_stay(qdrant):
    upload(plain_source(10), qdrant.url)
    own = [models.PointStruct(id=1, vector={}, payload={"id": "mine", "digest": "theirs"})]
    own.append(models.PointStruct(id=str(uuid.uuid5(uuid.NAMESPACE_URL, "too")), vector={}, payload={"id": "too"}))
    qdrant.client.upsert("shop", own)
    assert upload(plain_source(9), qdrant.url) == (0, 9, 1)
    assert {payload["id"] for payload in payloads(qdrant).values()} == {"mine", "too", *(f"00{n}" for n in range(9))}


@pytest.mark.parametrize("limit", ["upsert_max_batchsize", "write_rate_limit"])
def test_it_continues_where_it_failed(limit, qdrant, pauses):
    qdrant.strict |= {limit: 25, "max_query_limit": 30}
    qdrant.faults["upsert"] = [None, None, *[503] * 6]
    with pytest.raises(DatabaseDown, match=r"failed 6 times \(503: Not now\)"):
        upload(plain_source(), qdrant.url)
    assert pauses == [1, 2, 4, 8, 16]
    assert upload(plain_source(), qdrant.url) == (70, 50, 0)
    assert upload(plain_source(), qdrant.url) == (0, 120, 0)
    assert upsert_sizes(qdrant) == [25, 25, 25, 25, 20]


def test_it_outlasts_a_restart_of_the_server(qdrant, monkeypatch):
    monkeypatch.setattr("tern.index.databases.qdrant.connection.time.sleep", lambda _: qdrant.start())
    items = shop_items(60)
    source = source_of(items, before_batch=lambda number: qdrant.stop() if number == 2 else None)
    assert upload(source, qdrant.url) == (60, 0, 0)
    assert sorted(payload["id"] for payload in payloads(qdrant).values()) == [item.id for item in items]
    assert passing(qdrant, "price", "number", "<", (1.0,)) == ["00000", "00001"]


def test_passing_failures_are_tried_again_and_others_are_not(qdrant, pauses):
    qdrant.faults |= {"create": ["lost"], "upsert": [400, 429, "pending", "lost"]}
    with pytest.raises(DatabaseError, match=r"refused \(400: Not now\)"):
        upload(plain_source(), qdrant.url)
    upload(plain_source(), qdrant.url)
    assert pauses == [1, 7, 2, 4]
    assert len(payloads(qdrant)) == 120


@pytest.mark.parametrize(
    "refusal",
    [  # in the words of Qdrant's source
        (507, "Disk usage is at 91% of total capacity, exceeding the configured limit of 90%"),
        (400, "Bad request: Max vector storage size limit of 0.5MB reached!"),
        (500, "Service internal error: No space left on device: WAL buffer size exceeds available disk space"),
    ],
)
def test_a_quota_is_reported_at_once(refusal, qdrant, pauses):
    qdrant.faults["upsert"] = [refusal]
    with pytest.raises(DatabaseError, match="has reached a quota, or is full") as error:
        upload(plain_source(), qdrant.url)
    assert refusal[1] in str(error.value)
    assert not pauses


def test_it_continues_once_a_quota_is_raised(qdrant):
    qdrant.strict |= {"upsert_max_batchsize": 50, "max_points_count": 100}
    with pytest.raises(DatabaseError, match="has reached a quota"):
        upload(plain_source(), qdrant.url)
    qdrant.strict["max_points_count"] = 200
    assert upload(plain_source(), qdrant.url) == (20, 100, 0)


def test_requests_are_bounded_in_bytes(qdrant, monkeypatch):
    monkeypatch.setattr("tern.index.databases.qdrant.writer.BATCH_BYTES", 20_000)
    upload(plain_source(has_regions=True), qdrant.url)
    assert 15_000 < max(size for _, _, size in qdrant.requests) <= 20_100
    whole = payloads(qdrant)
    qdrant.client.delete("shop", list(whole))
    qdrant.most_bytes = 8000
    upload(plain_source(has_regions=True), qdrant.url)
    assert payloads(qdrant) == whole


@pytest.mark.parametrize(
    ("item", "message"),
    [(Item("a", fields={"text": "x" * 9000}), "One image is more than"), (Item("a", "\udcff.jpg"), "is not UTF-8")],
)
def test_an_image_that_qdrant_cannot_take_is_explained(item, message, qdrant):
    qdrant.most_bytes = 8000
    with pytest.raises(TernError, match=message):
        upload(source_of([item]), qdrant.url)


def test_too_many_regions_are_explained(qdrant, monkeypatch):
    monkeypatch.setattr("tern.index.databases.qdrant.points._MOST_NUMBERS", 20)
    with pytest.raises(TernError, match="Qdrant takes 20"):
        upload(plain_source(has_regions=True), qdrant.url)


def test_a_collection_that_tern_did_not_make_is_left_alone(qdrant):
    qdrant.client.create_collection("shop", {"vector": models.VectorParams(size=8, distance=models.Distance.DOT)})
    qdrant.requests.clear()
    with pytest.raises(DatabaseError, match="tern did not make it"):
        upload(plain_source(), qdrant.url, allow_removal=True, replace_source=True)
    assert {action for action, _, _ in qdrant.requests} == {"exists", "info"}


def test_of_two_first_uploads_at_once_only_one_gets_the_collection(qdrant):
    def upload_the_other(_):
        upload(plain_source(3, identity={"path": "other", "sha256": "1" * 64}), qdrant.url)
        qdrant.requests.clear()

    with pytest.raises(DatabaseError, match="Another upload has just made"):
        upload(plain_source(before_batch=upload_the_other), qdrant.url)
    assert {action for action, _, _ in qdrant.requests} == {"exists", "info"}


def test_the_key_is_sent_and_never_shown(qdrant, monkeypatch, caplog, pauses):
    def refusal(url):
        with pytest.raises(TernError) as error:
            upload(plain_source(), url)
        return str(error.value)

    qdrant.key = "s3cret"
    assert "Set QDRANT_API_KEY" in refusal(qdrant.url)
    assert "s3c" not in refusal(qdrant.url.replace("//", "//me:s3cret@"))
    assert "s3c" not in refusal(qdrant.url.replace("//", "//me:s3c/ret@"))
    assert "s3c" not in refusal(f"{qdrant.url}?api-key=s3cret")
    monkeypatch.setenv("QDRANT_API_KEY", "s3c\nret")
    assert "s3c" not in refusal(qdrant.url)
    monkeypatch.setenv("QDRANT_API_KEY", "s3cret\n")
    assert upload(plain_source(), qdrant.url) == (120, 0, 0)
    assert "insecure connection" in caplog.text
    assert "s3c" not in caplog.text
    assert not pauses


def test_what_is_no_recent_qdrant_is_explained(qdrant, monkeypatch):
    qdrant.keeps_metadata = False
    with pytest.raises(DatabaseError, match=r"1\.16"):
        upload(plain_source(), qdrant.url)
    for qdrant.page in (b"<html>", b"{}"):
        with pytest.raises(DatabaseError, match="does not answer as Qdrant does"):
            upload(plain_source(), qdrant.url)
    assert not qdrant.sent("upsert")

    for name in [name for name in sys.modules if name.startswith("tern.index.databases.qdrant")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "qdrant_client", None)
    with pytest.raises(TernError, match=r"tern-retrieval\[qdrant\]"):
        upload(plain_source(), qdrant.url)
