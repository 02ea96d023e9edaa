"""A seeded random sequence of changes, kills and copies, against a model of the index in plain dicts.

`--moments 20` makes it longer.
"""

import itertools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
import pytest

import tern as library
from tests.cli import faults


@dataclass
class Expected:
    """A product is (photo, fields)."""

    rows: dict  # of the source, at the last update
    uploads: dict = field(default_factory=dict)
    prices: dict = field(default_factory=dict)  # those of the source's rows that were changed by id
    deleted: set = field(default_factory=set)

    def products(self):
        products = {code: deepcopy(row) for code, row in self.rows.items() if code not in self.deleted}
        for code, price in self.prices.items():
            if code in products:  # otherwise it waits for its row
                products[code][1]["price"] = price
        return products | self.uploads

    def after(self, kind, argument):
        after = deepcopy(self)
        if kind == "source":
            after.rows = argument
            after.prices = {
                code: price
                for code, price in self.prices.items()
                if code not in argument or argument[code][1]["price"] != price
            }
            return after
        for code in argument:
            if kind == "update" and code in self.uploads:
                after.uploads[code][1]["price"] = argument[code]
            elif kind == "update":
                after.prices[code] = argument[code]
            elif kind == "add":
                after.prices.pop(code, None)
                after.uploads[code] = argument[code]
            else:
                after.prices.pop(code, None)
                after.uploads.pop(code, None)
                after.deleted.add(code)
        return after


def write_table(table, products):
    rows = (f"{code},{photo.name},{fields['price']},{fields['brand']}\n" for code, (photo, fields) in products.items())
    table.write_text("code,image,price,brand\n" + "".join(rows))
    return table


def change(index, folder, kind, argument):
    if kind == "source":
        library.Index.build(write_table(folder.with_name("source.csv"), argument), folder)
    elif kind == "add":
        photos, fields = zip(*argument.values(), strict=True)
        index.add([photo.read_bytes() for photo in photos], list(argument), fields)
    elif kind == "update":
        index.update(list(argument), [{"price": price} for price in argument.values()])
    else:
        index.delete(argument)


def change_until_killed(folder, kind, argument, moment, ready):
    index, changes = library.Index.open(folder), itertools.count()

    def watch(event, details):
        if faults.is_change(event, details) and next(changes) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    ready.send(True)
    sys.addaudithook(watch)
    change(index, folder, kind, argument)


def held(index):
    return {hit.id: (hit.path.read_bytes(), hit.fields) for hit in index.search("dog", 99)}


def as_held(*states):
    return {
        code: (photo.read_bytes(), fields) for state in states for code, (photo, fields) in state.products().items()
    }


def scores(index):
    """Without the ids, which may share a photo and then a score."""
    asked = [{"k": 99}, {"k": 3, "offset": 1}, {"where": "price<40"}, {"group_by": "brand"}, {"without": "tree"}]
    return [hit.score for options in asked for hit in index.search("red boat", **options)]


class RandomChanges:
    """Each changes what the index holds, so that it shows whether a killed one took effect."""

    def __init__(self, photos):
        self.random, self._photos, self._prices = np.random.default_rng(0), photos, itertools.count()

    def product(self, code):
        fields = {"code": code, "price": next(self._prices), "brand": f"b{self.random.integers(4)}"}
        return self._photos[self.random.integers(len(self._photos))], fields

    def some(self, codes):
        return self.random.choice(sorted(set(codes) - {"clock"}), self.random.integers(1, 4), replace=False).tolist()

    def draw(self, kind, state):
        any_codes = [f"p{number}" for number in range(40)]
        if kind == "add":
            return {code: self.product(code) for code in self.some(any_codes)}
        if kind == "update":
            return {code: next(self._prices) for code in self.some(state.products())}
        if kind == "delete":
            return self.some(state.products())
        edited = [*state.prices, *state.deleted, *state.uploads]
        rows = deepcopy(state.rows) | {code: self.product(code) for code in ["clock", *self.some(any_codes), *edited]}
        for code in list(state.prices)[1::2]:  # the source catches up
            rows[code][1]["price"] = state.prices[code]
        removed = self.some(rows)
        return {code: row for code, row in rows.items() if code not in removed}


@pytest.mark.slow
@pytest.mark.parametrize("model", ["model=tern", "model=teran"])
def test_every_acknowledged_change_survives_and_every_copy_is_whole(model, trained, tmp_path, pytestconfig):
    scenes, _, run, folder = trained(model)
    changes = RandomChanges(sorted(scenes.glob("*.jpg")))

    def build(products, table, out):
        return library.Index.build(
            write_table(tmp_path / table, products), out, model=run, images=scenes, id_field="code"
        )

    state = Expected({code: changes.product(code) for code in ["clock", *(f"p{number}" for number in range(30))]})
    second_state = Expected({})  # the second writer has ids of its own
    writer = build(state.rows, "source.csv", folder)
    second_writer, reader = library.Index.open(folder), library.Index.open(folder)
    kills = 0
    for step in range(12 * pytestconfig.getoption("moments")):
        seen = [hit.id for hit in reader.search("dog", 99)]
        kind = ["add", "update", "delete", "source"][step % 4]
        argument = changes.draw(kind, state)
        states = [state, state.after(kind, argument)]
        code = f"w{step % 3}"
        second_changes = [("add", {code: changes.product(code)}), ("update", {code: -step})]
        second_states = list(
            itertools.accumulate(second_changes, lambda old, new: old.after(*new), initial=second_state)
        )

        child = None
        if changes.random.random() < 0.5:
            ours, theirs = faults.context().Pipe(duplex=False)
            arguments = (folder, kind, argument, changes.random.integers(60), theirs)
            (child := faults.context().Process(target=change_until_killed, args=arguments)).start()
            theirs.close()
            ours.recv()
        with ThreadPoolExecutor(1) as second, ThreadPoolExecutor(1) as first:
            work = [second.submit(change, second_writer, folder, *each) for each in second_changes]
            if child is None:
                work.append(first.submit(change, writer, folder, kind, argument))
            copy = library.Index.build(folder, tmp_path / f"copy-{step}")
        for each in work:
            each.result()
        if child:
            child.join()
            assert child.exitcode in (0, -signal.SIGKILL)
        assert held(copy) in [as_held(*pair) for pair in itertools.product(states, second_states)]

        writer.refresh()
        state, second_state = states[-1], second_states[-1]
        if child and child.exitcode:
            kills += 1
            if held(writer) == as_held(states[0], second_state):
                state = states[0]
        assert [hit.id for hit in reader.search("dog", 99)] == seen
        reader.refresh()
        fresh = build(state.products() | second_state.products(), "fresh.csv", tmp_path / f"fresh-{step}")
        for index in (writer, reader):
            assert held(index) == as_held(state, second_state)
            assert scores(index) == pytest.approx(scores(fresh), abs=0.03)
    assert kills >= 3
    writer.delete(["clock"])
    assert len([*folder.glob("generation-*")]) <= 4
    copies = {hit.path for hit in writer.search("dog", 99) if folder in hit.path.parents}
    assert set(folder.glob("photos/*/*")) == copies
