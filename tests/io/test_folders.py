"""Replacing a folder's contents, and taking turns to write it."""

import itertools
import os
import tempfile
import threading
import time
from pathlib import Path

import pytest

from tern import TernError
from tern.io.files import brief_temporary_folder, replacing_folder, restore_folder, sole_writer
from tern.io.folder_contents import contents_of
from tern.io.locks import locked
from tern.io.manifest import FolderFormat


def write(folder, text, names):
    with sole_writer(folder), replacing_folder(folder) as draft:
        for name in names:
            (draft / name).write_text(text)


def test_a_replacement_that_ends_at_any_rename_leaves_the_old_or_the_new(tmp_path, monkeypatch):
    folder, rename, outcomes = tmp_path / "store", Path.rename, []
    old, new = dict.fromkeys(["a", "b", "m.json"], "old"), dict.fromkeys(["b", "c", "m.json"], "new")
    for moment in range(10):
        write(folder, "old", old)
        inode, renames = folder.stat().st_ino, itertools.count()

        def dying(path, target, moment=moment, renames=renames):
            if next(renames) == moment:
                raise KeyboardInterrupt
            return rename(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", dying)
            try:
                write(folder, "new", new)
            except KeyboardInterrupt:
                restore_folder(folder)
        outcomes.append({path.name: path.read_text() for path in contents_of(folder)})
        assert folder.stat().st_ino == inode  # so a bind mount of it stays valid
    assert outcomes == [old] * 2 + [new] * 8


def test_a_file_that_is_put_in_the_folder_meanwhile_is_not_replaced(tmp_path):
    kind, folder = FolderFormat(kind="store", version=1, made_by="hand"), tmp_path / "store"
    kind.write(folder, {})
    with pytest.raises(TernError, match=r"would remove notes\.txt"), kind.replacing(folder):
        (folder / "notes.txt").touch()
    assert [path.name for path in contents_of(folder)] == ["notes.txt", "store.json"]


def test_a_writer_of_the_last_release_is_kept_out_and_keeps_us_out(tmp_path):
    (folder := tmp_path / "index").mkdir()
    with locked(folder), pytest.raises(TernError, match="Another process"), sole_writer(folder):
        pass
    with sole_writer(folder), pytest.raises(TernError, match="Another process"), locked(folder, 0):
        pass


def test_a_folder_that_was_made_only_for_its_lock_is_removed(tmp_path):
    with sole_writer(tmp_path / "run"):
        assert (tmp_path / "run").is_dir()
    assert not list(tmp_path.iterdir())


def test_what_a_killed_process_left_in_the_temporary_folder_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with brief_temporary_folder() as abandoned, brief_temporary_folder() as in_use:
        (abandoned / "vectors.npy").touch()
        os.utime(abandoned, (1, 1))
        with brief_temporary_folder() as new:
            assert set(tmp_path.iterdir()) == {in_use, new}


def test_a_busy_writer_lets_a_waiting_one_take_its_turn(tmp_path):
    (folder := tmp_path / "index").mkdir()
    turns = []

    def wait_for_a_turn():
        with sole_writer(folder, 60):
            turns.append("waiting")

    waiter = threading.Thread(target=wait_for_a_turn)
    with sole_writer(folder, 60):
        waiter.start()
        while not ((line := folder / ".next.lock").exists() and line.read_text()):
            time.sleep(0.01)
    with sole_writer(folder, 60):
        turns.append("busy")
    waiter.join()
    assert turns == ["waiting", "busy"]
