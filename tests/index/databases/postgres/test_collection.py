"""Searches a real PostgreSQL: filters against `accepts`, the graph against exact search, and outages."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tern.index.candidates import CandidateQuery
from tern.index.conditions import FieldCondition, IdCondition
from tern.index.databases.connecting import open_collection
from tern.index.databases.errors import DatabaseDown, DatabaseError, NotInDatabase
from tern.index.filters import parse_where
from tern.index.items import Item
from tests.export.made_up_source import encoding_of, shop_items, source_of, upload

psycopg = pytest.importorskip("psycopg")
pytestmark = pytest.mark.slow

ANY_QUERY = CandidateQuery(np.ones(8, np.float32), None)
STORED = {
    "text": ["nike", "Nike", "NIKE ", "a", "B", "", "Straße", "STRASSE", "caf\xe9", "CAFE\u0301", "İ", "ς", "🙂", "%"],
    "number": [0, -0.0, 1, 1.5, -3, 0.1, 2**53, 2**53 - 1, 1e-300, 1e300],
    "boolean": [True, False],
    "date": [
        *("0001-01-01", "2023-12-31T23:59:59.999999", "2024-01-01", "2024-02-29", "2024-05-31", "2024-05-31T00:00:00"),
        *("2024-05-31T00:00:00+02:00", "2024-05-31T10:00:00", "2024-05-31T10:00:00-05:00", "2024-05-31T10:00:01"),
        *("2024-05-31T10:00:00.500000", "2024-05-31T10:00:00.500000+00:00", "2024-06-01", "9999-12-31T23:59:59"),
    ],
}
ASKED = {
    "text": [*STORED["text"], "absent", "strasse", "Σ", "_"],
    "number": [*STORED["number"], 0.5, "1e999", "-1e999"],
    "boolean": STORED["boolean"],
    "date": [
        *STORED["date"],
        *("0000", "2024", "9999", "2024-05", "2024-02-31", "2024-05-31T00", "2024-05-31T10", "2024-05-31T25:61"),
        *("2024-05-31T10:00", "2024-05-31T10:00:00.5", "2024-05-31T10:00:00.000Z", "2024-05-31T10:00:00.4999999"),
    ],
}
KINDS = {name: kind for kind in STORED for name in (kind, f"{kind}s")}  # the plural holds lists


@pytest.fixture(scope="module")
def varied(postgres):
    """Items with awkward values, some missing, and their collection."""
    choose = random.Random(0)
    items = []
    for number in range(80):
        fields = {kind: values[number % len(values)] for kind, values in STORED.items()}
        fields |= {f"{kind}s": choose.choices(values, k=choose.randint(1, 3)) for kind, values in STORED.items()}
        fields |= {f"{kind}s": choose.choice(values) for kind, values in STORED.items() if choose.random() < 0.2}
        items.append(Item(str(number), fields={name: value for name, value in fields.items() if choose.random() < 0.8}))
    url = postgres.new_database()
    upload(source_of(items, KINDS), url)
    with closing(open_collection(url, "shop")) as collection:
        yield items, collection


def conditions_on(field):
    kind = KINDS[field]
    for operator in ("=", "!=", "<", "<=", ">", ">="):
        pairs = [ASKED[kind][:2], ASKED[kind][-2:], []] if operator in ("=", "!=") else []
        for values in [*ASKED[kind], *pairs]:
            (condition,) = parse_where([(field, operator, values)], KINDS)
            yield condition
            if kind == "text" and operator in ("=", "!="):
                yield replace(condition, ignore_case=True)
    if kind == "date":  # as grouping asks
        yield from (FieldCondition(field, "text", "!=", (value,)) for value in STORED["date"])
    if kind in ("number", "boolean"):
        yield FieldCondition(field, kind, "!=", tuple(STORED[kind][:4]))


def assert_filters_alike(items, collection, conditions):
    expected = {item.id for item in items if all(condition.accepts(item) for condition in conditions)}
    assert set(collection.best_ids(ANY_QUERY, 100, conditions)) == expected, conditions


@pytest.mark.parametrize("field", KINDS)
def test_a_filter_passes_what_its_condition_accepts(field, varied):
    for condition in conditions_on(field):
        assert_filters_alike(*varied, [condition])


def test_conditions_combine(varied):
    choose = random.Random(1)
    conditions = [condition for field in KINDS for condition in conditions_on(field)]
    some_ids = IdCondition(frozenset([*map(str, range(0, 200, 2)), "a\0", "\udc80"]))
    for _ in range(50):
        assert_filters_alike(*varied, [*choose.sample(conditions, 2), some_ids])
    assert_filters_alike(*varied, [IdCondition(frozenset())])


def test_text_that_postgres_cannot_hold_is_still_matched(postgres_url, collection):
    texts = ["a\0b", "a\udc80b", "a\ufffdb"]
    upload(source_of([Item(str(n), fields={"note": text}) for n, text in enumerate(texts)]), postgres_url)
    for n, text in enumerate(texts):
        assert collection.best_ids(ANY_QUERY, 9, [FieldCondition("note", "text", "=", (text,))]) == [str(n)]
    with pytest.raises(NotInDatabase, match="cannot compare note by <"):
        collection.best_ids(ANY_QUERY, 9, [FieldCondition("note", "text", "<", ("a\0",))])


def test_the_graph_gives_as_many_as_asked_and_the_best(postgres_url, sql, monkeypatch):
    items = shop_items(3000)
    vectors = encoding_of([item.id for item in items]).vectors.half().float().numpy()
    is_far = vectors[:, 0] < -0.3  # from every query
    items = [item._replace(fields={**item.fields, "far": bool(far)}) for item, far in zip(items, is_far, strict=True)]
    upload(source_of(items, batch_size=1000), postgres_url)
    monkeypatch.setattr("tern.index.databases.postgres.collection.EXACT_ROWS", 100)
    monkeypatch.setattr("tern.index.databases.postgres.collection._SCANNED_PER_PASSING_ROW", 2)
    cases = [([], 10), ([], 300), ("brand=apex", 100), ("brand!=apex", 10), ("far=true", 10), ("price<3", 10)]
    queries = np.random.default_rng(0).normal(0, 0.1, (3, 8)).astype(np.float32) + np.eye(8, dtype=np.float32)[0]
    # For so few rows, the planner would rather sort them all.
    with closing(open_collection(f"{postgres_url}?options=-cenable_sort%3Doff", "shop")) as collection:
        for where, count in cases:
            conditions = parse_where(where, collection.read_record().fields)
            passes = np.array([all(condition.accepts(item) for condition in conditions) for item in items])
            for query in queries:
                best = [items[row].id for row in np.argsort(-vectors @ query) if passes[row]][:count]
                assert collection.best_ids(CandidateQuery(query * 1e6, None), count, conditions) == best, where

    from tests.postgres_server import wait_until

    scans = "SELECT idx_scan FROM pg_stat_user_indexes WHERE indexrelname = 'shop_vector_idx'"
    wait_until(lambda: sql(scans)[0][0] >= 15)  # the graph was searched, but for price<3


def test_threads_share_a_few_connections_and_recover(postgres, postgres_url, collection, sql):
    upload(source_of(shop_items(30)), postgres_url)
    expected = collection.best_ids(ANY_QUERY, 5, [])

    def search_at_once():
        with ThreadPoolExecutor(20) as pool:
            assert list(pool.map(lambda _: collection.best_ids(ANY_QUERY, 5, []), range(60))) == [expected] * 60

    search_at_once()
    searching = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND query ~ '<[#]>'"
    assert 1 <= len(sql(searching)) <= 8
    postgres.stop()
    postgres.start()
    search_at_once()  # on connections that were cut
    postgres.kill()
    for _ in range(10):
        with pytest.raises(DatabaseDown, match="does not answer"):
            collection.best_ids(ANY_QUERY, 5, [])
    postgres.start()
    search_at_once()


def test_a_query_that_is_held_up_ends_at_the_timeout(postgres_url):
    upload(source_of(shop_items(3)), postgres_url)
    with closing(open_collection(f"{postgres_url}?options=-cstatement_timeout%3D1000", "shop")) as collection:
        with psycopg.connect(postgres_url) as blocker:
            blocker.execute("LOCK shop")
            with pytest.raises(DatabaseError, match="statement timeout"):
                collection.best_ids(ANY_QUERY, 5, [])
        assert len(collection.best_ids(ANY_QUERY, 5, [])) == 3
