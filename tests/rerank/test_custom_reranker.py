"""A reranker from outside the package is one file and one config."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image

from tern import Index, TernError, create_app, load

COLOURS = {"red": [1, 0, 0], "yellow": [1, 1, 0], "white": [1, 1, 1], "cyan": [0, 1, 1]}  # 0, 1, 2 and 3 from red
CONFIGS = {
    "colour": {"_target_": "toy_rerankers.ColourReranker", "colours": COLOURS, "weight": 100},
    "last_word": {"_target_": "toy_rerankers.LastWordReranker"},
    "short": {"_target_": "toy_rerankers.ShortReranker"},
}


def paint(file, colour):
    Image.new("RGB", (48, 32), tuple(255 * channel for channel in colour)).save(file)


@pytest.fixture(autouse=True)
def project(tiny_defaults, tmp_path, monkeypatch):
    """The working directory has the user's module, their configs, and plain photos captioned by their colour."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).with_name("toy_rerankers.py"), tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("conf/rerank").mkdir(parents=True)
    for name, config in CONFIGS.items():
        Path(f"conf/rerank/{name}.yaml").write_text(json.dumps(config))
    monkeypatch.setenv("TERN_CONFIG_DIR", str(tmp_path / "conf"))
    Path("photos").mkdir()
    for name, colour in COLOURS.items():
        paint(f"photos/{name}.png", colour)
    Path("captions.csv").write_text("image,caption\n" + "".join(f"photos/{name}.png,{name}\n" for name in COLOURS))
    yield
    sys.modules.pop("toy_rerankers", None)


def evaluate(tern, *settings):
    tern("evaluate", "data.path=store", "out=out", "split=all", *settings)
    return json.loads(Path("out/metrics.json").read_text())


def test_it_reranks_searches_by_command_python_and_http(tern):
    tern("index", "photos", "--out", "index")
    assert "holds no colours" in tern("search", "index", "red", "--rerank", "colour", status=1).err
    tern("index", "photos", "--out", "index", "--reranker", "colour")
    index = Index.open("index")
    plain = {hit.id: hit.score for hit in index.search("red")}
    expected = [(f"{name}.png", distance) for distance, name in enumerate(COLOURS)]

    hits = index.search("red", rerank="colour")
    assert [(hit.id, hit.reasons["distance"]) for hit in hits] == expected
    assert [hit.score for hit in hits] == pytest.approx([plain[name] - 100 * distance for name, distance in expected])
    assert [list(plain)[hit.reasons["rank_before"] - 1] for hit in hits] == [hit.id for hit in hits]

    printed = json.loads(tern("search", "index", "red", "--rerank", "colour", "--json").out)
    assert [(hit["id"], hit["reasons"]["distance"]) for hit in printed] == expected

    with TestClient(create_app("index"), base_url="http://localhost") as client:
        served = client.get("/api/search", params={"q": "red", "rerank": "colour"}).json()["hits"]
    assert [(hit["id"], hit["reasons"]["distance"]) for hit in served] == expected

    by_photo = index.search(Path("photos/cyan.png"), rerank="colour")
    assert [hit.id for hit in by_photo] == ["cyan.png", "white.png", "yellow.png", "red.png"]


def test_its_arrays_follow_an_index_through_updates_beside_graphs(tern):
    tern("index", "photos", "--out", "index", "--graphs")
    index = Index.build("photos", "index", rerankers=["colour"])
    paint("magenta.png", [1, 0, 1])
    index.add(["magenta.png"], ids=["magenta"])
    Path("photos/yellow.png").unlink()
    log = tern("index", "photos", "--out", "index").err
    assert ("Kept 3 unchanged" in log, "made again" in log) == (True, False)
    index = Index.open("index")
    distances = {hit.id: hit.reasons["distance"] for hit in index.search(like="red.png", rerank="colour")}
    assert distances == {"magenta": 1, "white.png": 2, "cyan.png": 3}
    assert all(hit.graph["objects"] for hit in index.search(like="red.png", rerank="graph"))


def test_naming_it_again_renews_the_arrays_of_an_extractor_that_has_changed(monkeypatch):
    Index.build("photos", "index").add([Path("photos/white.png").read_bytes()], ["upload"])
    hits = Index.build("photos", "index", rerankers=["colour"]).search("red", rerank="colour")
    assert {hit.id: hit.reasons["distance"] for hit in hits}["upload"] == 2
    monkeypatch.setattr("toy_rerankers.MeanColour.preprocess", lambda *_: {"colour": torch.zeros(3)})
    monkeypatch.setattr("toy_rerankers.ColourExtractor.origin", {"edition": 2})
    hits = Index.build("photos", "index", rerankers=["colour"]).search("red", rerank="colour")
    assert [hit.reasons["distance"] for hit in hits] == [1, 1, 1, 1, 1]


