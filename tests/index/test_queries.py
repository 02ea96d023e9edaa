"""Fields, filters, groups, and queries of several parts."""

import json
import shutil
from itertools import islice

import numpy as np
import pytest
from PIL import Image

import tern as library
from tern.index.grouping import best_of_each_group
from tern.index.items import Item
from tern.index.ranking import ScoredItem
from tests.index.conftest import FILTERS


def ids(hits):
    return [hit.id for hit in hits]


def test_a_tables_columns_become_typed_fields(shop):
    assert shop.get("0003.jpg").fields == {
        "sku": "B",
        "brand": "apex",
        "price": 50,
        "added": "2024-02-29",
        "in_stock": True,
    }
    fields = {field.name: (field.kind, field.low, field.high) for field in shop.fields}
    assert fields["price"] == ("number", -3, 100)
    assert fields["added"] == ("date", "2023-12-31", "2025-01-01")


def test_a_filter_keeps_what_matches_in_the_same_order(shop):
    ranking = ids(shop.search("red boat", 99))
    for where, numbers in FILTERS:
        expected = [name for name in ranking if name[3] in numbers]
        assert ids(shop.search("red boat", 99, where=where)) == expected, where
        assert ids(shop.search("red boat", 2, where=where)) == expected[:2], where


def test_groups_offsets_and_thresholds(shop, tern, tmp_path):
    hits, firsts = shop.search("red boat", 99), {}
    for hit in hits:
        firsts.setdefault(hit.fields.get("sku", hit.id), hit.id)
    assert len(firsts) == 5
    assert ids(shop.search("red boat", 99, group_by="sku")) == [*firsts.values()]
    assert ids(shop.search("red boat", 2, offset=3)) == ids(hits[3:5])
    assert ids(shop.search("red boat", min_score=hits[2].score)) == ids(hits[:3])
    options = ["--group-by", "sku", "--offset", 1, "-k", 2, "--where", "price>-9", "--json"]
    printed = json.loads(tern("search", tmp_path / "index", "red boat", *options).out)
    assert [hit["id"] for hit in printed] == [name for name in firsts.values() if name != "0006.jpg"][1:3]
    assert printed[0]["fields"] == shop.get(printed[0]["id"]).fields


def test_a_folders_photos_have_their_folder_size_and_date(photos, siglip, tmp_path):
    (photos / "trip").mkdir()
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0x9003] = "2021:07:04 10:30:00"
    Image.new("RGB", (30, 20)).save(file := photos / "trip" / "a.jpg", exif=exif)
    (hit,) = library.Index.build(photos, tmp_path / "index", model=siglip).search("boat", where="taken=2021-07")
    size = {"size": file.stat().st_size, "width": 30, "height": 20}
    assert hit.fields == {"folder": "trip", "taken": "2021-07-04T10:30:00"} | size


def test_a_photo_is_the_same_query_in_any_form(shop, photos, tern, tmp_path):
    photo = photos / "0009.jpg"
    expected, vector = shop.search(photo), shop.encode([photo]).vectors[0]
    for query in (photo.read_bytes(), Image.open(photo), np.array(Image.open(photo)), vector, 3 * vector.numpy()):
        assert [hit.score for hit in shop.search(query)] == pytest.approx([hit.score for hit in expected], abs=2e-3)
    (tmp_path / "vector.json").write_text(json.dumps(vector.tolist()))
    printed = json.loads(tern("search", tmp_path / "index", "--vector", tmp_path / "vector.json", "--json").out)
    assert [hit["id"] for hit in printed] == ids(expected)


