"""An index as the source of another: a backup, and a move to a new model."""

import json
import shutil
from pathlib import Path

import pytest

import tern as library
from tern.index import copying, editing
from tests.fixtures.write import PLACEHOLDER, move


def contents(index):
    return {hit.id: (hit.path.read_bytes(), hit.fields) for hit in index.search("boat", 99)}


def scores(index):
    return {hit.id: hit.score for hit in index.search("red boat", 99, match="photos")}


@pytest.fixture
def edited(table, photos, siglip, tmp_path):
    """With an upload, a photo that was added by its path, a changed price and a deleted id."""
    index = library.Index.build(table, tmp_path / "index", images=photos, model=siglip, text_fields=["brand"])
    index.add([(photos / "0008.jpg").read_bytes(), photos / "0009.jpg"], ["upload", "path"], [{"price": 1}, {}])
    index.update(["0000.jpg"], {"price": 2})
    index.delete(["0001.jpg"])
    return index


def test_a_copy_encodes_nothing_and_is_restored_by_renaming(edited, table, tern, monkeypatch, tmp_path):
    index, backup, before = tmp_path / "index", tmp_path / "backups" / "monday", contents(edited)
    with monkeypatch.context() as patch:
        patch.setattr("tern.index.build._load_model", None)
        assert "holds 9 images" in tern("index", index, "--out", backup).out
    assert scores(library.Index.open(backup)) == scores(edited)
    edited.delete(["upload", "0002.jpg"])
    index.rename(tmp_path / "broken")
    backup.rename(index)
    edited.refresh()
    assert contents(edited) == contents(library.Index.build(table, index)) == before


@pytest.mark.parametrize("is_older", [False, True])
def test_a_backup_that_is_restored_during_a_change_stays_whole(is_older, edited, photos, monkeypatch, tmp_path):
    index, before = tmp_path / "index", contents(edited)
    library.Index.build(index, tmp_path / "backup")
    if is_older:
        edited.add([photos / "0010.jpg"] * 4, ["a", "b", "c", "d"])
    open_draft = editing.open_draft

    def restore_first(*arguments):
        if (tmp_path / "backup").exists():
            index.rename(tmp_path / "broken")
            (tmp_path / "backup").rename(index)
        return open_draft(*arguments)

    monkeypatch.setattr(editing, "open_draft", restore_first)
    with pytest.raises((library.TernError, OSError)):
        edited.add([photos / "0011.jpg"], ["upload"])
    assert contents(library.Index.open(index)) == before


def test_an_index_that_is_restored_elsewhere_with_its_photos_encodes_nothing(
    edited, encoded, tmp_path_factory, tmp_path
):
    before = contents(edited)
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("other") / "shop", copy_function=shutil.copy)
    shutil.rmtree(tmp_path)
    encoded.clear()
    assert contents(library.Index.build(moved / "shop.csv", moved / "index")) == before
    assert not encoded


def test_a_copy_follows_a_writer_that_removes_its_files(edited, photos, monkeypatch, tmp_path):
    copy, copied = copying._IndexCopy._copy_segment, []

    def change_first(self, *arguments):
        if len(copied) < 3:
            copied.append((photos / f"000{len(copied)}.jpg").read_bytes())
            edited.add([copied[-1]] * 4, ["upload", "a", "b", "c"])
        copy(self, *arguments)

    monkeypatch.setattr(copying._IndexCopy, "_copy_segment", change_first)
    backup = library.Index.build(tmp_path / "index", tmp_path / "backup")
    assert contents(backup) == contents(edited)
    assert len([*tmp_path.glob("backup/photos/*/*")]) == 4


def test_what_an_index_as_source_refuses(edited, siglip, tern, tmp_path):
    index, other = tmp_path / "index", tmp_path / "other"
    tern("index", index, "--out", other)
    for arguments, cause in [
        (["--out", index], "a folder outside it"),
        (["--out", other], "is an index already"),
        (["--out", other, "--model", siglip], "is an index already"),
        (["--out", tmp_path / "new", "--factory", "SQ8"], "Leave out --factory"),
        (["--out", tmp_path / "new", "--model", siglip, "--field", "price=text"], "Leave out --field"),
    ]:
        assert cause in tern("index", index, *arguments, status=1).err
    assert "an index" in tern("index", index, "--out", tmp_path / "new", "--dry-run").out
    next(index.glob("*/images/vectors.npy")).write_bytes(b"")
    assert "damaged" in tern("index", index, "--out", tmp_path / "new", status=1).err
    assert not (tmp_path / "new").exists()


def test_a_new_model_gets_all_ids_fields_and_edits(edited, table, photos, trained, encoded, tern, tmp_path):
    _, _, run, index = trained("model=teran")
    command = ["index", index, "--model", run, "--out", tmp_path / "new"]
    tern(*command)
    new = library.Index.open(tmp_path / "new")
    assert (contents(new), new.text_fields) == (contents(edited), ["brand"])
    fresh = scores(library.Index.build(photos, tmp_path / "fresh", model=run))
    photo_of = {"upload": "0008.jpg", "path": "0009.jpg"}
    assert scores(new) == pytest.approx({name: fresh[photo_of.get(name, name)] for name in scores(edited)}, abs=0.01)

    edited.add([(photos / "0010.jpg").read_bytes()], ["upload"])  # while the old one is still being served
    edited.update(["0002.jpg"], {"brand": "zeta"})
    edited.delete(["path"])
    tern(*command)
    before = contents(edited)
    shutil.rmtree(index)
    encoded.clear()
    assert contents(library.Index.build(table, tmp_path / "new")) == before
    assert not encoded
    assert len([*tmp_path.glob("new/photos/*/*")]) == 1


def test_a_new_model_leaves_no_added_photo_behind_unasked(edited, photos, siglip, tern, tmp_path):
    (photos / "0009.jpg").unlink()
    command = ["index", tmp_path / "index", "--model", siglip, "--out", tmp_path / "new"]
    assert "1 cannot be read: path" in tern(*command, status=1).err
    assert "holds 8 images" in tern(*command, "--allow-removal").out


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_released_index_is_copied_and_encoded_again_whole(version, tern, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / version, tmp_path.resolve() / "fixtures")
    move(folder, PLACEHOLDER, folder)
    manifest = (folder / "teran-index/index.json").read_text()

    def answers(index):
        photo = folder / "scenes/0000.jpg"
        hits = [*index.search("boat", 99), *index.search(photo, 99, captions=True)]
        by_graphs = [hit.id for hit in index.search(like="0000.jpg", rerank="graph-only")]
        return {hit.id: (hit.path, hit.caption, hit.image, hit.fields) for hit in hits}, by_graphs

    expected = answers(library.Index.open(folder / "teran-index"))
    for name, model in (("copy", None), ("new", folder / "siglip")):
        assert answers(library.Index.build(folder / "teran-index", tmp_path / name, model=model)) == expected
    assert json.loads((tmp_path / "new/index.json").read_text())["version"] == 3
    assert (folder / "teran-index/index.json").read_text() == manifest
