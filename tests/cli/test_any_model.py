"""Score files, words and regions, ensembles, and what an evaluation says of its model."""

import csv
import json

import numpy as np
import pytest
import torch

from tern.data.ragged import Ragged
from tern.models.encoding import Encoding
from tests.support import looped_scores


@pytest.fixture
def evaluate(tern, store, tmp_path):
    """On the toy store's test split. Returns metrics.json, or the error."""

    def run(*overrides, data=store.folder, status=0):
        result = tern(
            "evaluate", f"data.path={data}", f"out={tmp_path / 'out'}", "relevance=[rouge_l]", *overrides, status=status
        )
        return result.err if status else json.loads((tmp_path / "out/metrics.json").read_text())

    return run


def saved(file, matrix):
    np.save(file, matrix)
    return file


@pytest.mark.parametrize("sign", [1, -1])
def test_distances_get_a_warning(sign, tern, tmp_path):
    (tmp_path / "test_caps.txt").write_text("".join(f"caption {number}\n" for number in range(100)))
    file = saved(tmp_path / "s.npy", sign * np.eye(20).repeat(5, axis=0))
    result = tern(
        "evaluate",
        f"scores={file}",
        f"data.path={tmp_path / 'test_caps.txt'}",
        f"out={tmp_path / 'out'}",
        "relevance=[]",
    )
    assert ("negate distances" in result.err) == (sign < 0)


@pytest.mark.parametrize("turn", [np.asarray, np.transpose, lambda array: np.ascontiguousarray(array.T)])
@pytest.mark.parametrize(("name", "folds"), [("full", "null"), ("five_folds", 5)])
def test_the_authors_figures_from_a_matrix_either_way_round(name, folds, turn, shared, evaluate, tmp_path):
    golden = shared / "golden" / "evaluation"
    vectors, expected = np.load(golden / "embeddings.npz"), json.loads((golden / "expected.json").read_text())[name]
    file = saved(tmp_path / "sims.npy", turn(vectors["captions"] @ vectors["images"].T))
    metrics = evaluate(f"scores={file}", "protocol=paired", f"folds={folds}", data=golden / "captions.json")["metrics"]
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-6)


def test_a_square_matrix_needs_saying_and_others_are_refused(evaluate, tmp_path):
    (data := tmp_path / "c.csv").write_text("image,caption\na.jpg,red dog\nb.jpg,blue dog\n")
    given = f"scores={saved(tmp_path / 's.npy', [[3, 2], [4, 5]])}"
    assert "scores_rows=captions" in evaluate(given, data=data, status=1)
    for rows, expected in (("captions", [100, 50]), ("images", [50, 100])):
        metrics = evaluate(given, f"scores_rows={rows}", data=data)["metrics"]
        assert [metrics["t2i/r1"], metrics["i2t/r1"]] == expected
    for matrix, message in (
        (np.ones((2, 3)), "is 2 x 3, but the split needs 2 captions x 2 images"),
        (np.ones(4), "no matrix"),
        ({"sims": np.eye(2)}, "pickled"),
        ([[1, np.nan], [0, 1]], "caption 0 and image 1 is nan"),
    ):
        saved(tmp_path / "s.npy", matrix)
        assert message in evaluate(given, "scores_rows=captions", data=data, status=1)


def test_saved_scores_are_not_lost_by_evaluating_them_in_place(evaluate, tmp_path):
    (data := tmp_path / "c.csv").write_text("image,caption\na.jpg,dog\nb.jpg,cat\nb.jpg,kitten\n")
    evaluate(f"scores={saved(tmp_path / 's.npy', np.eye(3, 2))}", "save_scores=true", data=data)
    assert "would replace" in evaluate(f"scores={tmp_path / 'out/scores.npy'}", data=data, status=1)
    np.testing.assert_array_equal(np.load(tmp_path / "out/scores.npy"), np.eye(3, 2))


def test_every_query_is_in_the_table_as_text(evaluate, tmp_path):
    (data := tmp_path / "c.csv").write_text("image,caption\na.jpg,=SUM(A1)\n@b.jpg,blue dog\n@b.jpg,blue\n")
    evaluate(f"scores={saved(tmp_path / 's.npy', [[1, 2], [0, 3], [-np.inf, 0.5]])}", data=data)
    rows = list(csv.DictReader((tmp_path / "out/queries.csv").read_text("utf-8-sig").splitlines()))
    assert [[row[key] for key in ("direction", "query", "text", "rank", "result_1", "score_1")] for row in rows] == [
        ["t2i", "a.jpg#0", "'=SUM(A1)", "2", "'@b.jpg", "2"],
        ["t2i", "'@b.jpg#0", "blue dog", "1", "'@b.jpg", "3"],
        ["t2i", "'@b.jpg#1", "blue", "1", "'@b.jpg", "0.5"],
        ["i2t", "a.jpg", "", "1", "a.jpg#0", "1"],
        ["i2t", "'@b.jpg", "", "1", "'@b.jpg#0", "3"],
    ]
    (tmp_path / "out/queries.csv").write_text("mine")
    assert "not written by tern" in evaluate(f"scores={tmp_path / 's.npy'}", data=data, status=1)


