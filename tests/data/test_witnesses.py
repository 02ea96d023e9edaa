"""The witnesses of shards give a column the type that all its values give it."""

import random

import pytest

from tern.data.columns import FieldValues, Notation, RawValue
from tern.data.field_columns import choose_columns
from tern.data.kinds.detection import detect_types
from tern.data.kinds.reading import typed_values
from tern.data.kinds.witnesses import Witnesses
from tern.errors import TernError
from tern.runtime.batching import batches_of

COMMON = ["{n}", "{n}.500", "{n}.5", "{n},25", "${n}", "0{m}/0{k}/2024", "2024-0{m}-0{k}", "true", "{n}|{m}", "w{n}"]
RARE = [*COMMON, "007", "n/a", "0", "7 €", "15%", "1,500.25", "25/12/2023", "12/25/2023", "555 123 456", "1;x", "12 kg"]
RARE += ["2024-05-31T12:00:00", "2024-05-31T12:00:00+02:00", RawValue("3"), RawValue("0.5"), ["1", "2"], "yes"]


def outcome(rows, chosen):
    try:
        types = detect_types(rows, chosen, {})
    except TernError:
        return "refused"
    kinds = {name: field_type.kind for name, field_type in types.items()}
    columns = choose_columns((typed_values(row, types) for row in rows), kinds)
    return [(found.kind, found.convention, found.separator) for found in types.values()], columns


def witnesses_of(rows, chosen):
    witnesses = Witnesses(chosen)
    for row in rows:
        witnesses.add(row)
    return witnesses.rows


@pytest.mark.parametrize("kind", [None, "number", "date", "list", "boolean"])
def test_one_rare_value_in_a_late_shard_counts(kind):
    draw = random.Random(0)
    for _ in range(80):
        name, notation = draw.choice(["price", "sku"]), draw.choice(list(Notation))
        chosen = {name: kind} if kind else {}
        forms = [draw.choice(COMMON)] * 60
        for _ in range(draw.randrange(3)):
            forms[draw.randrange(40, 60)] = draw.choice(RARE)
        rows = []
        for form in forms:
            numbers = {"n": draw.randrange(1, 999), "m": draw.randrange(1, 9), "k": draw.randrange(1, 9)}
            rows.append(FieldValues("a row", {name: form.format(**numbers) if type(form) is str else form}, notation))
        of_shards = [row for shard in batches_of(rows, 30) for row in witnesses_of(shard, chosen)]
        kept = witnesses_of(of_shards, chosen)
        assert outcome(kept, chosen) == outcome(rows, chosen), forms
        assert len(kept) < 30
