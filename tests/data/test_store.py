import json
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from tern.data import store_writer
from tern.data.regions import Regions
from tern.data.store import Store
from tern.data.store_writer import write_store
from tern.errors import TernError
from tern.io.files import sole_writer
from tests.support import ArraySource, collection_of, toy_data


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr(store_writer, "_SECONDS_BETWEEN_COMMITS", 0)
    return toy_data(["train"] * 30)


class Dying(ArraySource):
    def read(self, images):
        if len(self.asked) >= 16:
            raise KeyboardInterrupt
        return super().read(images)


def test_a_moved_store_holds_what_was_written(toy, tmp_path):
    collection, regions = toy
    write_store(collection, ArraySource(regions), tmp_path / "store")
    store = Store(shutil.move(tmp_path / "store", tmp_path / "moved"))
    assert store.collection.images == collection.images
    rows = store.region_rows(np.array([7]))
    np.testing.assert_array_equal(store.features[rows], regions["7"].features.astype(np.float16), strict=True)
    np.testing.assert_allclose(store.boxes[rows], regions["7"].boxes, atol=1e-7)
    assert [path.name for path in tmp_path.iterdir()] == ["moved"]


def test_a_store_finds_photos_that_moved_with_it(toy, tmp_path):
    (tmp_path / "a" / "photos").mkdir(parents=True)
    write_store(replace(toy[0], photo_folder=tmp_path / "a" / "photos"), ArraySource(toy[1]), tmp_path / "a" / "store")
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert Store(tmp_path / "b" / "store").collection.photo_folder == tmp_path / "b" / "photos"


def test_an_interrupted_run_keeps_the_old_store_and_continues(toy, tmp_path):
    collection, regions = toy
    write_store(collection, ArraySource(regions), tmp_path / "whole")
    write_store(collection.head(3), ArraySource(regions), tmp_path / "store")
    with pytest.raises(KeyboardInterrupt):
        write_store(collection, Dying(regions), tmp_path / "store")
    assert len(Store(tmp_path / "store").collection) == 3
    with (tmp_path / ".store.partial" / "features.npy").open("ab") as features:
        features.write(b"half a row")
    write_store(collection, source := ArraySource(regions), tmp_path / "store")
    assert source.asked == collection.image_ids[16:]
    assert contents(tmp_path / "store") == contents(tmp_path / "whole")


def test_changed_inputs_start_again(toy, tmp_path):
    collection, regions = toy
    with pytest.raises(KeyboardInterrupt):
        write_store(collection, Dying(regions), tmp_path / "store")
    source = ArraySource(regions)
    source.stamp = lambda image: "edited"
    write_store(collection, source, tmp_path / "store")
    assert source.asked == collection.image_ids


def test_a_full_disk_loses_nothing(toy, tmp_path, full_disk):
    collection, regions = toy
    write_store(collection, ArraySource(regions), tmp_path / "store")
    before = contents(tmp_path / "store")
    with full_disk(after=len(before["features.npy"]) * 2 // 3), pytest.raises(OSError):
        write_store(collection, ArraySource(regions), tmp_path / "store")
    assert contents(tmp_path / "store") == before
    write_store(collection, ArraySource(regions), tmp_path / "store")
    assert contents(tmp_path / "store") == before


def test_a_kill_between_the_two_renames_is_mended(store, tmp_path):
    shutil.copytree(store.folder, tmp_path / ".store.previous")
    assert Store(tmp_path / "store").collection == store.collection


def test_memory_does_not_grow_with_the_features(tmp_path):
    collection = collection_of([["a"]] * 200)
    source = ArraySource(dict.fromkeys(collection.image_ids, Regions(np.ones((36, 2048), np.float32))))
    tracemalloc.start()
    write_store(collection, source, tmp_path / "store")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "store" / "features.npy").stat().st_size / 10


def test_unreadable_images_are_listed_and_skipped(toy, tmp_path, caplog):
    collection, regions = toy
    write_store(collection, ArraySource({key: regions[key] for key in regions if key != "4"}), tmp_path / "store")
    assert "4" not in Store(tmp_path / "store").collection.image_ids
    assert "Skipped 1 unreadable" in caplog.text
    assert list(json.loads((tmp_path / "store" / "store.json").read_text())["skipped"]) == ["4"]
    with pytest.raises(TernError, match="None of the 30"):
        write_store(collection, ArraySource({}), tmp_path / "none")
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (Regions(np.full((2, 16), np.nan), np.zeros((2, 4))), "NaN"),
        (Regions(np.full((2, 16), 1e6), np.zeros((2, 4))), "fp16"),
        (Regions(np.ones((2, 9)), np.zeros((2, 4))), "width 9.*width 16"),
        (Regions(np.ones((2, 16))), "without boxes"),
        (Regions(np.ones((2, 16)), np.zeros((3, 4))), "2 regions but boxes"),
    ],
)
def test_bad_features_name_their_image(broken, message, toy, tmp_path):
    with pytest.raises(TernError, match=f"Image 11 .*{message}"):
        write_store(toy[0], ArraySource(toy[1] | {"11": broken}), tmp_path / "store")


def test_other_folders_and_other_writers_are_left_alone(toy, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(TernError, match="not a tern store"):
        write_store(toy[0], ArraySource(toy[1]), tmp_path)
    with sole_writer(tmp_path / "store"), pytest.raises(TernError, match="Another process"):
        write_store(toy[0], ArraySource(toy[1]), tmp_path / "store")
    assert contents(tmp_path) == {"mine.txt": b"mine"}


@pytest.mark.parametrize("name", ["store.json", "images.jsonl", "counts.npy", "features.npy", "boxes.npy"])
def test_a_damaged_store_is_refused(name, store, tmp_path):
    file = shutil.copytree(store.folder, tmp_path / "store") / name
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(TernError, match="is damaged"):
        Store(file.parent)


def test_a_newer_store_is_refused(store, tmp_path):
    file = shutil.copytree(store.folder, tmp_path / "store") / "store.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 3}))
    with pytest.raises(TernError, match=r"version 3.*Upgrade"):
        Store(file.parent)
