"""What is right for what, from the table to the store."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tern.data.captions import CatalogueTable, load_source, read_captions
from tern.data.layout import Overrides
from tern.data.relation import Relation
from tern.data.store import Store
from tern.errors import TernError
from tern.evaluation.judgements import read_judged_queries


@pytest.fixture
def read(tmp_path):
    def run(text, catalogue=None, id_field=None, **chosen):
        (tmp_path / "pairs.csv").write_text(text, encoding="utf-8")
        (tmp_path / "shop.csv").write_text(catalogue or "", encoding="utf-8")
        table = CatalogueTable(tmp_path / "shop.csv", id_field) if catalogue else None
        overrides = Overrides(**{f"{role}_field": name for role, name in chosen.items()})
        return read_captions(tmp_path / "pairs.csv", overrides, table)

    return run


def weights_of(collection):
    """Each distinct text's row of weights."""
    relation, texts = Relation.of(collection), collection.captions + collection.negatives
    rows = np.flatnonzero(relation.is_first)
    return dict(zip((texts[row] for row in rows), relation.weights(rows).tolist(), strict=True))


def test_captions_that_differ_in_case_space_or_unicode_form_are_one_text(read):
    collection = read("image,caption\na.jpg,Caf\u00e9 noir\nb.jpg,cafe\u0301\u00a0 NOIR\nc.jpg,cafe noir\n")
    assert weights_of(collection) == {"Caf\u00e9 noir": [1, 1, 0], "cafe noir": [0, 0, 1]}
    assert Relation.of(collection, paired=True).weights(np.arange(3)).tolist() == np.eye(3).tolist()


def test_a_group_shares_its_texts_and_keeps_its_photos_without_one(read, caplog):
    rows = "a.jpg,boot,1.1\nb.jpg,,1.1\nc.jpg,hat,1.10\nd.jpg,cap,\ne.jpg,bag,\nf.jpg,,9\n"
    collection = read(f"image,caption,Style No\n{rows}", group="style_no")
    assert weights_of(collection) == {
        "boot": [1, 1, 0, 0, 0],
        "hat": [0, 0, 1, 0, 0],
        "cap": [0, 0, 0, 1, 0],
        "bag": [0, 0, 0, 0, 1],
    }
    assert "images without captions (1): f.jpg" in caplog.text


def test_weights_add_up_and_a_judged_wrong_pair_beats_its_group(read):
    rows = "boot,a.jpg,2,x\nBoot,a.jpg,3,x\nboot,b.jpg,0,x\nshoe,c.jpg,1,x\nshoe,d.jpg,0,y\n"
    collection = read(f"query,image,clicks,sku\n{rows}", weight="clicks", group="sku")
    assert weights_of(collection) == {"boot": [5, 0, 5, 0], "shoe": [1, 1, 1, 0]}
    assert [image.negatives for image in collection.images] == [(), ("boot",), (), ("shoe",)]


@pytest.mark.parametrize(
    ("table", "expected"),
    [("a.jpg;x;2,5\nb.jpg;y;1\n", [2.5, 1]), ("a.jpg;x;TRUE\nb.jpg;y;true\nb.jpg;z;false\n", [1, 1])],
)
def test_weights_as_a_spreadsheet_writes_them(table, expected, read):
    collection = read(f"image;caption;clicks\n{table}", weight="clicks")
    assert [weight for image in collection.images for weight in image.weights] == expected


@pytest.mark.parametrize(
    ("rows", "chosen", "message"),
    [
        ("a.jpg,x,3\nb.jpg,y,n/a", {"weight": "n"}, "The n of 'y' with image b.jpg is empty"),
        ("a.jpg,x,3\na.jpg,y,", {"weight": "n"}, "The n of 'y' with image a.jpg is empty"),
        ("a.jpg,x,-1", {"weight": "n"}, "is -1"),
        ("a.jpg,x,0", {"weight": "n"}, "Every value of n is 0"),
        ("a.jpg,x,1", {"weight": "clicks"}, "no field 'clicks' .* other fields are n"),
        ("a.jpg,x,1\na.jpg,y,2", {"group": "n"}, "a.jpg has several values of n: 1, 2"),
        ("a.jpg,x,1", {"negative": "wrong"}, "no record has 'wrong'"),
    ],
)
def test_bad_roles_are_refused(rows, chosen, message, read):
    with pytest.raises(TernError, match=message):
        read(f"image,caption,n\n{rows}\n", **chosen)


def test_a_field_of_wrong_captions_is_no_caption(read):
    collection = read('image,caption,caption2\na.jpg,dog,"[""cat"", ""cow""]"\nb.jpg,cat,\n', negative="caption2")
    assert weights_of(collection) == {"dog": [1, 0], "cat": [0, 1], "cow": [0, 0]}
    assert collection.images[0].negatives == ("cat", "cow")


LOG = "id,query,product_id,clicks\n1,boot,007,4\n2,boot,7,0\n3,hat,7,1\n4,hat,gone,1\n"


