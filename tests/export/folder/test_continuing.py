"""An export that is stopped, run again, run on more ranks, or run after its source or model has changed."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from tern.errors import TernError
from tern.export.folder import encoding
from tern.export.folder.draft import FolderDraft, PartWriter
from tern.export.sources import open_encoded
from tern.io.photo_workers import fetch
from tests.export.folder.shards import captions_of, png, rows_of, write_shard, write_shards
from tests.support import finish, save_dual_encoder, start


class Killed(BaseException):
    pass


@pytest.fixture
def shards():
    write_shards(Path("shards"), range(4), 5)
    return Path("shards")


@pytest.fixture
def kill(export, monkeypatch):
    """Exports a source until `owner`'s function `name` has been called `calls` times."""

    def run(source, owner, name, calls, *options):
        function, allowed = getattr(owner, name), iter(range(calls))

        def limited(*arguments, **keywords):
            if next(allowed, None) is None:
                raise Killed
            return function(*arguments, **keywords)

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(owner, name, limited)
            export(source, *options)

    return run


def ids_of(folder):
    return [row["id"] for row in rows_of(folder)]


def first_ids(count):
    return [f"{number:05}.png" for number in range(count)]


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("part-*")}


def test_an_unfinished_folder_shows_no_rows_is_refused_and_continues(shards, export, kill, tern):
    kill(shards, PartWriter, "commit", 3)
    assert not list(Path("out").rglob("*.parquet"))
    assert "is not finished" in tern("index", "out", "--out", "index", status=1).err
    assert "is not finished" in tern("export", "out", "--out", "v.npz", status=1).err
    log = export(shards)
    assert "15 of 20 photos are encoded already" in log
    assert "Encoding 5 photos" in log
    assert ids_of("out") == first_ids(20)
    before = contents("out")
    assert "Encoding" not in export(shards)
    assert contents("out") == before


def test_a_kill_at_any_step_of_publishing_loses_and_doubles_nothing(shards, export, kill):
    export(shards)
    shutil.copytree("out", "old")
    write_shard(shards / "003.tar", {"00015": (99, "a cat", {"price": 1})})
    for renames in range(4, 8):  # after four shards' summaries come the manifest, a part's two files, and the manifest
        shutil.rmtree("out")
        shutil.copytree("old", "out")
        kill(shards, Path, "replace", renames, "--replace")
        if json.loads(Path("out/_embeddings.json").read_text())["finished"]:
            assert contents("out").keys() == {Path("out", *file.parts[1:]) for file in contents("old")}
        assert "Encoding" not in export(shards, "--replace")
        assert ids_of("out") == first_ids(16)
        assert len(captions_of(Path("out"))) == 16


def test_parts_of_another_size_still_count(export, kill, monkeypatch):
    write_shards(Path("shards"), range(2), 8)
    monkeypatch.setattr("tern.export.folder.job.choose_span", lambda *_: 2)
    kill("shards", PartWriter, "commit", 3)
    monkeypatch.setattr("tern.export.folder.job.choose_span", lambda *_: 8)
    log = export("shards")
    assert "Encoding 10 photos" in log
    assert "in 5 parts" in log
    assert ids_of("out") == first_ids(16)


def test_a_last_part_that_two_sizes_share_does_not_decide_the_size(export, monkeypatch):
    """Of five photos, parts of two and parts of four both leave the fifth on its own."""
    for shard, span in enumerate([4, 2]):
        write_shards(Path("shards"), [shard], 5)
        monkeypatch.setattr("tern.export.folder.job.choose_span", lambda *_, span=span: span)
        export("shards")
    log = export("shards")
    assert "Encoding" not in log
    assert "in 5 parts" in log
    assert ids_of("out") == first_ids(10)


def test_a_finished_export_stays_whole_where_its_draft_cannot_be_removed(shards, export, monkeypatch):
    """As on NFS, which keeps a folder while any process has a file open in it."""
    remove = shutil.rmtree

    def remove_contents(folder, **options):
        remove(folder, **options)
        if folder.name == ".tern-export":
            folder.mkdir()

    monkeypatch.setattr(shutil, "rmtree", remove_contents)
    export(shards)
    assert open_encoded(Path("out")).image_count == 20


def test_shards_may_be_added_or_copied_elsewhere_but_a_change_needs_replace(shards, export):
    export(shards)
    write_shards(shards, [4], 5)
    shutil.copytree(shards, "staged", copy_function=shutil.copy)
    assert "Encoding 5 photos" in export("staged")
    assert open_encoded(Path("out")).photo_folder == Path("staged").resolve()

    before = contents("out")
    write_shard(Path("staged/004.tar"), {"00020": (99, "a cat", {"price": 1})})
    assert "no longer matches its source in 1 part with 5 of its 25 images" in export("staged", status=1)
    assert contents("out") == before
    assert open_encoded(Path("out")).image_count == 25
    assert "Encoding 1 photo " in export("staged", "--replace")
    assert ids_of("out") == first_ids(21)


