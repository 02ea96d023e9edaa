import json

import faiss
import numpy as np
import pytest

import tern as library
from tern.index import shortlist, shortlist_building
from tern.index.shortlist import Shortlist
from tern.index.shortlist_building import default_factory, filled_index, write_index
from tern.index.tuning import _cheapest_trial, _Trial, exact_neighbours, recalls, tune


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


@pytest.fixture(scope="module")
def space():
    """Images in tight clusters, and texts that lie between them."""
    random = np.random.default_rng(0)
    images = unit(random.normal(size=(32, 16))[random.integers(32, size=4000)] + 0.3 * random.normal(size=(4000, 16)))
    return images, unit(random.normal(size=(600, 16)))


def test_the_structure_follows_the_size():
    assert default_factory(8000, 256) == "Flat"
    assert default_factory(288_000, 768) == "IVF512,PQ192x4fsr,Refine(SQ8)"
    assert default_factory(1_000_000, 250) == "IVF1024,PQ125x4fsr,Refine(SQ8)"


def test_exact_neighbours_over_blocks(space, monkeypatch):
    images, texts = space
    monkeypatch.setattr(shortlist_building, "_VALUES_PER_BLOCK", 16 * 333)  # the last block has fewer than ten
    assert recalls(exact_neighbours(images, texts, 10), np.argsort(-texts @ images.T)[:, :10]).min() == 1
    assert recalls(np.array([[1, 2, -1]]), np.array([[2, 3, 4]])).tolist() == [1 / 3]


@pytest.mark.parametrize("factory", ["IVF32,PQ8x4fsr,Refine(SQ8)", "IVF32,PQ8x4fs,Refine(SQ6)", "IVF32,Flat", "HNSW4"])
def test_a_saved_index_has_the_recall_that_was_reported(factory, space, tmp_path):
    images, texts = space
    index = filled_index(factory, images)
    tuning = tune(index, images, texts, 10, 0.9)
    write_index(index, tmp_path / "index.faiss")
    saved = Shortlist(tmp_path / "index.faiss", images)
    found = np.array([saved.nearest(text, 10) for text in texts[1::2]])
    assert recalls(found, np.argsort(-texts[1::2] @ images.T)[:, :10]).mean() == pytest.approx(tuning.recall, abs=1e-3)
    assert 0.9 <= tuning.recall < 0.99


@pytest.mark.parametrize("factory", ["IVF32,PQ8x4fsr,Refine(SQ8)", "IVF32,Flat", "HNSW16", "Flat"])
def test_a_filter_gives_all_that_were_asked_for_however_few_it_keeps(factory, space, tmp_path, monkeypatch):
    images, texts = space
    index = filled_index(factory, images)
    if factory != "Flat":
        tune(index, images, texts, 10, 0.95)
    write_index(index, tmp_path / "index.faiss")
    saved, chance = Shortlist(tmp_path / "index.faiss", images), np.random.default_rng(0).random(len(images))
    monkeypatch.setattr(shortlist, "EXACT_SCORE_COST", 4000)  # so that so small an index is probed at all
    for mask in (chance < 0.5, chance < 0.05, chance < 0.004, images[:, 0] > 0.3):
        found = np.array([saved.nearest(text, 10, mask) for text in texts[:100]])
        assert mask[found].all()
        assert recalls(found, np.argsort(-np.where(mask, texts[:100] @ images.T, -2))[:, :10]).mean() > 0.9


def test_an_index_is_tuned_with_texts_which_need_deeper_probes(space, train, tern, tmp_path):
    images, texts = space
    train("model=tern", "trainer.max_steps=1")

    def built(name, **arrays):
        np.savez(tmp_path / "vectors.npz", images=images, **arrays)
        printed = tern(
            "index",
            tmp_path / "vectors.npz",
            "--model",
            tmp_path / "run",
            "--out",
            tmp_path / name,
            "--factory",
            "IVF32,Flat",
        ).out
        record = json.loads((tmp_path / name / "index.json").read_text())["images"]
        assert f"recall@10 is {record['recall']:.3f}, with {record['queries']} as queries" in printed
        return int(record["parameters"].removeprefix("nprobe=")), record["queries"]

    assert built("far", captions=texts)[0] > built("near", captions=images[:600])[0]
    assert built("none")[1] == "stock sentences"


def test_an_unreachable_recall_is_reported(space, train, tmp_path, tern):
    train("model=tern", "trainer.max_steps=1")
    np.savez(tmp_path / "vectors.npz", images=space[0])
    result = tern(
        "index",
        tmp_path / "vectors.npz",
        "--model",
        tmp_path / "run",
        "--out",
        tmp_path / "index",
        "--factory",
        "PQ2x4",
    )
    assert "short of 0.95" in result.err
    assert len(library.Index.open(tmp_path / "index")) == 4000


def test_with_faiss_gpu_the_gpu_clusters_and_takes_large_batches_but_no_single_query(space, monkeypatch, tmp_path):
    """A CPU copy stands in for the GPU's."""
    images, texts = space
    copies = []
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 1)
    monkeypatch.setattr(
        faiss, "index_cpu_to_all_gpus", lambda index: copies.append(faiss.clone_index(index)) or copies[-1]
    )
    write_index(filled_index("IVF32,PQ8x4fs", images), tmp_path / "lists.faiss")
    assert copies[0].ntotal == 32
    assert faiss.read_index(str(tmp_path / "lists.faiss")).ntotal == 4000
    monkeypatch.setattr("tern.index.small_flat_index._MAX_VALUES", 1000)
    write_index(filled_index("Flat", images), tmp_path / "flat.faiss")
    flat = Shortlist(tmp_path / "flat.faiss", images)
    exact = np.argsort(-texts @ images.T)[:, :2]
    assert flat.nearest(texts[0], 2).tolist() == exact[0].tolist()
    assert len(copies) == 1  # so the vectors have not even been copied
    assert flat.search(texts, 2)[1].tolist() == exact.tolist()
    copies[1].search = lambda queries, count: "from the GPU"
    assert flat.search(texts, 2) == "from the GPU"
    assert flat.nearest(texts[1], 2).tolist() == exact[1].tolist()


def test_tuning_finds_the_cheapest_trial_without_running_one_of_over_twice_its_cost():
    sweeps = [[_Trial(probes + refined, (probes, refined)) for probes in range(1, 5000)] for refined in (10, 40, 160)]
    tried = []

    def reaches_target(trial):
        tried.append(trial.cost)
        probes, refined = trial.parameters
        return refined > 10 and probes * refined >= 8000

    assert _cheapest_trial(sweeps, reaches_target).parameters == (50, 160)
    assert max(tried) < 2 * 210
    assert _cheapest_trial(sweeps, lambda trial: False).parameters == (4999, 160)


def test_neighbours_that_the_refinement_cannot_tell_apart_are_scored_exactly(space, tmp_path):
    images, texts = space
    index = filled_index("IVF32,PQ8x4fsr,Refine(SQ6)", images)
    faiss.ParameterSpace().set_index_parameters(index, "nprobe=32,k_factor_rf=64")
    write_index(index, tmp_path / "index.faiss")
    saved = Shortlist(tmp_path / "index.faiss", images)
    exact = np.argsort(-texts @ images.T)[:, :10]
    assert recalls(saved.search(texts, 10)[1], exact).mean() < 0.97
    assert recalls(np.array([saved.nearest(text, 10) for text in texts]), exact).mean() > 0.99
