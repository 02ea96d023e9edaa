import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.stats import spearmanr
from sklearn.metrics import ndcg_score

from tern.backbones import feed
from tern.backbones.siglip import SiglipWindows
from tern.data.collection import CaptionedImage, Collection
from tern.data.scenes import draw_scenes
from tern.data.store import Store
from tern.errors import TernError
from tern.evaluation.relevance import ParserUnavailable
from tern.index.api import Index
from tern.language.spacy_model import find_spacy_model
from tern.rerank.graph.extractor import MAX_OBJECTS
from tern.rerank.graph.gallery import GraphGallery
from tern.rerank.graph.nodes import Graphs
from tern.rerank.graph.settings import GraphSettings
from tern.rerank.graph.true_boxes import read_true_boxes

# Each photo's objects. The last three are the val split.
OBJECTS = [["dog"], ["dog", "dog"], ["cat", "sofa"], [], ["person"] * 15, ["person", "dog"], ["cat"], ["dog"], ["sofa"]]
CAPTIONS = [
    "a dog",
    "two dogs",
    "a cat on a sofa",
    "the sky",
    "a crowd",
    "a man with a dog",
    "a cat",
    "a dog",
    "a sofa",
]


@pytest.fixture
def data(tiny_defaults, tmp_path, monkeypatch):
    """photos/, captions.csv and boxes.json in the working directory."""
    monkeypatch.chdir(tmp_path)
    draw_scenes(tmp_path / "photos", {"test": 9})
    (tmp_path / "photos/metadata.jsonl").unlink()
    rows = [f"{n:04}.jpg,{caption},{'test' if n < 6 else 'val'}\n" for n, caption in enumerate(CAPTIONS)]
    (tmp_path / "captions.csv").write_text("image,caption,split\n" + "".join(rows))
    random, names = np.random.default_rng(0), ["dog", "cat", "sofa", "person"]
    boxes = {
        "images": [{"id": n, "file_name": f"{n:04}.jpg", "width": 200, "height": 100} for n in range(9)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(names)],
        "annotations": [
            {"image_id": n, "category_id": names.index(name), "bbox": random.uniform(5, 50, 4).tolist()}
            for n, objects in enumerate(OBJECTS)
            for name in objects
        ],
    }
    (tmp_path / "boxes.json").write_text(json.dumps(boxes))
    return boxes


@pytest.fixture
def parser():
    try:
        find_spacy_model(None)
    except ParserUnavailable as error:
        pytest.skip(str(error))


def stored_graphs(folder):
    return Graphs(Store(folder).reranker_data.arrays["graph"])


def found(tern, *arguments):
    return json.loads(tern("search", *arguments, "--json").out)


def test_true_boxes_are_stored_largest_first(data, tern, tmp_path, monkeypatch):
    passes, run = [], SiglipWindows.forward
    monkeypatch.setattr(SiglipWindows, "forward", lambda self, photos: passes.append(len(photos)) or run(self, photos))
    monkeypatch.setattr("tern.backbones.halves._in_use", {})
    decoded, decode = [], feed.decode
    monkeypatch.setattr(feed, "decode", lambda photo, *rest: decoded.append(photo) or decode(photo, *rest))
    tern("prepare", "captions.csv", "--boxes", "boxes.json", "--out", "store")
    graphs = stored_graphs(tmp_path / "store")
    assert graphs.counts.tolist() == [1, 2, 2, 0, MAX_OBJECTS, 2, 1, 1, 1]
    assert (graphs.attributes.shape[1], graphs.scenes.shape[1], graphs.classes[-1]) == (64, 205, b"couch")
    crowd = np.array([box["bbox"] for box in data["annotations"] if box["image_id"] == 4])
    x, y, width, height = crowd[np.argsort(-crowd[:, 2] * crowd[:, 3])[:MAX_OBJECTS]].T
    expected = np.stack([x / 200, y / 100, (x + width) / 200, (y + height) / 100], axis=1)
    np.testing.assert_allclose(graphs[np.array([4])].boxes, expected, atol=1e-3)
    assert sum(passes) == len(decoded) == 9  # regions and graphs share the decoding and the pass


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda boxes: boxes["images"][3].update(file_name="other.jpg"), "does not list 0003.jpg"),
        (lambda boxes: boxes["annotations"][2].update(bbox=[1, 2]), "annotations[2] needs a bbox"),
        (lambda boxes: boxes["annotations"][0].update(category_id=9), "does not list"),
        (lambda boxes: boxes["images"][0].pop("width"), "images[0] needs width and height"),
        (lambda boxes: boxes.pop("categories"), '"categories" is missing'),
    ],
)
def test_bad_boxes_are_refused(damage, message, data, tern, tmp_path):
    damage(data)
    (tmp_path / "boxes.json").write_text(json.dumps(data))
    assert message in tern("prepare", "captions.csv", "--boxes", "boxes.json", "--out", "store", status=1).err


