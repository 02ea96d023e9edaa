"""The small inputs in cases/, each an imitation of a public bug report or data set, through the real commands.

`data/` is what the user has, and `expected.json` says what must come of it:

    source, options   run `tern prepare data/SOURCE OPTIONS`
    images            what the store holds: the colour that each photo `shows`, its `captions` and its `split`
    refusal_names     words of the message with which the command fails
    output_encoding   a dry run also succeeds where standard output has this encoding
    indexed           the ids that `tern index data/INDEX_SOURCE OPTIONS` finds; without `index_source`, in `data`
    fields            by id, values that the hit carries
    where             conditions of a search, each with the ids that it keeps
    looks_like        the photo is read as this picture
    mentions          words that the command prints, in any letter case
"""

import json
import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tern.data.store import Store
from tern.io.photos import load_photo

CASES = {
    folder.name: json.loads((folder / "expected.json").read_bytes())
    for folder in Path(__file__).with_name("cases").iterdir()
}
COLOURS = {"red": (220, 30, 30), "green": (30, 160, 60), "blue": (30, 60, 220), "gold": (240, 190, 30)}


def cases_with(key):
    return pytest.mark.parametrize("name", sorted(name for name in CASES if key in CASES[name]))


def data_of(name):
    return Path(__file__).with_name("cases") / name / "data"


def colour_of(photo):
    pixels = np.asarray(photo, dtype=float).reshape(-1, 3)
    painted = pixels[np.ptp(pixels, axis=1) > 80].mean(0)
    return min(COLOURS, key=lambda name: np.linalg.norm(painted - COLOURS[name]))


def prepare(tern, name, *more, status=0):
    return tern("prepare", data_of(name) / CASES[name]["source"], *CASES[name].get("options", ()), *more, status=status)


def assert_mentions(name, result):
    said = (result.out + result.err).lower()
    assert [word for word in CASES[name].get("mentions", ()) if word.lower() not in said] == []


def composed(text):
    return unicodedata.normalize("NFC", text)


def test_every_key_of_a_case_is_checked():
    known = {"note", "source", "options", "images", "refusal_names", "output_encoding", "index_source", "indexed"}
    known |= {"fields", "where", "looks_like", "mentions"}
    assert {key for case in CASES.values() for key in case} <= known


@cases_with("images")
def test_each_photo_gets_its_own_captions(name, tern, siglip, tmp_path):
    assert_mentions(name, prepare(tern, name, "--extractor", siglip, "--out", tmp_path / "store"))
    collection = Store(tmp_path / "store").collection
    found = [
        (colour_of(load_photo(collection.photo(image))), [text.split() for text in image.captions], image.split)
        for image in collection.images
    ]
    expected = [
        (image["shows"], [text.split() for text in image["captions"]], image.get("split"))
        for image in CASES[name]["images"]
    ]
    assert sorted(found) == sorted(expected)


@pytest.mark.slow
@cases_with("output_encoding")
def test_a_dry_run_prints_in_a_narrow_encoding(name, tmp_path):
    case = CASES[name]
    command = [sys.executable, "-m", "tern", "prepare", data_of(name) / case["source"], *case.get("options", ())]
    environment = os.environ | {"PYTHONIOENCODING": case["output_encoding"]}
    result = subprocess.run([*command, "--out", tmp_path / "store", "--dry-run"], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert f"{len(case['images'])} images" in result.stdout.decode(case["output_encoding"])


@cases_with("refusal_names")
def test_a_refusal_says_what_to_do(name, tern, tmp_path):
    message = prepare(tern, name, "--out", tmp_path / "store", status=1).err
    assert [word for word in CASES[name]["refusal_names"] if word not in message] == []
    assert not any(tmp_path.iterdir())


@cases_with("indexed")
def test_a_library_is_indexed_as_a_viewer_shows_it(name, tern, siglip, tmp_path):
    case = CASES[name]
    source = data_of(name) / case.get("index_source", "")
    assert_mentions(
        name, tern("index", source, *case.get("options", ()), "--model", siglip, "--out", tmp_path / "index")
    )

    def search(*options):
        hits = json.loads(tern("search", tmp_path / "index", "a boat", "-k", 50, "--json", *options).out)
        return {composed(hit["id"]): hit.get("fields", {}) for hit in hits}

    fields = search()
    assert sorted(fields) == sorted(map(composed, case["indexed"]))
    for image, expected in case.get("fields", {}).items():
        assert {field: fields[composed(image)].get(field) for field in expected} == expected
    for condition, kept in case.get("where", ()):
        assert sorted(search("--where", condition)) == sorted(map(composed, kept)), condition
    for photo, picture in case.get("looks_like", {}).items():
        expected = np.asarray(Image.open(data_of(name).parent / picture).convert("RGB"), dtype=float)
        assert np.abs(np.asarray(load_photo(data_of(name) / photo)) - expected).mean() < 6


def test_a_dry_run_prints_what_the_real_run_says_first_and_writes_nothing(tern, siglip, tmp_path):
    options = ["record-without-caption", "--extractor", siglip, "--out", tmp_path / "store"]
    summary = prepare(tern, *options, "--dry-run").out
    assert not any(tmp_path.iterdir())
    for fact in (
        "JSON records",
        "caption from text",
        "3 images, 3 captions",
        "gold.jpg: A yellow",
        "captions (1): images/green.jpg",
    ):
        assert fact in summary
    assert summary.count("sample") == 3
    assert prepare(tern, *options).err.partition("\n")[2].startswith(summary)  # after the line on its device


def test_relevance_and_evaluate_take_the_fields_too(tern, tmp_path):
    source = data_of("captions-by-language") / "captions.jsonl"
    fields = ["--image-field", "image/key", "--caption-field", "en.caption[0]"]
    tern("relevance", source, *fields, "--metric", "rouge_l", "--out", tmp_path / "r.npy")
    np.testing.assert_allclose(np.load(tmp_path / "r.npy").diagonal(), [1] * 4)
    np.savez(tmp_path / "e.npz", images=np.eye(4), captions=np.eye(4))
    keys = ["data.image_field=image/key", "data.caption_field=en.caption[0]", "relevance=[]"]
    tern("evaluate", f"embeddings={tmp_path / 'e.npz'}", f"data.path={source}", f"out={tmp_path / 'out'}", *keys)
    assert json.loads((tmp_path / "out/metrics.json").read_text())["metrics"]["rsum"] == 600
