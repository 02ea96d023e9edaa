"""benchmarks/gpu.py, rehearsed on a CPU. Its times are checked only against each other, never against a limit."""

import json
import math

import pytest

from tests.support import finish, start

pytestmark = pytest.mark.slow

# A GPU machine may have none of these.
ABSENT = "faiss spacy wandb fastapi uvicorn pyarrow python_calamine rouge_score eccv_caption"
WITHOUT = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT!r}.split()))
sys.path.insert(0, "benchmarks")
import tern.cli.app, tests.cuda.test_real
runpy.run_path("benchmarks/gpu.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    """What it prints and the figures that it writes, with no network and no model on disk."""
    folder = tmp_path_factory.mktemp("kit")
    alone = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder)}
    out, _ = finish(start("-c", WITHOUT, "--device", "cpu", "--small", "--json", folder / "figures.json", **alone))
    return out, json.loads((folder / "figures.json").read_text())


@pytest.fixture
def comparisons(rehearsal):
    return {comparison["label"]: comparison for comparison in rehearsal[1]["comparisons"]}


def test_the_model_learns(rehearsal):
    assert 300 <= rehearsal[1]["rsum"] <= 600


def test_fine_tuning_from_shards_lowers_the_loss_in_both_precisions_as_the_plain_loop_does(rehearsal):
    runs = {(run["trainer"], run["precision"]): run["losses"] for run in rehearsal[1]["fine_tuning"]}
    trainers = ["plain", "tern", "tern with gradient caching"]
    assert list(runs) == [(trainer, precision) for precision in ("bf16", "fp16") for trainer in trainers]
    for losses in runs.values():
        assert len(losses) == 24
        assert sum(losses[-6:]) / 6 < 2 * math.log(16) - 1 < losses[0]  # chance, in both directions of a batch of 16


def test_each_comparison_counts_its_items(comparisons):
    expected = {
        "step of 40 pairs": 40,
        "step of 40 pairs, 5 captions an image": 40,
        "scoring all pairs": 256 * 100,
        "encoding stored images": 32,
        "encoding photos with SigLIP in fp32": 64,
    }
    assert {label: comparisons[label]["items"] for label in expected} == expected


def test_the_arithmetic_of_scoring_is_that_worked_out_by_hand(comparisons):
    """A word and a region of width 64 take 2 x 64 operations. A caption has 8 to 20 words, an image 36 regions."""
    words = comparisons["scoring all pairs"]["tern_flops"] / (2 * 64 * 36 * 100)
    assert words == int(words)
    assert 8 * 256 <= words <= 20 * 256


def test_sharing_images_saves_arithmetic(comparisons):
    shared = comparisons["step of 40 pairs, 5 captions an image"]["tern_flops"]
    assert 0 < shared < comparisons["step of 40 pairs"]["tern_flops"] / 2


def test_the_table_follows_from_the_measurements(rehearsal, comparisons):
    for label, measured in comparisons.items():
        (row,) = (line for line in rehearsal[0].splitlines() if line.startswith(f"| {label} |"))
        plain, ours, ratio, percent = (float(cell.strip(" x%").replace(",", "")) for cell in row.split("|")[2:6])
        assert plain == pytest.approx(measured["items"] / measured["plain_seconds"], abs=0.51)
        assert ours == pytest.approx(measured["items"] / measured["tern_seconds"], abs=0.51)
        assert ratio == pytest.approx(measured["plain_seconds"] / measured["tern_seconds"], abs=0.0051)
        flops_a_second = measured["tern_flops"] / measured["tern_seconds"]
        assert percent == pytest.approx(100 * flops_a_second / measured["product_flops_a_second"], abs=0.51)