@pytest.mark.parametrize("scale", [2, 3])
def test_resizing_a_photo_changes_nothing(scale, data, tern, tmp_path):
    """Plain photos, whose pixels survive resizing, so that only the geometry is tested."""
    for name, factor in (("store", 1), ("larger", scale)):
        for number, image in enumerate(data["images"]):
            image.update(width=200 * factor, height=100 * factor)
            Image.new("RGB", (200 * factor, 100 * factor), (25 * number,) * 3).save(f"photos/{image['file_name']}")
        for annotation in data["annotations"]:
            annotation["bbox"] = [value * factor for value in annotation["bbox"]]
        (tmp_path / "boxes.json").write_text(json.dumps(data))
        tern("prepare", "captions.csv", "--boxes", "boxes.json", "--out", name)
    gallery, larger = GraphGallery(stored_graphs(tmp_path / "store")), stored_graphs(tmp_path / "larger")
    for row in np.arange(9)[:, None]:
        scores = [gallery.score_all(graphs[row], GraphSettings()) for graphs in (gallery.graphs, larger)]
        np.testing.assert_allclose(*scores, atol=1e-3)


def test_a_photo_is_reranked_by_its_detected_graph(data, tern):
    tern("index", "photos", "--out", "index")
    assert "holds no graphs" in tern("search", "index", "--image", "photos/0001.jpg", "--rerank", "graph", status=1).err
    tern("index", "photos", "--out", "index", "--graphs")
    query = ("index", "--image", "photos/0001.jpg")
    plain = {hit["id"]: hit["score"] for hit in found(tern, *query)}
    hits = found(tern, *query, "--rerank", "graph", "--graph", "weight=2", "--graph", "alpha=0.5")
    assert [hit["score"] for hit in hits] == sorted((hit["score"] for hit in hits), reverse=True)
    for hit in hits:
        graph = hit["graph"]
        assert graph["score"] == pytest.approx(0.5 * graph["local"] + 0.4 * graph["global"] + 0.1 * graph["edge"])
        assert hit["score"] == pytest.approx(plain[hit["id"]] + 2 * graph["score"], abs=1e-5)
        for match in graph["matches"]:
            assert graph["objects"][match["object"]]["class"] == graph["query_objects"][match["query_object"]]["class"]
    best, *_ = alone = found(tern, *query, "--rerank", "graph-only")
    assert (best["id"], len(best["graph"]["matches"])) == ("0001.jpg", 5)
    assert best["score"] == pytest.approx(1, abs=1e-3)
    assert all(hit["score"] == hit["graph"]["score"] for hit in alone)
    assert "by a photo" in tern("search", "index", "a dog", "--rerank", "graph-only", status=1).err
    assert "between two photos" in tern("search", "index", "a", "--rerank", "graph", "--graph", "beta=0", status=1).err
    assert "no effect" in tern("search", *query, "--graph", "weight=2", status=1).err


