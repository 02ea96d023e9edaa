"""The cost of a whole relevance matrix from a cold cache, beside a plain Python loop and `rouge-score`.

Usage: python benchmarks/relevance.py ../shared/data/coco-5k-captions

Each matrix is made by the whole `tern relevance` command with empty caches, so its time includes imports,
compilation and writing. The rivals are timed on a sample of cells, on which they must agree with tern.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from measure import Cost, print_table, run_tern

from tern.data.captions import read_captions
from tern.data.collection import Collection
from tern.evaluation.relevance import RelevanceOptions, relevance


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


def time_rival(
    score: Callable[[str, Sequence[str]], float], collection: Collection, sample: np.ndarray, expected: np.ndarray
) -> float:
    """The core-seconds of the sampled cells, scaled to the whole matrix."""
    pairs = [(collection.captions[row], collection.images[column].captions) for row, column in sample]
    start = time.process_time()
    cells = [score(*pair) for pair in pairs]
    took = time.process_time() - start
    np.testing.assert_allclose(cells, expected[*sample.T], atol=1e-6)
    return took * expected.size / len(sample)


def time_command(source: Path, metric: str, scratch: Path) -> Cost:
    caches = {"TERN_CACHE": str(scratch / metric), "NUMBA_CACHE_DIR": str(scratch / metric)}
    return run_tern("relevance", source, "--metric", metric, "--out", scratch / f"{metric}.npy", **caches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--samples", type=int, default=20_000, help="cells on which to time the rivals")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        costs = {metric: time_command(arguments.source, metric, scratch) for metric in ("rouge_l", "spice")}
        from rouge_score.rouge_scorer import RougeScorer  # only now: a child's peak counts its parent's memory

        collection, paper = read_captions(arguments.source).split("test"), np.load(scratch / "rouge_l.npy")
        sample = np.random.default_rng(0).integers(paper.shape, size=(arguments.samples, 2))
        os.environ["TERN_CACHE"], scorer = folder, RougeScorer(["rougeL"])
        theirs = relevance("rouge_l", collection, RelevanceOptions(rouge_variant="rouge-score")).matrix
        rivals = {
            "Python loop": time_rival(plain_rouge_l, collection, sample, paper),
            "rouge-score": time_rival(
                lambda text, references: scorer.score_multi(references, text)["rougeL"].fmeasure,
                collection,
                sample,
                theirs,
            ),
        }
    print(f"{len(paper):,} captions x {len(collection):,} images on {os.cpu_count()} cores\n")
    rows = [
        [name, f"{c.seconds:.1f}", f"{c.core_seconds:.1f}", f"{c.peak_megabytes:,.0f}"] for name, c in costs.items()
    ]
    print_table(["tern relevance --metric", "seconds", "core-seconds", "peak MB"], rows)
    rows = [[name, f"{took:,.0f}", f"{took / costs['rouge_l'].core_seconds:,.0f}x"] for name, took in rivals.items()]
    print_table(["ROUGE-L rival", "core-seconds", "tern's rate per core"], rows)


if __name__ == "__main__":
    main()
