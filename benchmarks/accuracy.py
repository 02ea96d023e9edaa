"""Trains and evaluates each model of the accuracy table in docs/benchmarks.md, and prints the table.

Usage: python benchmarks/accuracy.py STORE OTHER_STORE --out FOLDER [--only RUN ...]

Models train on STORE and are measured on its test split, and on all of OTHER_STORE. Both stores come from the
siglip2 extractor. Finished runs are kept in FOLDER, so the command can be repeated, or shared out with --only.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from measure import print_table, run_tern

from tern.data.relation import Relation
from tern.data.scores import Matrix
from tern.data.store import Store
from tern.evaluation.metrics import bootstrap, intervals, mean_metrics, rank_folds
from tern.evaluation.relevance import METRICS, relevance
from tern.models.inference import score_collection
from tern.models.saving import load_model

# Each model's runs, by name, with their arguments to `tern train`.
MODELS: dict[str, dict[str, list[str]]] = {
    "SigLIP 2, zero-shot": {"zero-shot": []},
    "small TERN": {"tern": ["experiment=small", "model=tern"]},
    "small TERAN": {"teran": ["experiment=small", "model=teran"]},
    "`teran_plus_small`": {"teran_plus": ["experiment=teran_plus_small"]},
    "`siglip2`": {f"siglip2-{seed}": ["experiment=siglip2", f"seed={seed}"] for seed in range(3)},
}
SINGLE, RESCORED = "single vector", "rescored"
RECALLS = [f"{direction}/r{depth}" for direction in ("t2i", "i2t") for depth in (1, 5, 10)]
NDCGS = [f"t2i/ndcg_{name}" for name in METRICS]


def train(store: Path, run: Path, overrides: list[str]) -> float:
    """Core-minutes of the whole command, once a first step has seen to it that the captions are in the cache."""
    common = [f"data.path={store}", "trainer.accelerator=cpu", "data.positives=paired", *overrides]
    with tempfile.TemporaryDirectory() as scratch:
        run_tern("train", *common, f"out={scratch}/run", "trainer.max_steps=1", "validation.images=1")
    shutil.rmtree(run, ignore_errors=True)  # a resumed run would be timed in part
    return run_tern("train", *common, f"out={run}").core_seconds / 60


@torch.no_grad()
def figures(run: Path, store: Store, split: str) -> dict[str, dict]:
    """The metrics by the vectors that an index would hold, and by the whole score where that is another."""
    model, collection = load_model(run, torch.device("cpu")), store.collection.split(split)
    scores = {RESCORED if model.scorer.uses_tokens else SINGLE: score_collection(model, store, collection)}
    if model.scorer.uses_tokens:
        model.score_by_single_vectors()
        scores = {SINGLE: score_collection(model, store, collection)} | scores
    relevances = {name: relevance(name, collection) for name in METRICS}
    found = {}
    for scoring, matrix in scores.items():
        folds = rank_folds(Matrix(matrix), Relation.of(collection, paired=True), relevances)
        found[scoring] = mean_metrics(folds) | {"interval": intervals(bootstrap(folds))["rsum"]}
    return found


def measure(name: str, overrides: list[str], arguments: argparse.Namespace) -> dict:
    record = arguments.out / f"{name}.json"
    if not record.exists():
        run = arguments.out / name if overrides else Path("siglip2")
        minutes = train(arguments.store, run, overrides) if overrides else 0.0
        test = figures(run, Store(arguments.store), "test")
        other = figures(run, Store(arguments.other_store), "all")
        record.write_text(json.dumps({"minutes": minutes, "test": test, "other": other}))
    return json.loads(record.read_text())


def table_row(runs: list[dict], scoring: str, other_baseline: float) -> list[str]:
    """Each figure is the mean over the runs, and so is each end of the interval."""
    test = {key: np.mean([run["test"][scoring][key] for run in runs], axis=0) for key in runs[0]["test"][scoring]}
    other = mean(run["other"][scoring]["rsum"] for run in runs)
    return [
        *(" / ".join(f"{test[key]:.1f}" for key in keys) for keys in (RECALLS[:3], RECALLS[3:])),
        "{:.1f} ({:.1f} to {:.1f})".format(test["rsum"], *test["interval"]),
        " / ".join(f"{test[key]:.3f}" for key in NDCGS),
        f"{other:.1f} ({other - other_baseline:+.1f})",
        f"{mean(run['minutes'] for run in runs):.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("other_store", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    every_run = {name: overrides for runs in MODELS.values() for name, overrides in runs.items()}
    parser.add_argument("--only", nargs="+", choices=every_run, help="measure these runs, and print no table")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    found = {name: measure(name, every_run[name], arguments) for name in arguments.only or every_run}
    for name, run in found.items():
        rsums = ", ".join(f"{scoring} {metrics['rsum']:.2f}" for scoring, metrics in run["test"].items())
        print(f"{name}: {run['minutes']:.1f} core-minutes; rsum {rsums}")
    if arguments.only:
        return
    rows, baseline = [], found["zero-shot"]["other"][SINGLE]["rsum"]
    for model, names in MODELS.items():
        runs = [found[name] for name in names]
        rows += [[model, scoring, *table_row(runs, scoring, baseline)] for scoring in runs[0]["test"]]
    headings = ["t2i R@1 / 5 / 10", "i2t R@1 / 5 / 10", "rsum (95% interval)", "t2i nDCG, ROUGE-L / SPICE"]
    print_table(["model", "score", *headings, f"rsum on {arguments.other_store.name}", "core-minutes"], rows)


if __name__ == "__main__":
    main()