def test_a_catalogue_gives_the_photos_and_fields_and_keeps_those_without_a_text(read, caplog):
    collection = read(LOG, "sku,image,price\n7,h.jpg,5\n007,b.jpg,9.5\n8,x.jpg,1\n", weight="clicks")
    assert [(image.id, image.file, image.fields["price"]) for image in collection.images] == [
        ("7", "h.jpg", 5),
        ("007", "b.jpg", 9.5),
        ("8", "x.jpg", 1),
    ]
    assert weights_of(collection) == {"hat": [1, 0, 0], "boot": [0, 4, 0]}
    assert "ids that the catalogue lacks (1): gone" in caplog.text


@pytest.mark.parametrize(
    "catalogue",
    ["sku,image\n007,a.jpg\n007,b.jpg\n7,c.jpg\n", "sku,image_1,image_2\n007,a.jpg,b.jpg\n7,c.jpg,\n"],
)
def test_all_photos_of_a_product_get_its_texts(catalogue, read):
    collection = read(LOG, catalogue, weight="clicks")
    assert [(image.id, image.group) for image in collection.images] == [
        ("a.jpg", "007"),
        ("b.jpg", "007"),
        ("c.jpg", "7"),
    ]
    assert weights_of(collection) == {"boot": [4, 4, 0], "hat": [0, 0, 1]}


def test_judgements_name_all_photos_of_a_product_also_where_one_is_shared_or_named_for_it(read, tmp_path):
    collection = read(LOG, "sku,image\n7,7.jpg\n7,7_2.jpg\n007,none.jpg\n8,none.jpg\n")
    (tmp_path / "j.csv").write_text("query,sku,grade\nx,7,2\ny,8,1\n")
    assert read_judged_queries(tmp_path / "j.csv", None, collection).relation.weights([0, 1]).tolist() == [
        [2, 2, 0],
        [0, 0, 1],
    ]


def test_a_catalogue_whose_ids_are_in_doubt_is_refused(read):
    catalogue = "id,sku,image\n1,7,a.jpg\n7,8,b.jpg\n"
    with pytest.raises(TernError, match=r"cannot tell which field holds the ids.*`id_field`"):
        read(LOG, catalogue)
    assert [image.file for image in read(LOG, catalogue, "SKU").images if image.captions] == ["a.jpg"]
    with pytest.raises(TernError, match="No pair names an id"):
        read(LOG, "sku,image\n1,a.jpg\n")


def test_photos_without_a_text_or_split_are_in_both_galleries(read):
    log = "query,sku,split\nboot,1,train\nhat,2,val\ncap,3,test\n"
    collection = read(log, "sku,image\n1,a.jpg\n2,b.jpg\n3,c.jpg\n4,d.jpg\n")
    assert [collection.split(name).image_ids for name in ("train", "val", "test")] == [["1"], ["2", "4"], ["3", "4"]]


RECORDS = [
    {"image": "a.jpg", "caption": "dog", "year": 2011, "clicks": 3, "code": "007"},
    {"image": "a.jpg", "caption": "pup", "year": 2011, "clicks": 1, "code": "007"},
    {"image": "b.jpg", "caption": "cat", "year": 2012, "clicks": 2, "code": "x"},
]


@pytest.mark.parametrize("name", ["r.csv", "r.jsonl", "r.parquet", "coco.json"])
def test_other_columns_stay_with_the_image_or_with_the_caption_and_reach_the_store(name, tern, siglip, tmp_path):
    file = tmp_path / name
    if name == "r.csv":
        file.write_text("\n".join(",".join(map(str, row)) for row in [RECORDS[0], *map(dict.values, RECORDS)]))
    elif name == "r.jsonl":
        file.write_text("\n".join(map(json.dumps, RECORDS)))
    elif name == "r.parquet":
        pq.write_table(pa.Table.from_pylist(RECORDS), file)
    else:
        images = [
            {"id": r["image"], "file_name": r["image"], "year": r["year"], "code": r["code"]} for r in RECORDS[1:]
        ]
        notes = [{"image_id": r["image"], "caption": r["caption"], "clicks": r["clicks"]} for r in RECORDS]
        file.write_text(json.dumps({"images": images, "annotations": notes}))
    for photo, colour in (("a.jpg", "red"), ("b.jpg", "blue")):
        Image.new("RGB", (9, 9), colour).save(tmp_path / photo)
    tern("prepare", file, "--extractor", siglip, "--out", tmp_path / "store")
    first, second = Store(tmp_path / "store", weight_field="clicks").collection.images
    assert (first.fields, first.caption_fields) == ({"year": 2011, "code": "007"}, ({"clicks": 3}, {"clicks": 1}))
    assert (first.weights, second.weights) == ((3, 1), (2,))
    tern("index", tmp_path / "store", "--model", siglip, "--out", tmp_path / "index")
    hits = json.loads(tern("search", tmp_path / "index", "dog", "--where", "year>2011", "--json").out)
    assert [hit["fields"] for hit in hits] == [{"year": 2012, "code": "x"}]


def test_a_column_that_is_not_text_does_not_stop_the_reading(tmp_path):
    (file := tmp_path / "r.jsonl").write_text(
        '{"image": "a.jpg", "caption": "dog", "exif": "a\\u0000", "vector": [0' + ", 1" * 99 + "]}"
    )
    assert load_source(file).collection.images[0].fields == {"exif": "a\ufffd"}
