"""The whole `tern evaluate embeddings=`: its peak memory on a large gallery, and its time beside an earlier release's.

Usage: python benchmarks/evaluation.py memory ../shared/data/coco-5k-captions [--copies 4]
       python benchmarks/evaluation.py time ../shared/data/coco-5k-captions [--release ab59281] [--rounds 3]

Captions are real and vectors synthetic. `memory` repeats the images, with each copy's words rotated by one more place.
In `time` the two sides take turns, after a round that fills each one's cache of relevances.
"""

import argparse
import json
import multiprocessing
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from against_release import ROOT, importing_from, unpack
from measure import Cost, print_table, run_tern

WIDTH, CAPTIONS_AN_IMAGE, NOISE = 256, 5, 4.5  # that noise gives recalls like a real model's
RELEVANCES = {"recalls": "[]", "with ROUGE-L": "[rouge_l]"}


def memory(scratch: Path, source: Path, copies: int) -> None:
    captions = [line.split() for line in (source / "test_caps.txt").read_text("utf-8").splitlines()]
    rotated = [" ".join(words[copy:] + words[:copy]) for copy in range(copies) for words in captions]
    (data := scratch / "data").mkdir()
    (data / "test_caps.txt").write_text("".join(f"{caption}\n" for caption in rotated), "utf-8")
    file, images, rows = _embeddings(scratch, len(rotated)), len(rotated) // CAPTIONS_AN_IMAGE, []
    for label, relevance in RELEVANCES.items():
        cost, _ = _evaluate(scratch, ROOT, f"embeddings={file}", f"data.path={data}", f"relevance={relevance}")
        rows.append([label, f"{cost.peak_megabytes:,.0f}", f"{cost.core_seconds:.0f}"])
    print_table([f"{images:,} images, {len(rotated):,} captions", "peak MB", "core-seconds"], rows)


def time(scratch: Path, source: Path, release: str, rounds: int) -> None:
    earlier = unpack(release, scratch / "release")
    file, rows = _embeddings(scratch, len((source / "test_caps.txt").read_bytes().splitlines())), []
    for label, relevance in RELEVANCES.items():
        overrides = f"embeddings={file}", f"data.path={source}", "protocol=5k", f"relevance={relevance}"
        turns = [[_evaluate(scratch, tree, *overrides) for tree in (earlier, ROOT)] for _ in range(rounds + 1)]
        sides = [[cost for cost, _ in side] for side in zip(*turns[1:], strict=True)]
        before, now = (median(cost.core_seconds for cost in side) for side in sides)
        peaks = " to ".join(f"{max(cost.peak_megabytes for cost in side):,.0f}" for side in sides)
        (_, old), (_, new) = turns[-1]
        difference = max(abs(old[key] - new[key]) for key in old)
        rows.append([label, f"{before:.1f}", f"{now:.1f}", f"{now / before:.2f}", peaks, f"{difference:.0e}"])
    print_table(
        ["", f"{release}: core-seconds", "working tree", "ratio", "peak MB", "largest change in a metric"], rows
    )


def _evaluate(scratch: Path, tree: Path, *overrides: str) -> tuple[Cost, dict[str, float]]:
    out = scratch / f"out-{tree.name}"
    cost = run_tern("evaluate", *overrides, f"out={out}", TERN_CACHE=str(scratch / "cache"), **importing_from(tree))
    return cost, json.loads((out / "metrics.json").read_text())["metrics"]


def _embeddings(scratch: Path, captions: int) -> Path:
    """Made in a process of its own, since a child's peak counts what its parent held when it started."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(_write_embeddings, (file := scratch / "embeddings.npz", captions))
    return file


def _write_embeddings(file: Path, captions: int) -> None:
    random = np.random.default_rng(0)
    images = random.standard_normal((captions // CAPTIONS_AN_IMAGE, WIDTH), dtype=np.float32)
    noise = NOISE * random.standard_normal((captions, WIDTH), dtype=np.float32)
    np.savez(file, images=images, captions=images.repeat(CAPTIONS_AN_IMAGE, axis=0) + noise)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["memory", "time"])
    parser.add_argument("source", type=Path)
    parser.add_argument("--copies", type=int, default=4)
    parser.add_argument("--release", default="ab59281", help="any git revision")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.copies) < 1:
        parser.error("--rounds and --copies must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.measure == "memory":
            memory(Path(scratch), arguments.source, arguments.copies)
        else:
            time(Path(scratch), arguments.source, arguments.release, arguments.rounds)


if __name__ == "__main__":
    main()
