"""Uploads to a real PostgreSQL: what the table holds, changes, refusals and kills."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import torch

from tern.errors import TernError
from tern.index.candidates import CandidateQuery
from tern.index.databases.connecting import open_collection
from tern.index.databases.errors import DatabaseDown
from tern.index.fields import FieldSummary
from tern.index.filters import parse_where
from tern.index.items import Item
from tern.index.quantization import dequantize, quantize
from tests.export.made_up_source import encoding_of, shop_items, source_of, upload

psycopg = pytest.importorskip("psycopg")
pytestmark = pytest.mark.slow

EVERYTHING = "SELECT xmin::text, * FROM shop, (SELECT tern_record::text FROM shop_tern) AS record ORDER BY id"


def passing(collection, where):
    conditions = parse_where(where, collection.read_record().fields)
    return sorted(collection.best_ids(CandidateQuery(np.ones(8, np.float32), None), 1000, conditions))


def with_fields(items, **fields):
    """Each value is a function of the item's number."""
    return [item._replace(fields={name: of(n) for name, of in fields.items()}) for n, item in enumerate(items)]


def wait_for_blocked_query(sql):
    from tests.postgres_server import wait_until

    wait_until(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted") != [])


def test_fields_are_typed_columns_with_indexes(postgres_url, sql):
    fields = {"brand": "Acme", "price": 5, "sale": True, "added": "2024-05-31T10:00:00+02:00", "tags": ["a", "é"]}
    items = [Item("a", "a.jpg", fields=fields), Item("b", fields={"tags": "c", "added": "2024-06-01"}), Item("c")]
    assert upload(source_of(items, {"added": "date"}), postgres_url) == (3, 0, 0)
    assert sql("SELECT id, file, brand, price, sale, added, tags FROM shop ORDER BY id") == [
        ("a", "a.jpg", "Acme", 5.0, True, datetime(2024, 5, 31, 10), ["a", "é"]),
        ("b", None, None, None, None, datetime(2024, 6, 1), ["c"]),
        ("c", None, None, None, None, None, None),
    ]
    stored = [vector for (vector,) in sql("SELECT vector::real[] FROM shop ORDER BY id")]
    assert torch.equal(torch.tensor(stored), encoding_of("abc").vectors.half().float())
    methods = "SELECT substring(indexdef, 'USING (\\w+)') FROM pg_indexes WHERE tablename = 'shop' ORDER BY 1"
    assert sql(methods) == [("btree",)] * 6 + [("gin",), ("hnsw",)]
    assert upload(source_of(items, {"added": "date"}), postgres_url) == (0, 3, 0)
    assert len(sql(methods)) == 8


def test_what_was_uploaded_is_read_back(postgres_url, collection, monkeypatch):
    monkeypatch.setattr("tern.index.databases.postgres.tables._ROWS_PER_PAGE", 7)
    odd = {"note": "a\0b\udc80'%s", "size": [1, 2.0], "large": 2**53}
    items = [*shop_items(30), Item("/home/ann/1.jpg", "kept/1.jpg", fields=odd, sha256="ab", is_copied=True)]
    upload(source_of(items, has_regions=True), postgres_url)
    assert repr(list(collection.items())) == repr(sorted(items))  # in which 1 is not 1.0

    entries = collection.entries(["00007", "absent", "a\0", "00002", items[-1].id], with_tokens=True)
    expected = encoding_of([item.id for item in entries.items], has_regions=True)
    assert sorted(entries.items) == [items[-1], items[2], items[7]]
    assert torch.equal(entries.encoding.vectors, expected.vectors.half().float())
    assert torch.equal(entries.encoding.tokens.values, dequantize(*quantize(expected.tokens.values)))
    assert torch.allclose(entries.encoding.tokens.values, expected.tokens.values, atol=0.01)
    assert torch.equal(entries.encoding.boxes.values, expected.boxes.values)
    assert entries.encoding.tokens.lengths.tolist() == expected.tokens.lengths.tolist()
    assert collection.entries(["00002"], with_tokens=False).encoding.tokens is None
    assert collection.entries(["absent"], with_tokens=True) is None

    from tern.index.aliases import public_id

    assert collection.id_of_alias(public_id(items[-1].id)) == items[-1].id
    assert collection.id_of_alias("photo-\0") is None


def test_a_change_is_followed(postgres_url, collection, sql, monkeypatch):
    monkeypatch.setattr("tern.index.databases.postgres.tables._ROWS_PER_PAGE", 7)
    items = shop_items(120)
    upload(source_of(items), postgres_url)
    first = collection.read_record()
    assert first.summaries == [
        FieldSummary("brand", "text", ["Acme", "Zenith", "apex"]),
        FieldSummary("price", "number", None, 0, 59.5),
    ]
    changed = [item for item in items[1:] if item.id not in ("00050", "00119")] + [Item("new", fields={"size": 3})]
    changed[4] = changed[4]._replace(fields={"brand": "Other"})
    assert upload(source_of(changed), postgres_url) == (2, 116, 3)
    assert list(collection.items()) == changed
    assert passing(collection, "size=3") == ["new"]
    assert sql("SELECT count(*) FROM pg_indexes WHERE indexdef LIKE '%(size)'") == [(1,)]
    second = collection.read_record()
    assert (second.count, second.summaries[1].low, second.summaries[1].high) == (118, 0.5, 59)
    assert second.state != first.state


def test_fields_may_change_their_types_and_go(postgres_url, collection, sql):
    texts = with_fields(shop_items(30), added=lambda n: f"2024-05-{n + 1:02}", tag=str, old=float)
    upload(source_of(texts), postgres_url)
    retyped = with_fields(texts, added=lambda n: f"2024-05-{n + 1:02}", tag=lambda n: [n, -1] if n == 3 else n)
    assert upload(source_of(retyped, {"added": "date"}), postgres_url) == (30, 0, 0)
    assert sql("SELECT added, tag FROM shop WHERE id = '00003'") == [(datetime(2024, 5, 4), [3, -1])]
    assert sql("SELECT 1 FROM information_schema.columns WHERE column_name = 'old'") == []
    assert passing(collection, ["added<2024-05-06", "tag<1"]) == ["00000", "00003"]


@pytest.mark.parametrize("stopped_one_has_lists", [True, False])
def test_a_retyping_that_was_stopped_and_then_undone_loses_nothing(
    stopped_one_has_lists, postgres_url, collection, monkeypatch
):
    def stop(number):
        if number == 2:
            raise KeyboardInterrupt

    items = with_fields(shop_items(60), added=lambda n: "2024-05-31")
    upload(source_of(items), postgres_url)
    if stopped_one_has_lists:
        retyped = source_of(with_fields(items, added=lambda n: ["2024-05-31"]), before_batch=stop)
    else:
        retyped = source_of(items, {"added": "date"}, before_batch=stop)
    monkeypatch.setattr("tern.index.databases.postgres.writer._NUMBERS_PER_TRANSACTION", 1)
    with pytest.raises(KeyboardInterrupt):
        upload(retyped, postgres_url)
    upload(source_of(items), postgres_url)
    assert len(passing(collection, "added=2024-05-31")) == 60


def test_a_large_removal_is_refused_before_any_change(postgres_url, sql):
    items = shop_items(50)
    upload(source_of(items), postgres_url)
    before = sql(EVERYTHING)
    fewer = with_fields(items[:39], size=int)
    with pytest.raises(TernError, match=r"remove 11 of the 50 images .* 00039, 00040, 00041 and 8 more\. Nothing was"):
        upload(source_of(fewer), postgres_url)
    with pytest.raises(TernError, match="no image"):
        upload(source_of([]), postgres_url, allow_removal=True)
    assert sql(EVERYTHING) == before
    assert upload(source_of(items[:40]), postgres_url) == (0, 40, 10)
    assert upload(source_of(items[:3]), postgres_url, allow_removal=True) == (0, 3, 37)


def test_another_source_or_model_is_refused(postgres_url, sql):
    items = shop_items(10)
    upload(source_of(items), postgres_url)
    before = sql(EVERYTHING)
    for change, message in [
        ({"identity": {"path": "no-model", "sha256": "1" * 64}}, "another model's"),
        ({"width": 4}, "of 8 dimensions without regions, and the source has vectors of 4"),
    ]:
        with pytest.raises(TernError, match=message):
            upload(source_of(items, **change), postgres_url, replace_source=True)
    with pytest.raises(TernError, match="belongs to file:///made/up"):
        upload(source_of(items, location=Path("/moved")), postgres_url)
    assert sql(EVERYTHING) == before
    assert upload(source_of(items, location=Path("/moved")), postgres_url, replace_source=True) == (0, 10, 0)
    assert upload(source_of(items, location=Path("/moved")), postgres_url) == (0, 10, 0)


@pytest.mark.parametrize("table", ["shop", "shop_tern"])
def test_a_table_that_is_not_ours_is_refused_untouched(table, postgres_url, sql, collection):
    sql(f"CREATE TABLE {table} AS SELECT 'mine' AS id")
    for attempt in (
        lambda: upload(source_of(shop_items(3)), postgres_url, replace_source=True),
        collection.read_record,
    ):
        with pytest.raises(TernError, match=f"The table {table} exists, and tern did not make it"):
            attempt()
    assert sql(f"SELECT * FROM {table}") == [("mine",)]
    assert sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == [(table,)]
    assert sql("SELECT 1 FROM pg_extension WHERE extname = 'vector'") == []


def test_tables_may_be_dropped_and_renamed(postgres_url, sql, collection):
    upload(source_of(shop_items(3)), postgres_url)
    upload(source_of(shop_items(5), width=4), postgres_url, "next")
    sql("DROP TABLE shop")
    with pytest.raises(TernError, match="There is no collection shop"):
        collection.read_record()
    assert upload(source_of(shop_items(4)), postgres_url) == (4, 0, 0)
    sql("DROP TABLE shop; ALTER TABLE next RENAME TO shop")
    with pytest.raises(TernError, match="tern did not make it"):  # since the record is that of the other table
        collection.read_record()
    sql("DROP TABLE shop_tern; ALTER TABLE next_tern RENAME TO shop_tern")
    assert collection.read_record().width == 4


def test_any_name_is_only_a_name(postgres_url, sql):
    names = [
        "id",
        "vector",
        "ctid",
        "tern_digest",
        "tern_value",
        "Price",
        "price",
        "100%s",
        "$1",
        "{}",
        "a\0b",
        "\udc80",
    ]
    names += ['"; DROP TABLE mine; --', "it's", "é" * 40 + "1", "é" * 40 + "2", "a.b", "a\\"]
    table = 'My "shop"; %s $1 {} it\'s.é'
    items = [Item(f"'{n}%", fields={name: ["'); --%s\\"] if n % 2 else "'); --%s\\"}) for n, name in enumerate(names)]
    sql("CREATE TABLE mine ()")
    upload(source_of(items), postgres_url, table)
    assert upload(source_of(items), postgres_url, table) == (0, len(items), 0)
    with closing(open_collection(postgres_url, table)) as collection:
        for item, name in zip(items, names, strict=True):
            assert passing(collection, {name: "'); --%s\\"}) == passing(collection, [(name, ">", "")]) == [item.id]
    assert sql("SELECT 1 FROM mine") == []
    for name in ("", "a\0b", "x" * 59):
        with pytest.raises(TernError, match="a name of 1 to 58 bytes"):
            upload(source_of(items), postgres_url, name)
    with pytest.raises(TernError, match=r"The name of 'caf\\udce9.jpg' is not UTF-8"):
        upload(source_of([Item("caf\udce9.jpg")]), postgres_url)


def test_the_widest_vectors_and_long_texts_fit_and_wider_ones_are_refused(postgres_url, sql):
    with pytest.raises(TernError, match="4,001 dimensions, and pgvector indexes at most 4,000"):
        upload(source_of(shop_items(3), width=4001), postgres_url)
    items = with_fields(shop_items(3), text=lambda n: np.random.default_rng(n).bytes(20_000).hex())
    assert upload(source_of(items, width=4000, has_regions=True), postgres_url) == (3, 0, 0)


def test_what_keeps_pgvector_from_working_is_explained(postgres, postgres_url, sql, monkeypatch):
    database = postgres_url.rpartition("/")[2]
    sql(f"CREATE ROLE plain LOGIN PASSWORD 'word'; ALTER DATABASE {database} OWNER TO plain")
    sql("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    url = postgres.url_of(database, "plain", "word")

    def refuses(message, url=url):
        with pytest.raises(TernError, match=message):
            upload(source_of(shop_items(3)), url)

    refuses("keeps text as LATIN1", postgres.url_of("latin"))
    refuses("Have a superuser run CREATE EXTENSION vector")
    # A table in front of the catalogue's view stands in for a server without pgvector, or with an old one.
    sql("CREATE TABLE public.pg_available_extensions (name text, installed_version text, default_version text)")
    shadowed = f"{postgres_url}?options=-csearch_path%3Dpublic,pg_catalog"
    refuses("lacks the extension pgvector", shadowed)
    sql("INSERT INTO public.pg_available_extensions VALUES ('vector', '0.7.4', '0.8.1')")
    refuses(r"has pgvector 0\.7\.4, and tern needs 0\.8 or later\. Run ALTER EXTENSION", shadowed)
    sql("CREATE SCHEMA apart; CREATE EXTENSION vector SCHEMA apart")
    refuses("not on this user's search_path")
    sql("ALTER EXTENSION vector SET SCHEMA public")
    assert upload(source_of(shop_items(3)), url) == (3, 0, 0)


def test_a_second_upload_waits_for_the_first(postgres_url, sql, collection, caplog):
    items = shop_items(60)
    second = []
    with ThreadPoolExecutor(1) as pool:

        def start_second(number):
            if number == 1:
                second.append(pool.submit(upload, source_of(items[:55]), postgres_url))
                wait_for_blocked_query(sql)

        with caplog.at_level(logging.WARNING):
            assert upload(source_of(items, before_batch=start_second), postgres_url) == (60, 0, 0)
    assert second[0].result() == (0, 55, 5)
    assert "Another upload to the collection shop is running" in caplog.text
    assert list(collection.items()) == items[:55]


def test_searches_go_on_while_a_new_column_waits_for_a_long_reader(postgres_url, sql, collection, monkeypatch, caplog):
    monkeypatch.setattr("tern.index.databases.postgres.writer._LOCK_SECONDS", 0.2)
    items = shop_items(5)
    upload(source_of(items), postgres_url)
    with ThreadPoolExecutor(1) as pool, psycopg.connect(postgres_url) as backup:
        backup.execute("SELECT FROM shop")  # its transaction keeps a lock, as pg_dump's does
        uploading = pool.submit(upload, source_of(with_fields(items, size=int)), postgres_url)
        wait_for_blocked_query(sql)
        assert passing(collection, "price<1") == ["00000", "00001"]
    assert uploading.result() == (5, 0, 0)
    assert caplog.text.count("Waiting for another session") == 1


@pytest.mark.parametrize("is_update", [False, True])
def test_a_server_killed_in_mid_upload_loses_and_doubles_nothing(
    is_update, postgres, postgres_url, sql, collection, monkeypatch
):
    """The third batch is held up halfway, by another transaction's claim on one of its ids, and then comes the kill."""
    items = shop_items(100)
    old_items = with_fields(items[:50], price=lambda n: -1) if is_update else []
    if is_update:
        upload(source_of(old_items, has_regions=True), postgres_url)

    def kill_when_held_up():
        wait_for_blocked_query(sql)
        copies = sql("SELECT command FROM pg_stat_progress_copy")
        sql("CHECKPOINT")  # so that the half-written batch is on the disk too
        postgres.kill()
        return copies

    def claim_an_id(number):
        if number == 1:
            blocker.execute(
                "INSERT INTO shop (id, vector, tern_item, tern_digest) VALUES ('00055', '[1,0,0,0,0,0,0,0]', '{}', '')"
            )

    monkeypatch.setattr("tern.index.databases.postgres.writer._NUMBERS_PER_TRANSACTION", 1)
    with closing(psycopg.connect(postgres_url)) as blocker, ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_when_held_up)
        with pytest.raises(DatabaseDown, match="run this again: it continues"):
            upload(source_of(items, has_regions=True, before_batch=claim_an_id), postgres_url)
    assert killing.result() == [("COPY FROM",)]
    postgres.start()
    assert list(collection.items()) == items[:40] + old_items[40:]
    assert (collection.read_record().state is not None) == is_update

    assert upload(source_of(items, has_regions=True), postgres_url) == (60, 40, 0)
    postgres.kill()  # what an upload has reported must last
    postgres.start()
    assert collection.read_record().count == 100
    upload(source_of(items, has_regions=True), postgres_url, "unharmed")
    columns = "id, file, vector::text, tern_regions, tern_boxes, tern_item::text, brand, price"
    assert sql(f"SELECT {columns} FROM shop ORDER BY id") == sql(f"SELECT {columns} FROM unharmed ORDER BY id")


def test_indexes_that_a_kill_left_unbuilt_are_built(postgres_url, sql):
    upload(source_of(shop_items(10)), postgres_url)
    indexes = "SELECT indexdef FROM pg_indexes WHERE tablename = 'shop' ORDER BY 1"
    before = sql(indexes)
    sql("DROP INDEX shop_vector_idx, shop_price_idx")
    assert upload(source_of(shop_items(10)), postgres_url) == (0, 10, 0)
    assert sql(indexes) == before
