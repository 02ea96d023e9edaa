import datetime
import io
import json
import re
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import Workbook
from PIL import Image, ImageFile

from tern.data.captions import read_captions
from tern.data.catalogue import photo_fields, read_catalogue
from tern.data.layout import Overrides
from tern.errors import TernError
from tern.io.photo_metadata import PHOTO_KINDS
from tern.io.photos import load_photo

CASES = {
    folder: json.loads((folder / "expected.json").read_bytes())
    for folder in sorted(Path(__file__).with_name("cases").iterdir())
}


@pytest.fixture
def read(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in "abc":
        (tmp_path / f"photos/{name}.jpg").touch()

    def read(content, name="shop.csv", **options):
        if content is not None:
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return read_catalogue(tmp_path / name, tmp_path / "photos", **options)

    return read


def png(colour):
    Image.new("RGB", (4, 2), colour).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def test_a_shops_columns_are_typed_fields(read):
    shop = read(
        "sku,image,Title,description,price,new,added,width,split\n"
        "007,a.jpg,Boot,A boot,19.5,TRUE,2024-01-31,30,validation\n"
        "007,b.jpg,NA,,20,false,2024-02-01 10:30,,\n"
        "8,,Hat,A hat,5,true,,,train\n"
    )
    first = {"sku": "007", "Title": "Boot", "description": "A boot", "price": 19.5, "new": True, "added": "2024-01-31"}
    assert shop.fields == {
        "a.jpg": first | {"width": 30, "split": "val"},
        "b.jpg": {"sku": "007", "Title": "NA", "price": 20, "new": False, "added": "2024-02-01T10:30:00"},
    }
    typed = {"price": "number", "width": "number", "new": "boolean", "added": "date"}
    assert shop.kinds == dict.fromkeys(("sku", "Title", "description", "split"), "text") | typed
    assert shop.collection.captions == []
    assert re.search(r"rows that name no photo \(1\).*line 4", str(shop.source))


@pytest.mark.parametrize(
    ("separator", "cells", "kind", "values"),
    [
        (",", ["-1", "2.5e-1"], "number", [-1, 0.25]),
        (",", ["0", str(2**53)], "number", [0, 2**53]),
        *((",", ["1", odd], "text", None) for odd in ("007", "inf", "1e999", "1_0", "+49", "12E3", "٣")),
        *((",", ["1", odd], "text", None) for odd in (str(2**53 + 1), "9" * 5000, "true")),
        (";", ["1,5", "1.200"], "number", [1.5, 1200]),
        ("\t", ["1.234,5", "2"], "number", [1234.5, 2]),
        (";", ["1,5", "2.5"], "text", None),
        (";", ["31.01.2024", "2024/02/01"], "date", ["2024-01-31", "2024-02-01"]),
        (",", ["2024-01-31", "2024-02-30"], "text", None),
        (",", ["01/02/2024", "02/03/2024"], "text", None),
        (",", ["[1, 2]", "[]"], "number", [[1, 2], None]),
        (",", ["['x', 'y']", "z"], "text", [["x", "y"], "z"]),
    ],
)
def test_a_column_has_a_kind_only_if_all_its_values_do(separator, cells, kind, values, read):
    shop = read(f'image{separator}x\na.jpg{separator}"{cells[0]}"\nb.jpg{separator}"{cells[1]}"\n')
    assert (shop.kinds, [fields.get("x") for fields in shop.fields.values()]) == ({"x": kind}, values or cells)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("one.csv", "image\na.jpg\n\nb.jpg\n"),
        ("titled.csv", "Our photos\n\nBild\na.jpg\nb.jpg\n"),
        ("bare.txt", "a.jpg\nb.jpg\n"),
        ("stems.csv", "image\na\nb\n"),
        ("names.json", ["a.jpg", "b.jpg"]),
        ("late.csv", "Stock,\nname,Bild\nHat,\nBoot,a.jpg\nCap,b.jpg\n"),
        ("wrapped.json", {"id": 1, "brands": [{"title": "x"}], "items": [{"photo": "a.jpg"}, {"photo": "b.jpg"}]}),
    ],
)
def test_a_source_needs_only_photos(name, content, read):
    assert [image.file for image in read(content, name).collection.images] == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cell.csv", "sku,images,tags\nX,a.jpg|b.jpg,\"['p', 'q']\"\n"),
        ("numbered.csv", "sku,image 1,image 2,image 3,tags\nX,a.jpg,b.jpg,,\"['p', 'q']\"\n"),
        ("list.json", [{"sku": "X", "images": ["a.jpg", "b.jpg"], "tags": ["p", "q"]}]),
    ],
)
def test_each_photo_of_a_row_gets_its_fields(name, content, read):
    assert read(content, name).fields == {file: {"sku": "X", "tags": ["p", "q"]} for file in ("a.jpg", "b.jpg")}
    with pytest.raises(TernError, match=r"line \d.*X is both a\.jpg and b\.jpg.*group a search's results by 'sku'"):
        read(content, name, id_field="sku")


