"""What a folder holds: each photo once, with its vector and typed fields, for other programs and for tern."""

import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tern as library
from tern.data.catalogue import read_catalogue
from tern.errors import TernError
from tern.export.sources import open_encoded
from tests.export.folder.shards import captions_of, png, rows_of, write_shard, write_shards
from tests.export.runs import fused_model, save_run, scene_store

TABLE = [
    {"ID": 7, "Vector": "x", "size": {"eu": 38}, "Brand": "A", "brand": "a", "_rowid": 1, "price": 9.5, "new": True}
    | {"tags": ["red", "é"], "day": "2024-05-31", "at": "2024-05-31T12:30:00", "zoned": "2024-05-31T23:30:00-02:00"},
    {"price": 12, "tags": "blue", "at": "2024-06-01", "sizes": [1, 2], "caption": "a red dog"},
    {},
]


@pytest.fixture
def table():
    for number in range(len(TABLE)):
        Path(f"{number}.png").write_bytes(png(number))
    Path("shop.jsonl").write_text(
        "".join(json.dumps({"image": f"{n}.png"} | row) + "\n" for n, row in enumerate(TABLE))
    )
    return Path("shop.jsonl")


def items_of(source):
    """All that is known of each image and caption, and its vector."""
    source = open_encoded(Path(source))
    batches = [*source.images, *source.captions]
    return {
        item.id: (source.path(item), item.fields, item.text, item.image, pytest.approx(vector, abs=2e-3))
        for entries in batches
        for item, vector in zip(entries.items, entries.encoding.vectors.tolist(), strict=True)
    }


def assert_same_items(found, expected):
    assert {key: (*rest, vector.expected) for key, (*rest, vector) in items_of(found).items()} == items_of(expected)


def test_a_folder_of_photos_gives_the_models_vectors(export, siglip):
    Path("photos/b").mkdir(parents=True)
    names = [f"b/{number:03}.png" for number in range(70)]
    for number, name in enumerate(names):
        Path("photos", name).write_bytes(png(number))
    Path("photos/torn.png").write_bytes(png(0)[:40])
    log = export("photos")
    assert "out holds 70 images and 0 captions, in 2 parts" in log
    assert "Skipped 1 photo" in log
    (skipped,) = Path("out/_skipped").iterdir()
    assert json.loads(skipped.read_text())["id"] == "torn.png"
    rows = rows_of("out")
    assert [(row["id"], row["file"], row["folder"], row["width"]) for row in rows] == [(n, n, "b", 4) for n in names]
    expected = library.load(siglip).encode_images([Path("photos", name) for name in names]).vectors
    np.testing.assert_allclose([row["vector"] for row in rows], expected, atol=1e-5)
    assert not list(Path("out").glob(".*"))


def test_duckdb_reads_typed_columns(table, export):
    duckdb = pytest.importorskip("duckdb")
    export(table)
    for source in ("'out/*.parquet'", "read_parquet('out')"):
        types = {name: kind for name, kind, *_ in duckdb.sql(f"DESCRIBE FROM {source}").fetchall()}
        assert types.pop("vector").startswith("FLOAT[")
        assert types == dict.fromkeys(["id", "file", "photo_hash", "field_Vector", "Brand", "brand_2"], "VARCHAR") | {
            "field_ID": "BIGINT",
            "size_eu": "BIGINT",
            "field_rowid": "BIGINT",
            "price": "DOUBLE",
            "new": "BOOLEAN",
            "tags": "VARCHAR[]",
            "sizes": "BIGINT[]",
            "day": "DATE",
            "at": "TIMESTAMP",
            "at_iso": "VARCHAR",
            "zoned": "TIMESTAMP WITH TIME ZONE",
            "zoned_iso": "VARCHAR",
        }
    query = """SELECT id, day, epoch(zoned) FROM 'out/*.parquet' WHERE price < 10 AND 'é' IN tags AND "at" > day"""
    moment = datetime.datetime(2024, 6, 1, 1, 30, tzinfo=datetime.UTC).timestamp()
    assert duckdb.sql(query).fetchall() == [("0.png", datetime.date(2024, 5, 31), moment)]
    captions = duckdb.sql("SELECT image_id, text, price FROM read_parquet('out/_captions/*.pq')").fetchall()
    assert captions == [("1.png", "a red dog", 12)]


@pytest.mark.slow
def test_lancedb_searches_the_folder_as_it_is(table, export):
    lancedb = pytest.importorskip("lancedb")
    import pyarrow.dataset

    export(table)
    loaded = lancedb.connect("lance").create_table("photos", pyarrow.dataset.dataset("out"))
    vector = rows_of("out")[0]["vector"]
    assert loaded.search(vector).limit(1).to_list()[0]["id"] == "0.png"
    assert [hit["id"] for hit in loaded.search(vector).where("price > 10").to_list()] == ["1.png"]