def test_scores_of_a_whole_gallery_are_checked_too(monkeypatch):
    monkeypatch.setattr("toy_rerankers.ShortReranker.ranks_alone", True)
    with pytest.raises(TernError, match="score_all must give one finite number for each of the 4"):
        Index.build("photos", "index").search(like="red.png", rerank="short")


def test_it_is_evaluated_from_a_store_which_hands_its_arrays_to_an_index(tern):
    tern("prepare", "captions.csv", "--reranker", "colour", "--out", "store")
    np.save("wrong.npy", 1 - np.eye(4))  # a model that ranks each right image last
    summary = evaluate(tern, "scores=wrong.npy", "scores_rows=captions", "relevance=[]", "rerank=colour")
    assert (summary["metrics"]["t2i/r1"], summary["reranked"]["metrics"]["t2i/r1"]) == (0, 100)
    assert (summary["reranked"]["reranker"], summary["reranked"]["weight"]) == ("colour", 100)

    Path("ratings.csv").write_text("".join(f"red,{name},{4 - n}\n" for n, name in enumerate(COLOURS) if n))
    shutil.copy("conf/rerank/colour.yaml", "conf/rerank/metrics.yaml")  # no name replaces a section of the results
    by_images = ["protocol=i2i", "ratings=ratings.csv", "relevance=[]"]
    summary = evaluate(tern, "scores=wrong.npy", *by_images, "rerank=metrics")
    assert summary["metrics"]["i2i/spearman"] == 0
    assert summary["metrics_alone"]["metrics"]["i2i/spearman"] == pytest.approx(1)
    assert summary["reranked"]["metrics"]["i2i/spearman"] == pytest.approx(1)

    hits = Index.build("store", "index").search("red", rerank="colour")
    assert [hit.reasons["distance"] for hit in hits] == [0, 1, 2, 3]


@pytest.mark.slow
def test_it_can_use_the_text_encoder_and_the_regions(tern, train):
    photos = [f"photos/{name}.png" for name in COLOURS]
    nouns = ["dog", "cat", "boat", "tree"]
    rows = [
        f"{photo},a {noun},{split}\n" for photo, noun, split in zip(photos, nouns, ["val", "train"] * 2, strict=True)
    ]
    Path("captions.csv").write_text("image,caption,split\n" + "".join(rows))
    tern("prepare", "captions.csv", "--out", "store")
    train("model=teran", "trainer.max_epochs=1", "data.batch_size=2", data="store")
    model = load("run", "cpu")
    words = model.encode_texts(nouns).tokens.values
    regions = model.encode_images(photos).tokens
    bonuses = (words @ regions.values.T).reshape(4, 4, -1).amax(2).numpy()  # [nouns, photos]

    hits = Index.build("photos", "index", model="run").search("a cat", rerank="last_word")
    assert all(hit.reasons["id"] == hit.id for hit in hits)
    gained = {hit.id: hit.score - hit.reasons["model_score"] for hit in hits}
    assert [gained[f"{name}.png"] for name in COLOURS] == pytest.approx(bonuses[1].tolist(), abs=0.003)

    # With so large a weight, the ranks follow from the bonuses alone.
    summary = evaluate(tern, "checkpoint=run", "relevance=[]", "rerank=last_word", "graph.weight=1e6")
    ranks = (bonuses >= bonuses.diagonal()[:, None]).sum(1)
    assert summary["reranked"]["metrics"]["t2i/mrr"] == pytest.approx(np.mean(1 / ranks))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("last_word", "wrong.npy has none"),
        ("short", "one finite number for each of the 4 candidates; got 3"),
        ("graph-only", "nothing to rerank"),
        ("color", "rerank=color"),
    ],
)
def test_a_reranker_that_cannot_be_evaluated_is_refused(name, message, tern):
    np.save("wrong.npy", 1 - np.eye(4))
    settings = ["scores=wrong.npy", "scores_rows=captions", "data.path=captions.csv", "relevance=[]", "out=out"]
    assert message in tern("evaluate", *settings, f"rerank={name}", status=1).err
