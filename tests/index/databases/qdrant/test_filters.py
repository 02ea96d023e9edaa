"""Qdrant's engine, under tern's filters, keeps exactly the images that the conditions accept."""

import itertools
import math
import random
import unicodedata
from contextlib import closing

import numpy as np
import pytest
import torch

from tern.index.candidates import CandidateQuery
from tern.index.conditions import FieldCondition, IdCondition
from tern.index.databases.connecting import open_collection
from tern.index.databases.errors import NotInDatabase
from tern.index.databases.record import CollectionRecord
from tern.index.items import Entries, Item
from tern.index.manifest import ModelRecord
from tern.models.encoding import Encoding

QUERY = CandidateQuery(np.array([1, 0, 0, 0], np.float32), None)
KINDS = {
    "brand": "text",
    "Brand": "text",
    'say "hi" \\ [0]': "text",
    "size": "boolean",
    "size.width": "number",
    "size-2Ewidth": "number",
    "größe []": "number",
    "added on": "date",
}
MISREAD = [2.0**53 - 1, 90.28571428571429, 10 / 11]  # Qdrant reads the last bit of these wrongly from JSON
STORED = {
    "text": [
        *("acme", "ACME", "acme ", "Straße", "STRASSE", "café", unicodedata.normalize("NFD", "CAFÉ"), "ΟΔΟΣ", "οδος"),
        *("", "5", "true", "a\0b", '"', "2024-05-31", "6ba7b810-9dad-11d1-80b4-00c04fd430c8"),
        *("x" * 63, "x" * 64, "X" * 64, "x" * 5000),
    ],
    "number": [0, -0.0, 5, 5.0, 0.1, 0.1 + 0.2, -7.5, 10**15 - 1, 10**15, 1e300, 1e-300, *MISREAD],
    "boolean": [True, False],
    "date": [
        *("0001-01-01", "1969-12-31T23:59:59.999999", "2023-12-31T23:59:59-08:00", "2024-01-01", "2024-02-29"),
        *("2024-05-31", "2024-05-31T00:00:00", "2024-05-31T00:00:00+02:00", "2024-05-31T00:00:00.000001"),
        *("2024-05-31T10:30:00", "2024-05-31T10:30:00.500000+05:30", "2024-05-31T10:30:00.550000", "2024-06-01"),
        "9999-12-31T23:59:59.999999",
    ],
}
ASKED = {
    "text": [*STORED["text"], "Acme", "strasse", "absent", "\udcff"],
    "number": [*map(float, STORED["number"]), 4.9, math.inf, -math.inf],
    "boolean": [True, False],
    "date": [
        *("0000", "0001", "1970", "2023", "2024", "2024-02", "2024-02-31", "2024-05", "2024-05-31", "2024-06", "9999"),
        *("2024-05-31T00", "2024-05-31T00:00", "2024-05-31T00:00:00", "2024-05-31T10", "2024-05-31T10:30:00"),
        *("2024-05-31T10:30:00.5", "2024-05-31T10:30:00.55", "2024-05-31T10:30:00.5000001", "2024-05-31T25"),
    ],
}


def random_items(chance):
    def value(kind):
        return chance.choice(STORED[kind]) if chance.random() < 0.7 else chance.choices(STORED[kind], k=2)

    return [
        Item(f"é{number}", fields={name: value(kind) for name, kind in KINDS.items() if chance.random() < 0.8})
        for number in range(100)
    ]


def single_conditions():
    """Each operator with each value, on one field of each kind."""
    for field in ('say "hi" \\ [0]', "size", "size.width", "added on"):
        kind = KINDS[field]
        operators = ("=", "!=") if kind == "text" else ("=", "!=", "<", "<=", ">", ">=")
        for operator, value in itertools.product(operators, ASKED[kind]):
            yield FieldCondition(field, kind, operator, (value,), ignore_case=kind == "text")


def random_condition(chance, items):
    if chance.random() < 0.1:
        ids = [item.id for item in chance.sample(items, chance.choice([0, 1, 60]))]
        return IdCondition(frozenset([*ids, "absent", "\udcff"]))
    field = chance.choice(list(KINDS))
    kind = KINDS[field]
    operator = chance.choice(["=", "!="])
    count = chance.choice([0, 1, 2, 6])
    if kind in ("text", "date") and chance.random() < 0.4:  # exact text, as a grouping asks
        return FieldCondition(field, "text", operator, tuple(chance.choices(STORED[kind], k=count)))
    return FieldCondition(field, kind, operator, tuple(chance.choices(ASKED[kind], k=count)), kind == "text")


@pytest.fixture
def items(qdrant):
    from tern.index.databases.qdrant.writer import QdrantWriter

    items = random_items(random.Random(0))
    record = CollectionRecord(
        source="file:///a", model=ModelRecord(path="m", sha256="0"), pooling="cls", width=4, fields=KINDS
    )
    vectors = torch.tensor([[row / 100, 1, 0, 0] for row in range(len(items))])
    with closing(QdrantWriter(qdrant.url, "shop")) as writer:
        writer.prepare(record)
        writer.write(Entries(items, Encoding(vectors)), [bytes(8)] * len(items), [])
    return items


@pytest.fixture
def collection(qdrant, items):
    with closing(open_collection(qdrant.url, "shop")) as collection:
        yield collection


def check_filters(filters, collection, items):
    partial_results = 0
    for conditions in filters:
        accepted = [item.id for item in items if all(condition.accepts(item) for condition in conditions)]
        assert collection.best_ids(QUERY, 200, conditions) == accepted[::-1], conditions
        partial_results += 0 < len(accepted) < len(items)
    assert partial_results > len(filters) / 3


def test_a_filter_keeps_what_its_conditions_accept(collection, items, qdrant):
    chance = random.Random(1)
    single = [[condition] for condition in single_conditions()]
    combined = [[random_condition(chance, items) for _ in range(chance.randint(1, 3))] for _ in range(150)]
    check_filters([*single[::2], *combined[::2]], collection, items)
    qdrant.collections["shop"].shard.optimize()  # which gives the payload indexes another form
    assert qdrant.client.get_collection("shop").indexed_vectors_count == len(items)
    check_filters([*single, *combined], collection, items)
    fields = {item.id: item.fields for item in collection.items()}
    for item in items:
        numbers = {name: value for name, value in item.fields.items() if KINDS[name] == "number"}
        nearly = {name: pytest.approx(value, rel=1e-15, abs=0) for name, value in numbers.items()}
        assert fields[item.id] == item.fields | nearly


def test_the_order_of_texts_is_refused_by_name(qdrant):
    collection = open_collection(qdrant.url, "shop")
    with closing(collection), pytest.raises(NotInDatabase, match="cannot put texts in order, as brand< asks"):
        collection.best_ids(QUERY, 10, [FieldCondition("brand", "text", "<", ("m",))])
