"""Parquet files and tar shards with the photos inside."""

import io
import json
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tern import Index
from tern.data.captions import read_captions
from tern.data.layout import Overrides
from tern.data.layout.containers import webdataset
from tern.data.store import Store
from tern.errors import TernError
from tern.io import packed
from tern.io.photos import load_photo


def grey(level):
    Image.new("L", (8, 8), level).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


def write_parquet(file, rows, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), file, **options)


def write_tar(file, members):
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w:gz" if file.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            data = content if isinstance(content, bytes) else content.encode()
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def shown(source, image_field=None, caption_field=None):
    """Each image's grey level, captions and split."""
    collection = read_captions(source, Overrides(image_field=image_field, caption_field=caption_field))
    assert len(set(collection.image_ids)) == len(collection)
    return [
        (load_photo(collection.photo(image)).getpixel((0, 0))[0], image.captions, image.split)
        for image in collection.images
    ]


@pytest.mark.parametrize(
    ("row", "chosen"),
    [
        (lambda n, text: {"image": {"bytes": grey(n), "path": f"{n}.png"}, "caption": text}, ()),
        (lambda n, text: {"image": {"bytes": grey(n), "path": None}, "text": text, "vector": [0.5]}, ()),
        (lambda n, text: {"image": {"bytes": grey(n), "path": "image.png"}, "sentences": {"raw": text}}, ()),
        (lambda n, text: {"images": [{"bytes": grey(n), "path": None}], "caption": text}, ()),
        (lambda n, text: {"jpg": grey(n), "txt": text, "id": n}, ()),
        (lambda n, text: {"mask": grey(0), "image": grey(n), "filename": f"{n}.png", "Caption": [text]}, ()),
        (lambda n, text: {"a": grey(0), "b/c": grey(n), "meta": {"say": text}}, ("b/c", "meta.say")),
    ],
)
def test_parquet_with_a_row_for_each_caption(row, chosen, tmp_path):
    write_parquet(tmp_path / "data/train-00000-of-00001-ab12.parquet", [row(1, "A"), row(1, "B"), row(2, "C")])
    write_parquet(tmp_path / "data/validation-00000-of-00001-cd34.parquet", [row(3, "D")])
    assert shown(tmp_path, *chosen) == [(1, ("A", "B"), "train"), (2, ("C",), "train"), (3, ("D",), "val")]


def test_parquet_that_only_names_its_photos(tmp_path):
    (tmp_path / "a.png").write_bytes(grey(7))
    for image in ("a.png", {"bytes": None, "path": "a.png"}):
        write_parquet(tmp_path / "metadata.parquet", [{"image": image, "caption": "A"}])
        assert shown(tmp_path) == [(7, ("A",), None)]


def test_cells_are_found_in_any_order(tmp_path):
    write_parquet(tmp_path / "a.parquet", [{"image": grey(n), "caption": "A"} for n in range(100)], row_group_size=37)
    for row in np.random.default_rng(0).integers(100, size=60):
        assert load_photo(tmp_path / f"a.parquet/image/{row}").getpixel((0, 0))[0] == row
    with pytest.raises(TernError, match="no row 100"):
        load_photo(tmp_path / "a.parquet/image/100")


