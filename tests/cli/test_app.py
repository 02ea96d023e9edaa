import json

import pytest
from PIL import Image

from tern.io.unicode import printable
from tests.support import finish, start


def test_help_imports_nothing_heavy():
    _, imports = finish(start("-X", "importtime", "-m", "tern", "--help"))
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"torch", "numpy", "hydra", "faiss"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "Give data.path=... and out=..."),
        (["evaluate", "data.path=x", "out=y"], "either checkpoint=RUN or embeddings"),
        (["prepare", ".", "--out", "store"], "Karpathy"),
        (["prepare", "c.csv", "--out", "store", "--extractor", "detr", "--features", "f"], "not both"),
        (["import", "absent.pth", "--out", "run"], "absent.pth"),
        (["export", "absent", "--model", "run", "--out", "x.npz"], "absent does not exist"),
        (["export", "store", "--model", "run", "--out", "captions.csv"], "or a .npz file"),
        (["relevance", "c.csv", "--metric", "spice", "--out", "c.csv"], "name of a .npy file"),
        (["search", "index"], "either a sentence or --image"),
        (["search", ".", "dog"], "has no index.json"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(arguments, message, tern, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out, err = tern(*arguments, status=1)
    assert err.startswith("error: ")
    assert message in err
    assert not out
    assert not list(tmp_path.iterdir())


def test_hydras_help_lists_the_experiments(tern):
    assert "teran_coco" in tern("train", "--help").out


def test_a_line_break_in_a_name_forges_no_line(tern, siglip, tmp_path):
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (32, 32)).save(tmp_path / "photos/a\nforged.png")
    (tmp_path / "photos/b\nforged.xyz").write_text("no photo")
    results = [
        tern("prepare", tmp_path / "photos", "--no-captions", "--dry-run"),
        tern("index", tmp_path / "photos", "--model", siglip, "--out", tmp_path / "index"),
        tern("search", tmp_path / "index", "a boat"),
    ]
    for result in results:
        assert "\\nforged" in result.out + result.err
        assert "\nforged" not in result.out + result.err


def test_control_characters_do_not_reach_the_terminal():
    assert printable("é\x1b[2J.jpg") == "é\\x1b[2J.jpg"
    assert printable("a\u202egpj\u2028\udcff") == "a\\u202egpj\\u2028\\udcff"
    joined = "\u0645\u06cc\u200c\u062f\u0648\u062f \U0001f469\u200d\U0001f373\u3000\xa0"
    assert printable(joined) == joined


@pytest.mark.slow
@pytest.mark.hub
def test_the_demo_finds_unseen_scenes(tern, tmp_path):
    out = tern("demo", tmp_path / "demo").out
    summary = json.loads((tmp_path / "demo" / "results" / "metrics.json").read_text())
    assert (summary["split"], summary["counts"]["images"]) == ("test", 200)
    assert summary["metrics"]["t2i/r1"] >= 50
    assert "tern prepare captions.csv" in out