@pytest.mark.parametrize("pooling", ["MrSw", "MwSr", "Symm", "MrAVGw"])
def test_words_and_regions_are_pooled_as_the_papers_say(pooling, evaluate, store, tmp_path):
    test, random = store.collection.split("test"), np.random.default_rng(0)
    counts = [random.integers(1, 5, count) for count in (len(test.captions), len(test))]
    padded = [random.normal(size=(len(array), 4, 6)) for array in counts]
    words, regions = (array[np.arange(4) < n[:, None]] for array, n in zip(padded, counts, strict=True))
    np.savez(
        file := tmp_path / "e.npz", words=padded[0], word_counts=counts[0], regions=regions, region_counts=counts[1]
    )
    assert "names no pooling" in evaluate(f"embeddings={file}", status=1)
    evaluate(f"embeddings={file}", f"pooling={pooling}", "save_scores=true")
    units = (torch.nn.functional.normalize(torch.tensor(array)) for array in (words, regions))
    encodings = (Encoding(None, Ragged(array, n)) for array, n in zip(units, counts, strict=True))
    np.testing.assert_allclose(np.load(tmp_path / "out/scores.npy"), looped_scores(*encodings, pooling), atol=1e-5)
    np.savez(file, words=words[1:], word_counts=counts[0], regions=regions, region_counts=counts[1])
    assert f"[{len(words)}, width]" in evaluate(f"embeddings={file}", f"pooling={pooling}", status=1)


@pytest.mark.parametrize("settings", [[], ["model.distill=true"]])
def test_pooling_cls_scores_a_run_by_the_vectors_that_it_exports(settings, train, evaluate, tern, store, tmp_path):
    run, file = tmp_path / "run", tmp_path / "vectors.npz"
    train("model=teran", "trainer.max_steps=1", *settings)
    tern("export", store.folder, "--model", run, "--out", file)

    def scores(*given):
        evaluate(*given, "save_scores=true")
        return np.load(tmp_path / "out/scores.npy")

    expected = scores(f"embeddings={file}")
    assert not np.allclose(scores(f"checkpoint={run}"), expected, atol=1e-2)
    np.testing.assert_allclose(scores(f"checkpoint={run}", "pooling=cls"), expected, atol=1e-5)
    assert "by its single vectors alone" in (tmp_path / "out/report.html").read_text()
    assert "as it was trained to" in evaluate(f"checkpoint={run}", "pooling=MwSr", status=1)


@pytest.mark.slow
def test_an_ensemble_is_the_mean_of_its_scores_and_says_where_it_came_from(train, evaluate, tmp_path, monkeypatch):
    runs, each = [tmp_path / "model=tern,seed=3", tmp_path / "model=teran,seed=3"], []
    for run in runs:
        train(*run.name.split(","), "trainer.max_steps=2", out=run)
        evaluate(f"checkpoint={run}", "save_scores=true")
        each.append((tmp_path / "out/scores.npy").rename(tmp_path / f"{len(each)}.npy"))
    held = evaluate(f"checkpoint=[{runs[0]},{runs[1]}]", "save_scores=true")
    np.testing.assert_allclose(np.load(tmp_path / "out/scores.npy"), (np.load(each[0]) + np.load(each[1])) / 2)
    assert evaluate(f"scores=[{tmp_path}/*.npy]")["metrics"] == held["metrics"]
    first = held["origin"]["models"][0]
    assert (first["path"], first["seed"], first["step"], first["settings"]["optim"]["lr"]) == (str(runs[0]), 3, 2, 5e-3)
    assert torch.__version__.startswith(held["origin"]["versions"]["torch"])

    # As for data that is too large to hold a matrix of, or to cache its relevances.
    monkeypatch.setattr("tern.evaluation.pipeline._MOST_HELD_CELLS", 0)
    monkeypatch.setattr("tern.evaluation.relevance.matrices._MOST_CACHED_CELLS", 0)
    monkeypatch.setattr("tern.data.scores.ROWS_AT_ONCE", 4)
    monkeypatch.setenv("TERN_CACHE", str(tmp_path / "cache"))
    assert evaluate(f"checkpoint=[{runs[0]},{runs[1]}]")["metrics"] == pytest.approx(held["metrics"])
    assert not list(tmp_path.glob("cache/relevance/*"))
