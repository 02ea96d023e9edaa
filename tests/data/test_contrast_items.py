"""Contrast items are read from SugarCrepe's files and from tables, and each keeps its own captions."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageColor

from tern.data.contrast_items import open_dataset_items, open_items
from tern.data.layout import Overrides
from tern.errors import TernError
from tern.io.photos import open_photo


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos/val2017").mkdir(parents=True)
    Path("items").mkdir()
    for name in ("red", "blue"):
        Image.new("RGB", (8, 8), name).save(f"photos/val2017/{name}.png")


def read(source, kind_field=None, **overrides):
    images, items = open_items(Path(source), Overrides(images=Path("photos"), **overrides), kind_field)
    assert all(images.photo(row).is_file() for row in range(len(images)))
    found = [item for item in items if item.is_complete and item.image_id in images.collection.image_ids]
    return [(item.kind, Path(item.image_id).stem, item.right, item.wrong) for item in found]


def item(photo, caption, negative, **more):
    return {"filename": f"{photo}.png", "caption": caption, **more, "negative_caption": negative}


def test_sugarcrepes_keys_number_items_so_they_may_mean_other_photos_in_another_file():
    swaps = {"3": item("red", "a", "b"), "8": item("red", "a", "c"), "9": item("blue", "b", "a")}
    Path("items/swap.json").write_text(json.dumps(swaps))
    Path("items/add.json").write_text(json.dumps({"3": item("blue", "d", "e")}))
    Path("items/pp.json").write_text(json.dumps([{"id": 3} | item("red", "f", "h", caption2="g")]))
    Path("items/README.md").write_text("Not items.")
    assert read("items") == [
        ("add", "blue", ("d",), ("e",)),
        ("pp", "red", ("f", "g"), ("h",)),
        ("swap", "red", ("a",), ("b",)),
        ("swap", "red", ("a",), ("c",)),
        ("swap", "blue", ("b",), ("a",)),
    ]
    assert read("items/add.json") == [("add", "blue", ("d",), ("e",))]


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("image,caption,negative_caption,kind", {}),
        ("Photo,Right,Wrong,Kind", {}),
        ("image_path,true_caption,false_caption,kind", {}),
        ("file,good,bad,type", {"caption_field": "good", "negative_field": "bad", "kind_field": "type"}),
    ],
)
def test_a_table_names_its_kinds_and_they_stay_as_written(header, options):
    Path("items.csv").write_text(f'{header}\nred.png,"a, b",c,1.10\nblue.png,d,e,1.1\n')
    assert read("items.csv", **options) == [("1.10", "red", ("a, b",), ("c",)), ("1.1", "blue", ("d",), ("e",))]


def test_letter_case_makes_no_second_kind():
    Path("items.csv").write_text("image,caption,negative,kind\nred.png,a,b,swap\nred.png,a,c,Swap \n")
    assert [kind for kind, *_ in read("items.csv")] == ["swap", "swap"]
    Path("items/first.csv").write_text("image,caption,negative,kind\nred.png,a,b,swap\n")
    Path("items/second.csv").write_text("image,caption,negative,kind\nred.png,a,c,Swap\n")
    assert [kind for kind, *_ in read("items")] == ["swap", "swap"]


def test_photos_inside_parquet_or_a_data_set_are_found():
    rows = [
        {"image": {"bytes": Path(f"photos/val2017/{name}.png").read_bytes(), "path": "0.png"}, "caption": name}
        | {"negatives": ["x", "y"]}
        for name in ("red", "blue", "red")
    ]
    pq.write_table(pa.Table.from_pylist(rows), "items/packed.parquet")
    for images, items in (open_items(Path("items"), Overrides(), None), open_dataset_items(rows, Overrides(), None)):
        assert [(item.right, item.wrong) for item in items] == [((row["caption"],), ("x", "y")) for row in rows]
        for each in items:
            photo = open_photo(images.photo(images.collection.image_ids.index(each.image_id)))
            assert photo.getpixel((0, 0)) == ImageColor.getrgb(each.right[0])


def test_incomplete_items_and_missing_photos_are_named(caplog):
    Path("items.csv").write_text("image,caption,negative\nred.png,a,b\nred.png,c,\nblue.png,,d\ngone.png,e,f\n")
    assert read("items.csv") == [("items", "red", ("a",), ("b",))]
    assert "or a wrong one (2): items.csv, line 3, items.csv, line 4" in caplog.text
    assert "photo is missing (1): gone.png" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": "image,caption,other\nred.png,a,b\n"}, "which field is the negative.*`negative_field`"),
        ({"a.csv": "image,caption,negative\nred.png,a,\n"}, "holds no complete item"),
        ({"a.csv": "image,caption,negative\n"}, "a.csv holds no item"),
        ({"a.csv": "image,caption,negative,kind\nred.png,a,b,x\nred.png,a,c,\n"}, "line 3: the item's kind is empty"),
        ({"mean.csv": "image,caption,negative\nred.png,a,b\n"}, "Give this kind another name"),
        ({"a.csv": "", "a.json": ""}, "files of the same name"),
        ({"store.json": "{}"}, "is a store"),
        ({}, "holds no table or JSON file"),
    ],
)
def test_what_cannot_be_items_is_refused(files, message):
    for name, text in files.items():
        Path("items", name).write_text(text)
    with pytest.raises(TernError, match=message):
        read("items")


@pytest.mark.parametrize(("name", "count"), [("sugarcrepe", 1411), ("sugarcrepe-pp", 903)])
def test_the_real_sets_are_read_as_json_reads_them(shared, name, count):
    expected = []
    for file in sorted((shared / "data" / name).iterdir()):
        parsed = json.loads(file.read_text())
        for row in parsed.values() if isinstance(parsed, dict) else parsed:
            right = tuple(row[key].strip() for key in ("caption", "caption2") if key in row)
            expected.append((file.stem, f"images/{row['filename']}", right, (row["negative_caption"].strip(),)))
    _, items = open_items(shared / "data" / name, Overrides(images=shared / "data/coco-photos"), None)
    assert [(item.kind, item.image_id, item.right, item.wrong) for item in items] == expected
    assert len(items) == count