def test_an_update_keeps_the_graphs(data, tern, tmp_path):
    Index.build("photos", "index", graphs=True)
    before = Index.open("index").search(tmp_path / "photos/0001.jpg", rerank="graph")
    shutil.move("photos/0000.jpg", "photos/moved.jpg")
    assert "Kept 8 unchanged" in tern("index", "photos", "--out", "index").err
    after = Index.open("index").search(tmp_path / "photos/0001.jpg", rerank="graph")
    assert [hit.score for hit in after] == pytest.approx([hit.score for hit in before], abs=1e-3)

    (tmp_path / "photos/moved.jpg").unlink()
    assert "Kept" not in tern("index", "photos", "--out", "index", "--boxes", "boxes.json").err
    assert "--boxes again" in tern("index", "photos", "--out", "index", status=1).err


def test_a_store_keeps_its_graphs_and_hands_them_on(data, tern, tmp_path):
    tern("prepare", "captions.csv", "--graphs", "--out", "store")
    tern("prepare", "captions.csv", "--out", "store")
    assert stored_graphs(tmp_path / "store").counts.tolist() == [5] * 9
    tern("prepare", "captions.csv", "--boxes", "boxes.json", "--out", "store")
    for _ in range(2):
        tern("index", "store", "--out", "index")
    hits = found(tern, "index", "--image", "photos/0004.jpg", "--rerank", "graph")
    assert {hit["id"]: len(hit["graph"]["objects"]) for hit in hits}["0004.jpg"] == MAX_OBJECTS


def test_boxes_follow_file_names_rather_than_ids(data, tmp_path):
    for image in data["images"]:
        image["file_name"] = f"elsewhere/{image['file_name']}"
    (tmp_path / "boxes.json").write_text(json.dumps(data))
    swapped = Collection(images=(CaptionedImage(id="0", file="0006.jpg"), CaptionedImage(id="6", file="0000.jpg")))
    objects = read_true_boxes(tmp_path / "boxes.json", swapped)
    assert (objects["0"][0].tolist(), objects["6"][0].tolist()) == (["cat"], ["dog"])
    twins = Collection(images=tuple(CaptionedImage(id=name, file=f"{name}/0000.jpg") for name in "ab"))
    with pytest.raises(TernError, match="does not list a, b"):
        read_true_boxes(tmp_path / "boxes.json", twins)


def test_photos_without_captions_are_evaluated_against_judgements(data, siglip, tern, tmp_path):
    tern("prepare", "photos", "--no-captions", "--graphs", "--out", "store")
    (tmp_path / "grades.csv").write_text("0000,0001,3\n0000,0002,3\n")
    command = ("evaluate", f"checkpoint={siglip}", "data.path=store", "out=.")
    assert "no captions" in tern(*command, status=1).err
    tern(*command, "protocol=i2i", "judgements=grades.csv", "relevance=[]", "rerank=graph")
    assert json.loads((tmp_path / "metrics.json").read_text())["graph"]["metrics"] == {"i2i/ndcg_judged": 1}
    assert "9 images" in tern("index", "store", "--out", "index").out


def test_a_text_is_reranked_by_its_own_graph(data, parser, tern):
    tern("prepare", "captions.csv", "--out", "store")
    tern("index", "store", "--out", "index", "--boxes", "boxes.json")
    placed = [found(tern, "index", f"a cat to the {side} of a sofa", "--rerank", "graph") for side in ("left", "right")]
    assert sorted(hit["graph"]["edge"] for hits in placed for hit in hits if hit["id"] == "0002.jpg") == [0, 1]
    hits = found(tern, "index", "two dogs", "--rerank", "graph", "--graph", "weight=1000")
    assert hits[0]["id"] == "0001.jpg"
    assert [hit["graph"]["score"] for hit in hits] == [1, 0.5, 0.5, 0.5, 0, 0, 0, 0, 0]
    nothing = found(tern, "index", "the sky", "--rerank", "graph")
    assert [hit["id"] for hit in nothing] == [hit["id"] for hit in found(tern, "index", "the sky")]