def test_new_fields_and_types_are_written_without_encoding_again(shards, export):
    write_shard(shards / "004.tar", {"00000": (0, "a copy", {"price": 3}), "torn": (b"x", None, {})})
    export(shards)
    before = rows_of("out")
    write_shard(shards / "004.tar", {"00000": (0, "a copy", {"price": 4}), "torn": (b"x", None, {})})
    write_shard(shards / "005.tar", {"00020": (20, None, {"price": 0.5, "brand": "a"})})
    log = export(shards)
    assert "Renewing the fields of 22 photos" in log
    assert "Encoding 1 photo " in log
    assert "Skipped 1 photo" in log
    *rewritten, new = rows_of("out")
    assert rewritten == [row | {"brand": None} for row in before]
    assert (new["price"], new["brand"]) == (0.5, "a")
    assert len({pq.read_schema(file) for file in Path("out").glob("*.parquet")}) == 1
    prices = {row["text"]: row["price"] for row in captions_of(Path("out"))}
    assert (len(prices), prices["a copy"], prices["a red dog 7"]) == (21, 4, 7)


def test_another_model_is_refused_between_two_attempts(shards, export, kill, tern):
    kill(shards, PartWriter, "commit", 1)
    command = ["export", shards, "--model", save_dual_encoder(Path("clip").resolve(), "clip"), "--out", "out/"]
    assert "made by another model" in tern(*command, status=1).err
    assert "with other --dimensions" in export(shards, "--dimensions", 8, status=1)
    assert "Encoding 20 photos" in tern(*command, "--replace").err
    assert [len(row["vector"]) for row in rows_of("out")] == [12] * 20


def test_a_damaged_part_is_refused_and_written_again(shards, export):
    export(shards)
    file = next(Path("out").glob("*.parquet"))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(TernError, match=r"damaged .*cut short"):
        open_encoded(Path("out"))
    assert "Encoding 5 photos" in export(shards)
    assert ids_of("out") == first_ids(20)


def test_two_jobs_never_write_one_folder(shards, export):
    with ExitStack() as stack:
        FolderDraft(Path("out"), stack, replace=False)
        assert "Another process is writing" in export(shards, status=1)


@pytest.mark.parametrize("packed", [True, False])
def test_a_source_that_vanishes_or_changes_stops_the_export_and_skips_nothing(packed, shards, export, monkeypatch):
    source = shards if packed else Path("photos")
    Path("photos").mkdir()
    for number, name in enumerate(first_ids(20)):
        Path("photos", name).write_bytes(png(number))

    def export_after(change):
        with monkeypatch.context() as patch:
            patch.setattr("tern.export.folder.job.encode_parts", lambda *a: (change(), encoding.encode_parts(*a)))
            return export(source, status=1)

    assert "It was there when the export began" in export_after(lambda: source.rename("unmounted"))
    Path("unmounted").rename(source)
    if packed:
        assert "has changed since" in export_after(lambda: write_shard(shards / "000.tar", {"00000": (7, "a", {})}))
        write_shards(shards, [0], 5)
    assert "Skipped" not in export(source)
    assert ids_of("out") == first_ids(20)


def test_a_photo_that_fails_once_is_not_skipped(shards, export, monkeypatch):
    failures = [TernError("Input/output error")]

    def flaky(photo):
        if photo.name == "00007.png" and failures:
            raise failures.pop()
        return fetch(photo)

    monkeypatch.setattr("tern.backbones.feed.fetch", flaky)
    export(shards)
    assert not failures
    assert ids_of("out") == first_ids(20)


def test_a_changed_index_needs_replace(shards, tern, siglip):
    tern("index", shards, "--model", siglip, "--out", "index")
    for _ in range(2):
        tern("export", "index", "--out", "out/")
    write_shards(shards, [4], 5)
    tern("index", shards, "--out", "index")
    assert "no longer matches its source" in tern("export", "index", "--out", "out/", status=1).err
    tern("export", "index", "--out", "out/", "--replace")
    assert ids_of("out") == first_ids(25)


@pytest.mark.slow
def test_two_ranks_continue_what_one_began(shards, export, kill, siglip, tern):
    write_shard(shards / "004.tar", {"00000": (99, "a cat", {"price": 0.5}), "00001": (1, "a copy", {})})
    tern("export", shards, "--model", siglip, "--out", "alone/")
    kill(shards, PartWriter, "commit", 1)
    shutil.rmtree("out/.tern-export/shards")  # so that both ranks list, too
    command = ["export", shards.resolve(), "--model", siglip, "--out", Path("out").resolve(), "--devices", 2]
    _, log = finish(start("-m", "tern", *command, CUDA_VISIBLE_DEVICES=""))
    assert "as 2 ranks" in log
    assert log.count("Encoding 17 photos") == 1
    found, expected = rows_of("out"), rows_of("alone")
    np.testing.assert_allclose([r.pop("vector") for r in found], [r.pop("vector") for r in expected], atol=1e-5)
    assert found == expected
    assert len(found) == 21
