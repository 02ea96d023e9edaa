"""`detect` and `read`: what a Layout says, that reading follows it and nothing else, and that reading is lazy."""

import dataclasses
import gc
import json
import pickle
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tern.data.layout import Contents, Overrides, detect, read
from tern.errors import TernError
from tests.data.captions.test_shards import grey, write_tar

CASES = Path(__file__).with_name("cases")
READABLE = [case for case in sorted(CASES.iterdir()) if "images" in json.loads((case / "expected.json").read_bytes())]


def pairs(records):
    return [(record.image_id, *record.captions) for record in records]


def assert_every_read_agrees(layout):
    """The first read takes what detection parsed. Later ones, and those of a copy, go back to the files."""
    skipped, skipped_again = {}, {}
    records = list(read(layout, skipped))
    assert records and not layout.read_ahead
    assert list(read(layout, skipped_again)) == records and skipped_again == skipped
    assert list(read(pickle.loads(pickle.dumps(layout)))) == records


def test_a_layout_prints_what_was_detected(tmp_path):
    (tmp_path / "pics").mkdir()
    (tmp_path / "pics/a.jpg").touch()
    (tmp_path / "shop.csv").write_text("Stock\n\nBild;Text;Set\na.jpg;Café;train\n", encoding="utf-8")
    layout = detect(tmp_path / "shop.csv")
    assert str(layout).splitlines() == [
        f"source   {tmp_path / 'shop.csv'}",
        "layout   a table",
        "dialect  utf-8; separated by ';'; header in line 3",
        "fields   photo from Bild; caption from Text; `split_field='Set'` would give splits",
        f"photos   {tmp_path / 'pics'}",
        "kept     Set (text)",
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        layout.photos = None


def test_a_refusal_leaves_the_garbage_collector_on(tmp_path):
    with pytest.raises(TernError, match="Found no captions"):
        detect(tmp_path)
    assert gc.isenabled()


def test_overrides_take_the_place_of_guesses(tmp_path):
    (tmp_path / "a.csv").write_text("image,caption,title,fold\na.jpg,A dog,Rex,dev\n")
    assert pairs(read(detect(tmp_path))) == [("a.jpg", "A dog")]
    layout = detect(tmp_path, Overrides(caption_field="title", split_field="fold", images=CASES))
    (record,) = read(layout)
    assert (record.captions, record.split, layout.photos.folder) == (("Rex",), "val", CASES)


def test_reading_follows_the_layout_and_does_not_look_again(tmp_path):
    file = tmp_path / "a.csv"
    file.write_text("image;caption\na.jpg;A dog\n")
    layout = dataclasses.replace(detect(file))  # without what detection parsed
    file.write_text("image;caption\nA cat;b.jpg\n")
    assert pairs(read(layout)) == [("A cat", "b.jpg")]
    file.write_text("image,caption\nb.jpg,A cat\n")
    with pytest.raises(TernError, match="line 1: expected 2 fields but found 1"):
        list(read(layout))


@pytest.mark.parametrize("case", READABLE, ids=lambda case: case.name)
@pytest.mark.parametrize("contents", [Contents.CAPTIONED_PHOTOS, Contents.CATALOGUE])
def test_every_read_of_a_case_gives_the_same_records(case, contents):
    expected = json.loads((case / "expected.json").read_bytes())
    options = expected.get("options", [])
    given = dict(zip(options[::2], options[1::2], strict=True))
    overrides = Overrides(
        contents=contents, image_field=given.get("--image-field"), caption_field=given.get("--caption-field")
    )
    assert_every_read_agrees(detect(case / "data" / expected["source"], overrides))


@pytest.mark.parametrize("name", ["captions_val2014.json", "dataset.json", "."])
def test_every_read_of_a_research_set_gives_the_same_records(name, tmp_path):
    images = [{"id": 1, "file_name": "a.jpg", "license": 3}]
    coco = {"images": images, "annotations": [{"id": 5, "image_id": 1, "caption": "A dog"}]}
    (tmp_path / "captions_val2014.json").write_text(json.dumps(coco))
    np.save(tmp_path / "coco_test_ids.npy", np.array([5]))
    karpathy = {"images": [{"cocoid": 1, "filename": "a.jpg", "split": "test", "sentences": [{"raw": "A dog"}]}]}
    (tmp_path / "dataset.json").write_text(json.dumps(karpathy))
    layout = detect(tmp_path / name)
    assert_every_read_agrees(layout)
    assert [pair for pair in pairs(read(layout)) if len(pair) > 1] == [("1", "A dog")]


@pytest.mark.parametrize("suffix", ["tar", "parquet"])
def test_shards_are_detected_from_a_sample_and_read_one_at_a_time(suffix, tmp_path):
    for shard in range(2):
        file = tmp_path / f"{shard}.{suffix}"
        if suffix == "tar":
            write_tar(file, {f"{shard}.png": grey(shard), f"{shard}.txt": f"grey {shard}"})
        else:
            row = {"image": {"bytes": grey(shard), "path": f"{shard}.png"}, "caption": f"grey {shard}"}
            pq.write_table(pa.Table.from_pylist([row]), file)
    layout = detect(tmp_path, Overrides(sample_size=1))
    assert pairs(read(layout)) == [("0.png", "grey 0"), ("1.png", "grey 1")]
    file.write_bytes(b"torn")
    records = read(layout)
    assert pairs(islice(records, 1)) == [("0.png", "grey 0")]
    with pytest.raises(TernError, match=rf"1\.{suffix} is damaged"):
        next(records)
    if suffix == "tar":  # of Parquet files, detection reads each one's schema
        assert detect(tmp_path, Overrides(sample_size=1)) == layout


def test_an_empty_caption_in_a_token_file_is_reported_by_its_line(tmp_path):
    (tmp_path / "a.token").write_text("a.jpg#0\tA\na.jpg#1\tB\na.jpg#2\t\na.jpg#3\t\na.jpg#4\tC\n")
    records = list(read(detect(tmp_path)))
    assert [(record.where.rpartition(", ")[2], record.captions) for record in records] == [
        ("lines 1 to 2", ("A", "B")),
        ("line 3", ("",)),
        ("line 4", ("",)),
        ("line 5", ("C",)),
    ]
