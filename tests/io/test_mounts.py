"""A folder with a second parent, as `docker -v` gives it. The other process has a mount namespace of its own."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import tern as library
from tern.data.scenes import draw_scenes
from tern.data.store import Store
from tern.io.files import sole_writer
from tests.support import ROOT, finish, tiny_overrides

pytestmark = pytest.mark.slow
UNSHARE = ["unshare", "--map-root-user", "--mount"]

ADDING = """
import sys, tern
index = tern.Index.open(sys.argv[1])
print("open", flush=True)
for number in range(15):
    index.add([index.get("0000.jpg").path.read_bytes()], [f"theirs-{number}"])
"""
HOLDING = """
import sys, pathlib
from tern.io.files import sole_writer
with sole_writer(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    sys.stdin.read()
"""
COMMANDS = """
import json, sys
from tests.fixtures.write import tern
for arguments in json.loads(sys.argv[1]):
    tern(*arguments)
"""


@pytest.fixture
def in_container(tmp_path):
    """Starts Python where each of `folders` in `tmp_path` is also mounted in `tmp_path / "container"`."""
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], check=False).returncode:
        pytest.skip("needs mount namespaces")

    def start(folders, program, argument):
        for name in folders:
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / "container" / name).mkdir(parents=True)
        script = "".join(f"mount --bind {name} container/{name} && " for name in folders) + 'exec "$@"'
        command = [*UNSHARE, "sh", "-c", script, "sh", sys.executable, "-c", program, argument]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True, **pipes)

    return start


def test_the_lock_holds_through_a_bind_mount(in_container, tmp_path):
    holder = in_container(["run"], HOLDING, "container/run")
    assert holder.stdout.readline() == "held\n"
    with pytest.raises(library.TernError, match=f"process {holder.pid} on"), sole_writer(tmp_path / "run"):
        pass
    finish(holder)


def test_two_writers_lose_no_change(in_container, siglip, tmp_path):
    draw_scenes(tmp_path / "photos", {"test": 2})
    index = library.Index.build(tmp_path / "photos", tmp_path / "index", model=siglip)
    other = in_container(["index"], ADDING, "container/index")
    assert other.stdout.readline() == "open\n"
    for number in range(15):
        index.add([index.get("0001.jpg").path.read_bytes()], [f"ours-{number}"])
    finish(other)
    hits = library.Index.open(tmp_path / "index").search("boat", 99)
    assert len(hits) == 2 + 15 + 15
    assert all(hit.path.is_file() for hit in hits)


def test_an_empty_mount_point_works_as_out(in_container, siglip, text_model, tmp_path):
    draw_scenes(tmp_path / "photos", {"train": 8, "val": 3})
    (tmp_path / "store" / "lost+found").mkdir(parents=True)  # as on a new disk
    prepare = ["prepare", "photos", "--extractor", str(siglip), "--out", "container/store"]
    train = ["train", *tiny_overrides(text_model, "container/store", "container/run", "trainer.max_steps=1")]
    index = ["index", "container/store", "--model", "container/run", "--out", "container/index"]
    finish(in_container(["store", "run", "index"], COMMANDS, json.dumps([prepare, prepare, train, index])))
    assert len(Store(tmp_path / "store").collection) == len(library.Index.open(tmp_path / "index")) == 11
    assert json.loads((tmp_path / "store/store.json").read_text())["photo_folder"]["relative"] == "../../photos"
    assert (tmp_path / "store" / "lost+found").is_dir()
    assert not list(tmp_path.glob("*/.*"))