def test_a_file_of_parallel_lists_gives_each_photo_its_own(read):
    shop = read({"images": ["a.jpg", "b.jpg"], "price": [1, 2]}, "columns.json")
    assert shop.fields == {"a.jpg": {"price": 1}, "b.jpg": {"price": 2}}


def test_rows_that_share_a_photo_lose_nothing(read, caplog):
    table = "sku,image,brand,caption\n1,a,acme,Small\n2,a,acme,\n,b,apex,Lost\n"
    assert read(table).fields["a"] == {"sku": [1, 2], "brand": "acme"}
    assert "differ in sku" in caplog.text and "line 3" in caplog.text
    shop = read(table, id_field="SKU")
    assert shop.fields == {"1": {"sku": 1, "brand": "acme"}, "2": {"sku": 2, "brand": "acme"}}
    assert [(image.file, image.captions) for image in shop.collection.images] == [("a.jpg", ("Small",)), ("a.jpg", ())]
    assert "rows without an id (1)" in str(shop.source)


def test_fields_can_be_chosen(read):
    table = "sku,title,split\na,Boot,50/50\n"
    shop = read(table, image_field="sku", caption_field="title")
    assert (shop.fields, shop.collection.captions) == ({"a": {"sku": "a", "split": "50/50"}}, ["Boot"])
    assert read(table, id_field="sku").collection.images[0].file == "a.jpg"
    with pytest.raises(TernError, match=r"no record has 'ean'\. Its fields are sku, title, split.*`id_field`\.$"):
        read(table, id_field="ean")
    with pytest.raises(TernError, match="line 2: expected 2 fields"):
        read("image,price\na.jpg,1,5\n")


def test_json_keeps_its_own_types(read):
    record = {"zip": "12", "n": 3, "on": True, "day": "2024-01-31", "tokens": 5, "none": None, "empty": []}
    nested = {"size": {"cm": {"w": 1.5}}, "variants": [{"colour": "red"}, {"colour": "blue"}]}
    shop = read([{"image": "a.jpg", **record, **nested}], "shop.json")
    flat = {"size.cm.w": 1.5, "variants.colour": ["red", "blue"]}
    assert shop.fields["a.jpg"] == {"zip": "12", "n": 3, "on": True, "day": "2024-01-31", "tokens": 5} | flat
    assert list(shop.kinds.values()) == ["text", "number", "boolean", "date", "number", "number", "text"]
    with pytest.raises(TernError, match="record 1: the field 'x' holds"):
        read([{"image": "a.jpg", "x": "\ud800"}], "shop.json")


def test_parquet_keeps_its_own_types(tmp_path):
    columns = {"image": [png("red"), png("blue")], "zip": ["12", "13"], "on": [True, None], "group": ["x", "x"]}
    columns |= {"price": pa.array([19.99, None], pa.float32()), "day": [datetime.date(2024, 1, 31), None]}
    pq.write_table(pa.table(columns | {"sizes": [[7.5], []], "vector": [[0.5] * 64] * 2}), tmp_path / "s.parquet")
    shop = read_catalogue(tmp_path / "s.parquet", None, id_field="zip")
    first = {"zip": "12", "on": True, "group": "x", "price": 19.99, "day": "2024-01-31", "sizes": [7.5]}
    assert shop.fields == {"12": first, "13": {"zip": "13", "group": "x"}}
    assert shop.kinds["day"] == "date" and "vectors or bytes (1): vector" in str(shop.source)
    image = shop.collection.images[1]
    header = {"folder": "s.parquet", "size": len(png("blue")), "width": 4, "height": 2}
    assert photo_fields(shop.collection.photo(image), image.file) == header
    with pytest.raises(TernError, match="row 2: image x is both"):
        read_catalogue(tmp_path / "s.parquet", None, id_field="group")


def test_a_workbook_is_read_from_the_sheet_with_photos(read, tmp_path):
    book = Workbook()
    book.active.append(["exported", "today"])
    sheet = book.create_sheet()
    for row in (["photo", "price", "day", "on"], ["a.jpg", 2.5, datetime.date(2024, 1, 31), False]):
        sheet.append(row)
    book.save(tmp_path / "shop.xlsx")
    assert read(None, "shop.xlsx").fields == {"a.jpg": {"price": 2.5, "day": "2024-01-31", "on": False}}