def test_the_parts_of_a_query_count_in_standard_deviations(shop, photos, tern, tmp_path):
    def standard(query):
        scores = np.array([hit.score for hit in sorted(shop.search(query), key=lambda hit: hit.id)])
        return (scores - scores.mean()) / scores.std()

    expected = (standard(photos / "0009.jpg") + standard("red boat") - standard("tree") / 2) / 2
    arguments = ["red boat", "--image", photos / "0009.jpg", "--not", "tree", "--json"]
    hits = json.loads(tern("search", tmp_path / "index", *arguments).out)
    assert [hit["score"] for hit in hits] == pytest.approx(sorted(expected, reverse=True), abs=0.02)
    assert [int(hit["id"][:4]) for hit in hits] == np.argsort(-expected).tolist()


def test_a_bad_query_says_why(shop, photos):
    for query, options, cause in [
        (None, {}, "is empty"),
        (7, {}, "photo"),
        (b"no photo", {}, "photo"),
        (photos / "absent.jpg", {}, "absent.jpg"),
        (np.ones(3), {}, "16 numbers"),
        (np.zeros(16), {}, "all zero"),
        ("boat", {"k": "3"}, "k must be"),
        ("boat", {"offset": -1}, "offset must be"),
        ("boat", {"min_score": "high"}, "min_score"),
        ("boat", {"where": "colour=red"}, "no field 'colour'"),
        ("boat", {"where": "price<cheap"}, "holds numbers"),
        ("boat", {"where": "price"}, "Cannot read the condition"),
        ("boat", {"where": 5}, "Cannot read the condition"),
        ("boat", {"group_by": "colour"}, "no field 'colour'"),
        ("boat", {"without": [3]}, "must be a str"),
        (None, {"like": "absent"}, "no image 'absent'"),
    ]:
        with pytest.raises(library.TernError, match=cause):
            shop.search(query, **options)


@pytest.mark.parametrize("group_size", [1, 7, 150])
def test_grouping_finds_the_best_of_each_and_reads_results_in_proportion(group_size):
    random = np.random.default_rng(0)
    groups = np.arange(120 * group_size) // group_size
    scores = random.normal(size=120)[groups] + 0.002 * random.normal(size=len(groups))
    ranking = [
        ScoredItem(Item(str(row), fields={"sku": int(groups[row])} if row % 1000 else {}), scores[row])
        for row in np.argsort(-scores)
    ]
    firsts = {}
    for result in ranking:
        firsts.setdefault(result.item.fields.get("sku", result.item.id), result)
    depths = []

    def top(depth, conditions):
        depths.append(depth)
        excluded = {value for condition in conditions for value in condition.values}
        return list(islice((each for each in ranking if each.item.fields.get("sku") not in excluded), depth))

    assert best_of_each_group(top, 100, [], "sku", "number") == list(firsts.values())[:100]
    assert sum(depths) < 60 * 100


def test_many_copies_of_a_photo_are_one_group(photos, siglip, tmp_path):
    index = library.Index.build(photos, tmp_path / "index", model=siglip)
    index.delete([f"{number:04}.jpg" for number in range(12)])
    for colour, count in (("red", 45), ("blue", 11)):
        index.add([Image.new("RGB", (9, 9), colour)] * count, [f"{colour}-{number}" for number in range(count)])
    assert [len(group) for group in index.duplicates(1)] == [45, 11]


def test_copies_of_a_photo_are_one_group(photos, siglip, tern, tmp_path):
    for name in ("copy.jpg", "other.jpg"):
        shutil.copy(photos / "0001.jpg", photos / name)
    Image.new("RGB", (9, 9), "blue").save(photos / "blue.png")
    Image.new("RGB", (50, 50), "blue").save(photos / "large.png")
    for number in (0, *range(2, 12)):
        (photos / f"{number:04}.jpg").unlink()
    Image.new("RGB", (9, 9), "red").save(photos / "red.png")
    tern("index", photos, "--model", siglip, "--out", tmp_path / "index")
    groups = json.loads(tern("duplicates", tmp_path / "index", "--min-score", 1, "--json").out)
    assert [[hit["id"] for hit in group] for group in groups] == [
        ["0001.jpg", "copy.jpg", "other.jpg"],
        ["blue.png", "large.png"],
    ]
