"""Writes an evaluation's folder: metrics.json, report.html, queries.csv and, if asked for, scores.npy."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from tern.errors import TernError
from tern.evaluation.metrics_format import QUERIES, RESULTS
from tern.evaluation.query_table import Evaluation, is_query_table, write_queries
from tern.evaluation.report import render_report
from tern.io.files import replacing_file

_METRICS = "metrics.json"
_REPORT = "report.html"
_SCORES = "scores.npy"


def check_results_folder(out: Path, inputs: Sequence[Path] = ()) -> None:
    """Refuse an `out` where results would replace files that tern did not write. Unrelated files are allowed."""
    if out.is_file():
        raise TernError(f"{out} is a file. Give `out` a folder.")
    if any(file.resolve() == (out / _SCORES).resolve() for file in inputs):
        raise TernError(f"The results would replace {out / _SCORES}, which is evaluated. Choose another `out`.")
    foreign = []
    # Old evaluations have no queries.csv, so a metrics.json beside one proves nothing. Check its headings instead.
    if (out / QUERIES).exists() and not is_query_table(out / QUERIES):
        foreign.append(QUERIES)
    if not RESULTS.holds(out):
        foreign += [name for name in (_METRICS, _REPORT, _SCORES) if (out / name).exists()]
    if foreign:
        raise TernError(f"{out / foreign[0]} was not written by tern. Choose another folder.")


def write_results(evaluation: Evaluation, out: Path, matrix: np.ndarray | None) -> None:
    """Write the files, with scores.npy if there is a `matrix`. All are complete before any replaces an old one."""
    with ExitStack() as stack:

        def draft_of(name: str) -> Path:
            return stack.enter_context(replacing_file(out / name))

        if matrix is not None:
            with draft_of(_SCORES).open("wb") as stream:
                np.save(stream, matrix.astype(np.float32, copy=False))
        ranks_sha256 = write_queries(evaluation, draft_of(QUERIES))
        summary = evaluation.summary | {"ranks_sha256": ranks_sha256}
        draft_of(_REPORT).write_text(render_report(evaluation), encoding="utf-8", errors="backslashreplace")
        draft_of(_METRICS).write_text(json.dumps(summary, indent=2) + "\n")
    if matrix is None:
        (out / _SCORES).unlink(missing_ok=True)  # an earlier evaluation's scores would be mistaken for these
