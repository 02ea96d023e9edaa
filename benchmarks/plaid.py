"""fast-plaid on the vectors that two_stage.py or scale.py exports, with its default settings.

Usage: python benchmarks/plaid.py FILE.npz

fast-plaid pins another torch, so run this in an environment of its own. It does not import tern.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from fast_plaid.search import FastPlaid
from measure import latencies, print_table, resident_megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vectors", type=Path)
    parser.add_argument("--queries", type=int, help="use only the first so many")
    arguments = parser.parse_args()
    arrays = np.load(arguments.vectors)
    queries = torch.from_numpy(arrays["words"]).split(arrays["word_counts"].tolist())[: arguments.queries]
    answers = arrays["answers"][: arguments.queries]  # [queries, 1] own images, or [queries, 10] exhaustive results
    with tempfile.TemporaryDirectory() as scratch:
        plaid, regions, start = (
            FastPlaid(index=scratch, device="cpu"),
            torch.from_numpy(arrays["regions"]),
            time.perf_counter(),
        )
        plaid.create(list(regions))
        figures = {
            "build, seconds": f"{time.perf_counter() - start:.0f}",
            "build, peak MB": f"{resident_megabytes('VmHWM'):,.0f}",
        }
        results, took = latencies(lambda words: plaid.search(words[None], top_k=10, show_progress=False)[0], queries)
    figures["search, p50 and p99 ms"] = "{:.1f}, {:.1f}".format(*np.percentile(took, [50, 99]))
    for k in (1, 5, 10):
        shares = [
            np.isin(own, [image for image, _ in hits[:k]]).mean() for own, hits in zip(answers, results, strict=True)
        ]
        figures[f"answers in the top {k}, %"] = f"{100 * np.mean(shares):.2f}"
    print_table(
        [f"{len(regions):,} images, {len(queries):,} queries", "fast-plaid"], [list(row) for row in figures.items()]
    )


if __name__ == "__main__":
    main()