def test_coco_and_karpathy_keep_their_captions_and_give_fields(read):
    images = [{"id": 1, "file_name": "a.jpg", "code": "x"}, {"id": 2, "file_name": "b.jpg", "code": "y"}]
    coco = {"images": images, "annotations": [{"id": 5, "image_id": 2, "caption": "A dog"}]}
    assert read(coco, "coco.json").fields == {"1": {"code": "x"}, "2": {"code": "y"}}
    renamed = read(coco, "coco.json", id_field="code").collection.images
    assert [(image.id, image.captions) for image in renamed] == [("x", ()), ("y", ("A dog",))]
    assert len(read(coco | {"annotations": [{"image_id": 1, "bbox": []}]}, "instances.json").collection) == 2
    image = {"imgid": 0, "filename": "a.jpg", "split": "restval", "sentids": [1], "sentences": [{"raw": "A cat"}]}
    karpathy = read({"images": [image]}, "dataset.json")
    assert (karpathy.fields, karpathy.collection.captions) == ({"0": {"split": "train"}}, ["A cat"])


@pytest.mark.parametrize("packed", [False, True])
def test_the_json_beside_a_photo_gives_its_fields(packed, tmp_path):
    files = {"a.png": png("red"), "a.txt": b"A boot", "a.json": b'{"photo_id": "p", "n": 2}', "b.png": png("blue")}
    (source := tmp_path / "set").mkdir()
    for name, data in files.items():
        (source / name).write_bytes(data)
    if packed:
        with tarfile.open(source := tmp_path / "set.tar", "w") as archive:
            for name in files:
                archive.add(tmp_path / "set" / name, name)
    shop = read_catalogue(source, None)
    assert (shop.fields, shop.collection.captions) == ({"a.png": {"photo_id": "p", "n": 2}, "b.png": {}}, ["A boot"])
    assert read_catalogue(source, None, id_field="photo_id").collection.image_ids == ["p"]


def test_a_folder_of_photos_is_a_catalogue(read):
    assert read(None, "photos").fields == {"a.jpg": {}, "b.jpg": {}, "c.jpg": {}}


@pytest.mark.parametrize("case", [case for case in CASES if "images" in CASES[case]], ids=lambda case: case.name)
def test_ids_and_photos_are_those_of_prepare(case):
    source, options = case / "data" / CASES[case]["source"], CASES[case].get("options", [])
    given = dict(zip(options[::2], options[1::2], strict=True))
    image, caption = given.get("--image-field"), given.get("--caption-field")
    prepared = read_captions(source, Overrides(image_field=image, caption_field=caption))
    found = read_catalogue(source, None, image_field=image, caption_field=caption).collection
    assert {image.id: found.photo(image) for image in found.images}.items() >= {
        image.id: prepared.photo(image) for image in prepared.images
    }.items()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "heic", "avif"])
def test_a_photo_gives_its_own_fields_without_being_decoded(suffix, tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[0x0112], exif[0x0132], exif[0x8769] = 6, "2025:05:05 05:05:05", {0x9003: "2021:03:04 05:06:07"}
    Image.new("RGB", (32, 16)).save(file := tmp_path / f"a.{suffix}", exif=exif.tobytes())
    Image.new("RGB", (32, 16)).save(bare := tmp_path / f"b.{suffix}")
    width, height = load_photo(file).size
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    fields = photo_fields(file, "x/y/a")
    size = file.stat().st_size
    assert fields == {"folder": "x/y", "size": size, "width": width, "height": height, "taken": "2021-03-04T05:06:07"}
    assert fields.keys() == PHOTO_KINDS.keys()
    assert photo_fields(bare, "b") == {"folder": ".", "size": bare.stat().st_size, "width": 32, "height": 16}


def test_a_photo_gives_only_the_fields_that_it_has(tmp_path):
    exif = Image.Exif()
    exif[0x0132] = "0000:00:00 00:00:00"
    Image.new("RGB", (4, 4)).save(file := tmp_path / "a.jpg", exif=exif)
    assert photo_fields(file, "a.jpg").keys() == {"folder", "size", "width", "height"}
    file.write_bytes(b"abc")
    assert photo_fields(file, "a.jpg") == {"folder": ".", "size": 3}
    assert photo_fields(tmp_path / "gone.jpg", "gone.jpg") == {"folder": "."}