def test_an_index_of_the_folder_is_that_of_the_table(table, export, tern, siglip):
    export(table)
    tern("index", table, "--model", siglip, "--out", "direct")
    tern("index", "out", "--out", "index", "--text-field", "tags")
    assert_same_items("out", "direct")
    assert_same_items("index", "direct")
    source = open_encoded(Path("out"))
    assert source.field_kinds == open_encoded(Path("direct")).field_kinds
    assert (source.list_fields, source.model, source.widths) == ({"tags", "sizes"}, None, [16])
    assert [hit.id for hit in library.Index.open("index").search("a dog", where=["zoned=2024-05-31"])] == ["0.png"]
    assert "Kept 3 unchanged" in tern("index", "out", "--out", "index").err

    tern("export", "index", "--out", "again/")
    tern("export", "again", "--out", "one.parquet")
    tern("index", "one.parquet", "--out", "last")
    assert_same_items("last", "direct")


def test_the_folder_moves_with_its_photos_and_model(siglip, tern):
    write_shards(Path("old/shards"), [0], 3)
    shutil.copytree(siglip, "old/model")
    tern("export", "old/shards", "--model", "old/model", "--out", "old/out", "--dimensions", 8)
    Path("old").rename("new")
    tern("index", "new/out", "--out", "index")
    (hit,) = library.Index.open("index").search("a dog", k=1)
    assert hit.path.is_relative_to(Path("new/shards").resolve())
    Path("new/model").rename("elsewhere")
    assert "is not there. Give it with --model" in tern("index", "new/out", "--out", "other", status=1).err


def test_a_teran_folder_keeps_what_rescoring_needs(siglip, tern, tmp_path):
    store = scene_store(tmp_path, siglip, 6)
    run = save_run(Path("run"), fused_model(store))
    tern("index", "scenes", "--model", run, "--out", "direct", "--images", "scenes")
    expected = library.Index.open("direct").search("a red boat", k=6)
    for number, source in enumerate(("scenes", store.folder)):
        table_options = ["--images", "scenes"] if source == "scenes" else []
        tern("export", source, "--model", run, "--out", f"out{number}/", *table_options)
        tern("index", f"out{number}", "--out", f"index{number}")
        found = library.Index.open(f"index{number}").search("a red boat", k=6)
        assert {hit.id: hit.score for hit in found} == pytest.approx({hit.id: hit.score for hit in expected}, abs=0.01)
        (batch,) = open_encoded(Path(f"out{number}")).images
        assert batch.encoding.boxes.values.shape == (len(batch.encoding.tokens.values), 4)

    assert "only shortlist" in tern("export", "scenes", "--model", run, "--out", "single/", "--no-tokens").err
    assert "tokens" not in pq.read_table("single").column_names
    assert "cannot index" in tern("index", "single", "--out", "index", status=1).err
    with pytest.raises(TernError, match="lacks the regions"):
        open_encoded(Path("single"))


def test_shards_are_typed_and_named_as_when_they_are_read_whole(export, monkeypatch):
    """No shard alone shows the types, and they repeat each other's ids."""
    monkeypatch.setattr("tern.export.folder.repeated_ids._ROWS_PER_BUCKET", 2)
    monkeypatch.setattr("tern.export.folder.listing._SAMPLE_SIZE", 1)
    first = {"sku": "12", "weight": "1.500", "added": "03/04/2024", "cost": "$5", "n": 1, "tags": "a"}
    later = {"sku": "x7", "weight": "2,25", "added": "25/12/2023", "cost": "7 €", "n": 0.5, "tags": ["b", "c"], "z": 1}
    write_shard(Path("shards/0.tar"), {"0": (0, "a dog", first), "1": (1, "a cat", first)})
    write_shard(Path("shards/1.tar"), {"0": (2, "a boat", later), "1": (1, "a red cat", first)})
    write_shard(Path("shards/2.tar"), {"0": (2, "a red boat", later), "2": (b"no photo", "a man", first)})
    log = export("shards")
    assert "1 photo with the id of another photo" in log
    assert "Of 2 photos that an earlier shard has too" in log

    whole = read_catalogue(Path("shards"), None)
    readable = [image for image in whole.collection.images if image.id != "2.png"]
    source = open_encoded(Path("out"))
    items = [item for entries in source.images for item in entries.items]
    assert [(item.id, item.file) for item in items] == [(image.id, image.file) for image in readable]
    assert [item.id for item in items] == ["0.png", "1.png", "1.tar/0/0.png"]
    assert [item.fields for item in items] == [whole.fields[image.id] for image in readable]
    assert items[0].fields == {"sku": "12", "weight": 1500, "added": "2024-04-03", "cost": "$5", "n": 1, "tags": "a"}
    assert len({pq.read_schema(file) for file in Path("out").glob("*.parquet")}) == 1
    captions = captions_of(Path("out"))
    pairs = [(image.id, caption) for image in readable for caption in image.captions]
    assert sorted((row["image_id"], row["text"]) for row in captions) == sorted(pairs)
    assert len({row["id"] for row in captions}) == 5


