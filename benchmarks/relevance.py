"""The cost of a whole relevance matrix from a cold cache, beside a plain Python loop and `rouge-score`.

Usage: python benchmarks/relevance.py ../shared/data/coco-5k-captions/test_caps.txt

The file has one caption a line, five to an image. Each matrix is made by a fresh process with empty caches,
so its time includes imports, compilation and writing. The rivals are timed on a sample of cells, on which
they must agree with tern.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tern.data.collection import CaptionedImage, Collection
from tern.evaluation.relevance import RelevanceOptions, relevance

CAPTIONS_PER_IMAGE = 5


@dataclass(frozen=True)
class Run:
    core_seconds: float
    seconds: float
    peak_megabytes: float
    cells: np.ndarray  # [samples]


def read_collection(file: Path, images: int | None) -> Collection:
    captions = file.read_text(encoding="utf-8").splitlines()
    starts = range(0, len(captions), CAPTIONS_PER_IMAGE)[:images]
    groups = (tuple(captions[start : start + CAPTIONS_PER_IMAGE]) for start in starts)
    return Collection(
        images=tuple(CaptionedImage(id=str(n), captions=group) for n, group in enumerate(groups))
    )


def plain_lcs(query: list[str], reference: list[str]) -> int:
    table = [[0] * (len(reference) + 1) for _ in range(len(query) + 1)]
    for i, word in enumerate(query):
        for j, other in enumerate(reference):
            table[i + 1][j + 1] = table[i][j] + 1 if word == other else max(table[i][j + 1], table[i + 1][j])
    return table[-1][-1]


def plain_rouge_l(caption: str, references: Sequence[str]) -> float:
    query, word_lists = caption.lower().split(" "), [reference.lower().split(" ") for reference in references]
    common = [plain_lcs(query, words) for words in word_lists]
    precision = max(common) / len(query)
    recall = max(length / len(words) for length, words in zip(common, word_lists, strict=True))
    return (1 + 1.2**2) * precision * recall / (recall + 1.2**2 * precision) if precision else 0.0


def rouge_score_rouge_l() -> Callable[[str, Sequence[str]], float]:
    from rouge_score.rouge_scorer import RougeScorer  # here, so that tern's processes do not pay for it

    scorer = RougeScorer(["rougeL"])
    return lambda caption, references: scorer.score_multi(references, caption)["rougeL"].fmeasure


def time_rival(
    score: Callable[[str, Sequence[str]], float], collection: Collection, sample: np.ndarray
) -> Run:
    """Time the sampled cells, and scale the time to the whole matrix."""
    pairs = [(collection.captions[row], collection.images[column].captions) for row, column in sample]
    start = time.process_time()
    cells = np.array([score(*pair) for pair in pairs])
    whole = (time.process_time() - start) * len(collection.captions) * len(collection) / len(sample)
    return Run(whole, whole, float("nan"), cells)


def time_tern(metric: str, options: RelevanceOptions, collection: Collection, sample: np.ndarray) -> Run:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TERN_CACHE=cache, NUMBA_CACHE_DIR=cache)
        start = time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            core_seconds, peak, cells = process.submit(_compute, metric, options, collection, sample).result()
        return Run(core_seconds, time.perf_counter() - start, peak, cells)


def _compute(
    metric: str, options: RelevanceOptions, collection: Collection, sample: np.ndarray
) -> tuple[float, float, np.ndarray]:
    matrix = relevance(metric, collection, options).matrix
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.process_time(), peak, matrix[*sample.T]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("captions", type=Path)
    parser.add_argument("--images", type=int, help="use only the first so many")
    parser.add_argument("--samples", type=int, default=20_000, help="cells on which to time the rivals")
    arguments = parser.parse_args()
    collection = read_collection(arguments.captions, arguments.images)
    shape = len(collection.captions), len(collection)
    sample = np.random.default_rng(0).integers(shape, size=(arguments.samples, 2))

    print(f"{shape[0]:,} captions x {shape[1]:,} images on {os.cpu_count()} cores\n")
    print("| matrix | core-seconds | seconds | peak MB | rival | its core-seconds | rate per core |")
    print("|---|---|---|---|---|---|---|")
    rivals = {"paper": ("Python loop", plain_rouge_l), "rouge-score": ("rouge-score", rouge_score_rouge_l())}
    for variant, (name, score) in rivals.items():
        ours = time_tern("rouge_l", RelevanceOptions(rouge_variant=variant), collection, sample)
        rival = time_rival(score, collection, sample)
        np.testing.assert_allclose(ours.cells, rival.cells, atol=1e-6)
        ratio = rival.core_seconds / ours.core_seconds
        print(f"| ROUGE-L, {variant} | {_costs(ours)} | {name} | {rival.core_seconds:,.0f} | {ratio:,.0f}x |")
    spice = time_tern("spice", RelevanceOptions(), collection, sample)
    print(f"| SPICE | {_costs(spice)} | | | |")


def _costs(run: Run) -> str:
    return f"{run.core_seconds:.1f} | {run.seconds:.1f} | {run.peak_megabytes:,.0f}"


if __name__ == "__main__":
    main()
