"""Compares tern's quickest fine-tuning with sentence-transformers' trainer, from a CSV to the weights, on one core.

Usage: python benchmarks/finetune.py ucm-captions/captions.csv --out FOLDER [--minutes 60] [--only tern|rival]

The table has the columns `image`, `caption` and `split`, and its photos lie in `images` beside it. Short trials choose
the rival's kind of tuning and its learning rate on the val split, and it then trains for the whole time. tern's first
run starts with an empty cache, and gives its cost; its other seeds reuse that cache. The figure is the mean recall on
the test split, under `protocol=paired`.

It takes about three core-hours. Each finished run is kept in FOLDER, so the same command continues.
"""

import argparse
import json
import shutil
from dataclasses import asdict
from pathlib import Path
from statistics import mean
from typing import Any

from measure import print_table, run_python, run_tern

RIVAL = Path(__file__).with_name("finetune_rival.py")
LEARNING_RATES = {"full": (3e-6, 1e-5, 3e-5), "lora": (3e-4, 1e-3, 3e-3)}
TRIAL_FRACTION = 1 / 6  # of the rival's time, for each trial
SEEDS = (0, 1, 2)
RECIPE = ("experiment=finetune", "model.unfrozen_layers=0", "trainer.frozen_precision=int8")
# tern asks for huge pages itself, and the rival gets them too.
ONE_CORE = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "THP_MEM_ALLOC_ENABLE": "1"}


def run_rival(table: Path, out: Path, tuning: str, lr: float, minutes: float, *options: str) -> dict[str, Any]:
    file = out / f"rival-{tuning}-{lr:g}-{minutes:g}.json"
    if not file.exists():
        scores = file.with_suffix(".scores")
        settings = ["--tuning", tuning, "--lr", lr, "--minutes", minutes, *options]
        cost = run_python(RIVAL, table, scores, *settings, **ONE_CORE)
        file.write_text(json.dumps(json.loads(scores.read_text()) | asdict(cost)))
        scores.unlink()
    return json.loads(file.read_text())


def rival_row(table: Path, out: Path, minutes: float) -> list[str]:
    trials = {
        (tuning, lr): run_rival(table, out, tuning, lr, minutes * TRIAL_FRACTION)
        for tuning, rates in LEARNING_RATES.items()
        for lr in rates
    }
    rows = [[tuning, f"{lr:g}", str(trial["steps"]), f"{trial['val']:.1f}"] for (tuning, lr), trial in trials.items()]
    print_table(["trial", "learning rate", "steps", "mean recall on val"], rows)
    tuning, lr = max(trials, key=lambda trial: trials[trial]["val"])
    result = run_rival(table, out, tuning, lr, minutes, "--validations", "2", "--test")
    name = f"sentence-transformers, {tuning} at {lr:g}, {result['steps']} steps"
    return [name, f"{result['test']:.1f}", f"{minutes:.1f}", f"{result['peak_megabytes']:,.0f}"]


def run_finetune(table: Path, out: Path, seed: int) -> dict[str, Any]:
    file = out / f"tern-{seed}.json"
    if not file.exists():
        run, results, cache = out / f"run-{seed}", out / f"results-{seed}", out / "cache"
        if seed == SEEDS[0]:  # a resumed run would look cheaper than it is
            for folder in (run, cache):
                shutil.rmtree(folder, ignore_errors=True)
        shutil.rmtree(results, ignore_errors=True)
        data = f"data.path={table}"
        environment = ONE_CORE | {"TERN_CACHE": str(cache)}
        cost = run_tern("train", data, *RECIPE, f"seed={seed}", f"out={run}", **environment)
        options = ["protocol=paired", "relevance=[]"]
        run_tern("evaluate", data, f"checkpoint={run}", *options, f"out={results}", **environment)
        metrics = json.loads((results / "metrics.json").read_text())["metrics"]
        file.write_text(json.dumps({"test": metrics["rsum"] / 6} | asdict(cost)))
    return json.loads(file.read_text())


def tern_row(table: Path, out: Path) -> list[str]:
    runs = [run_finetune(table, out, seed) for seed in SEEDS]
    recalls = [run["test"] for run in runs]
    recall = f"{mean(recalls):.1f} ({', '.join(f'{value:.1f}' for value in recalls)})"
    return ["tern", recall, f"{runs[0]['core_seconds'] / 60:.1f}", f"{runs[0]['peak_megabytes']:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=60, help="the rival's time, in core-minutes")
    parser.add_argument("--only", choices=("tern", "rival"), help="so that two cores can each take one")
    arguments = parser.parse_args()
    table, out = arguments.table.absolute(), arguments.out.absolute()
    out.mkdir(parents=True, exist_ok=True)

    rows = []
    if arguments.only != "tern":
        rows.append(rival_row(table, out, arguments.minutes))
    if arguments.only != "rival":
        rows.append(tern_row(table, out))
    print_table(["trainer", "mean recall on test", "core-minutes", "peak MB"], rows)


if __name__ == "__main__":
    main()