@pytest.mark.parametrize(("most_bytes", "openings"), [(10**9, 3), (0, 1)])
def test_sequences_keep_their_places_while_memory_allows(most_bytes, openings, tmp_path, monkeypatch):
    write_parquet(tmp_path / "a.parquet", [{"image": grey(n)} for n in range(90)])
    opened, open_parquet = [], packed.open_parquet
    monkeypatch.setattr(packed, "open_parquet", lambda file: opened.append(file) or open_parquet(file))
    monkeypatch.setattr(packed, "_MOST_ARROW_BYTES", most_bytes)
    with closing(packed.ReaderPool()) as readers:
        for row in np.arange(90).reshape(3, 30).T.flat:
            assert readers.read(row // 30, tmp_path / f"a.parquet/image/{row}") == grey(int(row))
    assert len(opened) == openings


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
@pytest.mark.parametrize("key", ["0", "./é/" + "long" * 40])
def test_tar_shards_whose_keys_repeat(suffix, key, tmp_path, caplog):
    write_tar(
        tmp_path / f"train/0.{suffix}", {f"{key}.txt": "A\nB", f"{key}.PNG": grey(1), "._0.png": "", "1.txt": "?"}
    )
    write_tar(
        tmp_path / f"test/0.{suffix}", {f"{key}.PNG": grey(2), f"{key}.json": '{"caption": "C"}', "2.png": grey(3)}
    )
    write_parquet(tmp_path / "train/0.parquet", [{"url": "https://a.example/0.png", "caption": "A"}])
    assert shown(tmp_path) == [(1, ("A", "B"), "train"), (2, ("C",), "test")]
    assert "beside no photo (1)" in caplog.text
    assert "without captions (1): 2.png" in caplog.text


@pytest.mark.parametrize(
    ("order", "is_read_in_parts"),
    [("0p 0t 1t 1p 2p 2t 3p 3t", True), ("0p 1p 2p 3p 0t 1t 2t 3t", False), ("3t 0p 2t 0t 1p 2p 1t 3p", False)],
)
def test_a_huge_tar_is_read_in_parts_that_keep_each_photo_with_its_caption(
    order, is_read_in_parts, tmp_path, monkeypatch
):
    monkeypatch.setattr(webdataset, "_PHOTOS_AT_ONCE", 2)
    members = [(f"{n}.png", grey(int(n))) if kind == "p" else (f"{n}.txt", n) for n, kind in order.split()]
    write_tar(tmp_path / "0.tar", dict(members))
    assert shown(tmp_path) == [(n, (str(n),), None) for n in range(4)]
    assert len(list(webdataset._read_members(tmp_path / "0.tar", "0.tar"))) == (2 if is_read_in_parts else 1)


def test_a_chosen_field_of_a_shards_json(tmp_path):
    write_tar(
        tmp_path / "0.tar", {"0.png": grey(1), "0.txt": "Alt", "0.json": '{"new": {"long": "A"}, "split": "test"}'}
    )
    assert shown(tmp_path / "0.tar", None, "new.long") == [(1, ("A",), "test")]


@pytest.mark.parametrize("length", [0, 100, 1024, 1030, 1536, 2048, 2570])
def test_a_shard_that_is_cut_short_is_refused(length, tmp_path):
    write_tar(tar := tmp_path / "0.tar", {"0.png": grey(1), "0.txt": "A", "1.png": grey(2), "1.txt": "B"})
    write_parquet(table := tmp_path / "0.parquet", [{"image": grey(n), "caption": f"{n}"} for n in range(250)])
    for file in (tar, table):
        file.write_bytes(file.read_bytes()[:length])
        with pytest.raises(TernError, match=f"{file.name} is damaged, cut short"):
            read_captions(file)


def test_a_damaged_sample_is_named_and_skipped(tmp_path, caplog):
    members = {"0.txt": "A", "1.json": '{"caption": ', "2.json": '{"caption": "a\\u0000"}', "3.txt": bytes(range(9))}
    write_tar(tmp_path / "0.tar", members | {f"{n}.png": grey(n) for n in range(4)})
    assert shown(tmp_path / "0.tar") == [(0, ("A",), None)]
    assert "damaged samples (3)" in caplog.text
    assert all(f"0.tar, {name}" in caplog.text for name in ("1.json", "2.png", "3.txt"))
    write_parquet(tmp_path / "0.parquet", [{"image": grey(n), "caption": text} for n, text in enumerate(["a\0", "B"])])
    assert shown(tmp_path / "0.parquet") == [(1, ("B",), None)]
    assert "0.parquet, row 1: the caption holds" in caplog.text


def test_a_rewritten_shard_does_not_show_another_photo(tmp_path):
    write_tar(tmp_path / "0.tar", {"0.png": grey(1), "0.txt": "A"})
    collection = read_captions(tmp_path)
    write_tar(tmp_path / "0.tar", {"1.png": grey(2), "0.png": grey(1)})
    with pytest.raises(TernError, match=r"0\.png is no longer at byte 0"):
        load_photo(collection.photo(collection.images[0]))


def test_two_data_sets_in_one_folder_are_not_mixed(tmp_path):
    for language in ("en", "fr"):
        write_parquet(tmp_path / language / "train-0.parquet", [{"image": grey(1), "caption": language}])
    with pytest.raises(TernError, match=r"several data sets: en, fr\. Give"):
        read_captions(tmp_path)


def test_all_containers_give_one_store_and_their_photos_are_served(tern, siglip, tmp_path):
    from fastapi.testclient import TestClient

    from tern.web.app import create_app

    photos = {f"{level}.png": grey(level) for level in (40, 90, 200)}
    files = photos | {name.replace("png", "txt"): f"grey {name}".encode() for name in photos}
    (tmp_path / "folder").mkdir()
    for name, data in files.items():
        (tmp_path / "folder" / name).write_bytes(data)
    write_tar(tmp_path / "tar/0.tar", dict(sorted(files.items())))
    rows = [{"image": {"bytes": photos[name], "path": name}, "caption": f"grey {name}"} for name in sorted(photos)]
    write_parquet(tmp_path / "parquet/0.parquet", rows)
    digests = set()
    for kind in ("folder", "tar", "parquet"):
        store, index = tmp_path / f"{kind}-store", tmp_path / f"{kind}-index"
        tern("prepare", tmp_path / kind, "--extractor", siglip, "--out", store)
        digests.add((Store(store).collection.digest, Store(store).features_digest()))
        tern("index", store, "--model", siglip, "--out", index)
        (hit,) = (hit for hit in json.loads(tern("search", index, "a", "--json").out) if hit["id"] == "90.png")
        assert json.loads(tern("search", index, "--image", hit["path"], "--json").out)[0]["id"] == "90.png"
        served = TestClient(create_app(index)).get("/api/photo", params={"id": "90.png"})
        assert Image.open(io.BytesIO(served.content)).getpixel((0, 0)) == (90, 90, 90)
    assert len(digests) == 1


def test_what_save_to_disk_writes_is_read_without_its_leftovers(tmp_path):
    datasets = pytest.importorskip("datasets")

    def data_set(levels):
        rows = [{"image": {"bytes": grey(level), "path": None}, "text": f"grey {level}"} for level in levels]
        rows = [row | {"embedding": [0.5] * 64} for row in rows]
        return datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())

    datasets.DatasetDict(train=data_set([0, 10]), test=data_set([20])).save_to_disk(tmp_path)
    data_set([30, 40, 50]).save_to_disk(tmp_path / "train", num_shards=2)
    datasets.load_from_disk(tmp_path / "test").map(lambda row: {"text": "changed"})
    collection = read_captions(tmp_path)
    found = [
        (image.split, *image.captions, load_photo(collection.photo(image)).getpixel((0, 0))[0])
        for image in collection.images
    ]
    assert found == [*[("train", f"grey {level}", level) for level in (30, 40, 50)], ("test", "grey 20", 20)]
    assert not collection.kinds

    shard = tmp_path / "train/data-00001-of-00002.arrow"
    shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(TernError, match=r"00002\.arrow is damaged, cut short"):
        read_captions(tmp_path)
    shard.unlink()
    with pytest.raises(TernError, match=r"00002\.arrow is missing"):
        read_captions(tmp_path)


def test_a_feather_file_with_lists_of_named_photos(tmp_path):
    photos = [{"bytes": grey(level), "path": f"{level}.png"} for level in (10, 20)]
    pyarrow.feather.write_feather(pa.table({"images": [photos], "caption": ["Two"]}), tmp_path / "data.feather")
    collection = read_captions(tmp_path / "data.feather")
    assert (collection.image_ids, collection.captions) == (["10.png", "20.png"], ["Two", "Two"])
    assert load_photo(collection.photo(collection.images[1])).getpixel((0, 0)) == (20, 20, 20)


def test_a_folder_of_arrow_files_is_indexed(siglip, tmp_path):
    index = Index.build(Path(__file__).parents[1] / "cases/saved-to-disk/data", tmp_path / "index", model=siglip)
    assert sorted(hit.fields["split"] for hit in index.search("a boat")) == ["train", "train", "val", "val"]