def test_evaluation_reports_before_and_after(data, parser, siglip, tern, tmp_path):
    def evaluate(*overrides, status=0):
        result = tern("evaluate", f"checkpoint={siglip}", "data.path=store", "out=out", *overrides, status=status)
        return result if status else json.loads((tmp_path / "out/metrics.json").read_text())

    tern("prepare", "captions.csv", "--out", "store")
    by_either_name = [evaluate("relevance=[]", f"rerank={name}")["reranked"] for name in ("graph", "phrases")]
    assert by_either_name[0] == by_either_name[1] | {"reranker": "graph"}
    refusal = evaluate("rerank=graph", "protocol=i2i", status=1).err
    assert "holds no graphs. Make it again with --reranker graph." in refusal
    tern("prepare", "captions.csv", "--boxes", "boxes.json", "--out", "store")
    plain, chosen = evaluate("relevance=[rouge_l]"), evaluate("relevance=[rouge_l]", "rerank=graph")
    assert chosen["metrics"] == plain["metrics"]
    assert (chosen["reranked"]["weight"], chosen["reranked"]["weight_is"]) == (0.8, "the default")
    assert "Reranking" in (tmp_path / "out/report.html").read_text()
    off = evaluate("relevance=[]", "rerank=graph", "graph.weight=0")["reranked"]
    assert off["metrics"].items() <= plain["metrics"].items()

    np.save("scores.npy", 1 - np.eye(6))  # a file has no regions, so only the graphs count
    settings = ["scores=scores.npy", "scores_rows=captions", "relevance=[]", "rerank=graph", "graph.weight=1000"]
    tern("evaluate", "data.path=store", "out=out", *settings)
    summary = json.loads((tmp_path / "out/metrics.json").read_text())
    assert summary["metrics"]["t2i/r1"] == 0
    assert summary["reranked"]["metrics"]["t2i/r1"] >= 50  # three captions fit one image alone


def test_image_to_image_metrics_equal_scikit_learns_and_scipys(data, siglip, tern, tmp_path):
    tern("prepare", "captions.csv", "--boxes", "boxes.json", "--out", "store")
    tern("relevance", "store", "--metric", "rouge_l", "--split", "all", "--out", "rouge.npy")
    random, pairs = np.random.default_rng(0), [(q, i) for q in (0, 2, 5) for i in range(9) if i != q]
    grades = random.integers(0, 4, len(pairs))
    rows = (f"{q:04},{i:04}.jpg,{grade}\n" for (q, i), grade in zip(pairs, grades, strict=True))
    (tmp_path / "grades.csv").write_text("".join(rows))
    settings = ["protocol=i2i", "split=all", "depth=4", "judgements=grades.csv", "ratings=grades.csv", "rerank=graph"]
    result = tern("evaluate", f"checkpoint={siglip}", "data.path=store", "out=.", "relevance=[rouge_l]", *settings)
    assert "graph alone" in result.out
    summary, store = json.loads((tmp_path / "metrics.json").read_text()), Store(tmp_path / "store")
    whole = store.whole.astype(float) / np.linalg.norm(store.whole.astype(float), axis=1, keepdims=True)
    gallery = GraphGallery(stored_graphs(store.folder))
    graphs = np.stack([gallery.score_all(gallery.graphs[row], GraphSettings()) for row in np.arange(9)[:, None]])
    others, gains = ~np.eye(9, dtype=bool), 2 ** np.load("rouge.npy") - 1
    for section, scores in [
        (summary, whole @ whole.T),
        (summary["graph"], graphs),
        (summary["reranked"], whole @ whole.T + summary["reranked"]["weight"] * graphs),
    ]:
        listed, relevant = scores[*np.transpose(pairs)], gains[others].reshape(9, 8).any(1)
        ranked = [matrix[others].reshape(9, 8)[relevant] for matrix in (gains, scores)]
        assert section["metrics"] == pytest.approx(
            {
                "i2i/ndcg_rouge_l": ndcg_score(*ranked, k=4),
                "i2i/ndcg_judged": ndcg_score(2 ** grades.reshape(3, 8) - 1, listed.reshape(3, 8), k=4),
                "i2i/spearman": spearmanr(listed.round(6), grades).statistic,
            },
            abs=1e-5,
        )
