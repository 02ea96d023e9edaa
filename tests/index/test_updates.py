import shutil
import threading

import pytest

import tern as library
from tern.index import build, gallery_update, segment_indexing, segments


def scores(index):
    return {hit.id: hit.score for hit in index.search("red boat", k=99)}


@pytest.mark.parametrize("model", ["model=tern", "model=teran"])
def test_an_update_encodes_only_new_and_changed_photos(model, trained, encoded, tmp_path, monkeypatch):
    monkeypatch.setattr(gallery_update, "_ITEMS_PER_BATCH", 3)
    scenes, _, run, folder = trained(model)
    before = library.Index.build(scenes, folder, model=run)
    old_scores = scores(before)
    (scenes / "0001.jpg").rename(scenes / "new.jpg")
    shutil.copy(scenes / "0002.jpg", scenes / "0003.jpg")
    encoded.clear()
    after = scores(library.Index.build(scenes, folder))
    assert encoded == ["0003.jpg", "new.jpg"]
    assert after == pytest.approx(scores(library.Index.build(scenes, tmp_path / "fresh", model=run)), abs=1e-2)
    assert after["0000.jpg"] == pytest.approx(old_scores["0000.jpg"], abs=1e-5)
    assert "0001.jpg" not in after
    assert scores(before) == old_scores
    assert sorted(path.name for path in folder.glob("[!im]*")) == ["generation-1", "generation-2"]


def test_a_build_that_died_is_continued(trained, encoded, tern, monkeypatch):
    monkeypatch.setattr(gallery_update, "SECONDS_BETWEEN_COMMITS", 0)
    monkeypatch.setattr(gallery_update, "_ITEMS_PER_BATCH", 3)
    scenes, _, run, folder = trained()
    encoded.fatal = ["0009.jpg"]
    with pytest.raises(KeyboardInterrupt):
        library.Index.build(scenes, folder, model=run)
    assert "not finished" in tern("search", folder, "boat", status=1).err
    encoded.fatal = []
    encoded.clear()
    assert len(library.Index.build(scenes, folder, model=run)) == 14
    assert encoded == [f"{number:04}.jpg" for number in range(8, 14)]


@pytest.mark.slow
def test_a_full_disk_leaves_the_old_index(trained, tern, full_disk):
    scenes, _, run, folder = trained()
    before = scores(library.Index.build(scenes, folder, model=run))
    shutil.copy(scenes / "0001.jpg", scenes / "new.jpg")
    with full_disk(after=200):
        tern("index", scenes, "--out", folder, status=1)
    assert scores(library.Index.open(folder)) == before
    assert [path.name for path in folder.glob("generation-*")] == ["generation-1"]
    assert len(library.Index.build(scenes, folder)) == 15


@pytest.mark.slow
def test_during_an_update_searches_see_the_old_index_and_a_second_writer_gives_up(trained, monkeypatch):
    scenes, _, run, folder = trained()
    library.Index.build(scenes, folder, model=run)
    shutil.copy(scenes / "0001.jpg", scenes / "new.jpg")
    reached, go_on, write = threading.Event(), threading.Event(), segment_indexing.write_index
    monkeypatch.setattr(
        segment_indexing, "write_index", lambda *arguments: (write(*arguments), reached.set(), go_on.wait(60))
    )
    monkeypatch.setattr(build, "WRITE_PATIENCE_SECONDS", 0.2)
    writer = threading.Thread(target=library.Index.build, args=(scenes, folder))
    writer.start()
    try:
        assert reached.wait(60)
        assert len(scores(library.Index.open(folder))) == 14
        with pytest.raises(library.TernError, match="Another process is writing"):
            library.Index.build(scenes, folder)
    finally:
        go_on.set()
        writer.join()
    assert len(scores(library.Index.open(folder))) == 15


def test_an_index_that_is_replaced_while_it_opens_is_the_new_one(trained, monkeypatch):
    scenes, _, run, folder = trained()
    library.Index.build(scenes, folder, model=run)
    for photo in scenes.glob("000*.jpg"):
        photo.unlink()
    segment = segments.Segment

    def update_first(*arguments):
        monkeypatch.setattr(segments, "Segment", segment)
        library.Index.build(scenes, folder, allow_removal=True)
        return segment(*arguments)

    monkeypatch.setattr(segments, "Segment", update_first)
    assert len(scores(library.Index.open(folder))) == 4


def test_broken_photos_are_named_and_skipped(trained, tern):
    scenes, _, run, folder = trained()
    for photo in sorted(scenes.glob("*.jpg"))[1:]:
        photo.write_bytes(b"not a photo")
    assert "0013.jpg" in tern("index", scenes, "--model", run, "--out", folder).err
    (scenes / "0000.jpg").write_bytes(b"")
    assert "None of the photos" in tern("index", scenes, "--out", folder, status=1).err
    assert len(library.Index.open(folder)) == 1