def test_a_chosen_id_with_two_photos_is_refused_before_any_encoding(export):
    for shard in range(2):
        write_shard(Path(f"shards/{shard}.tar"), {str(shard): (shard, None, {"sku": "a"})})
    assert "The id a is that of 1.tar/0/1.png and of another" in export("shards", "--id-field", "sku", status=1)
    assert not list(Path("out").rglob("image"))


def test_a_nameless_photo_that_continues_in_the_next_shard_is_written_once(export):
    Path("shards").mkdir()
    for shard, seeds in enumerate([[0, 1], [1], [1, 2]]):
        table = pa.table({"image": [png(seed) for seed in seeds], "caption": [f"dog {seed}" for seed in seeds]})
        pq.write_table(table, f"shards/train-{shard}.parquet")
    export("shards")
    whole = read_catalogue(Path("shards"), None).collection
    assert [row["id"] for row in rows_of("out")] == whole.image_ids
    assert len(whole) == 3
    assert sorted(row["image_id"] for row in captions_of(Path("out"))) == [
        whole.image_ids[row] for row in whole.caption_images
    ]


def test_a_nameless_photo_is_written_once_wherever_its_shard_is_cut_for_reading(export, monkeypatch):
    monkeypatch.setattr("tern.export.folder.shards._RECORDS_AT_ONCE", 2)
    seeds = [0, 1, 1, 1, 2, 3, 3]
    table = pa.table({"image": [png(seed) for seed in seeds], "caption": [f"dog {n}" for n in range(len(seeds))]})
    Path("shards").mkdir()
    pq.write_table(table, "shards/train-0.parquet")
    export("shards")
    whole = read_catalogue(Path("shards"), None).collection
    assert len(whole) == 4
    assert [row["id"] for row in rows_of("out")] == whole.image_ids
    captions = {row["id"]: row["text"] for row in captions_of(Path("out"))}
    assert captions == {
        key: text for image in whole.images for key, text in zip(image.caption_ids, image.captions, strict=True)
    }


def test_a_file_that_another_program_has_spoilt_is_refused(table, export, tern):
    """Arrow keeps the export's record in a table whose rows or columns are changed."""
    export(table, "--no-captions")
    tern("export", "out", "--out", "one.parquet")
    rows = pq.read_table("one.parquet")
    for spoilt, message in [(rows.take([0, 1, 0]), "repeats 0.png"), (rows.drop_columns("price"), "lacks price")]:
        pq.write_table(spoilt, "one.parquet")
        assert message in tern("index", "one.parquet", "--out", "index", status=1).err


def test_a_split_can_be_chosen_and_captions_left_out(export):
    write_shard(Path("shards/train-0.tar"), {"0": (0, "a dog", {})})
    write_shard(Path("shards/test-0.tar"), {"1": (1, "a cat", {})})
    assert "no image in the val split" in export("shards", "--split", "val", status=1)
    assert "1 image and 0 captions" in export("shards", "--split", "test", "--no-captions")
    assert [(row["id"], row["split"]) for row in rows_of("out")] == [("1.png", "test")]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("empty", [], "holds no photos"),
        ("torn", [], "None of the photos could be read"),
        ("shop.jsonl", ["--field", "colour=text"], "There is no field 'colour'"),
        ("shop.jsonl", ["--tokens"], "Leave out --tokens"),
        ("shop.jsonl", ["--weight-field", "price"], "holds no pairs"),
        (".", ["--image-field", "image"], "lies within the data set"),
    ],
)
def test_bad_input_is_refused(source, options, message, table, export):
    Path("empty").mkdir()
    Path("torn").mkdir()
    Path("torn/a.png").write_bytes(png(0)[:40])
    assert message in export(source, *options, status=1)
    assert not Path("out").exists() or source == "torn"


def test_a_strangers_folder_is_left_alone(table, export):
    Path("out").mkdir()
    Path("out/part-0.parquet").write_text("mine")
    assert "is not a tern export" in export(table, status=1)
    assert [file.name for file in Path("out").iterdir()] == ["part-0.parquet"]
