"""The folder that `tern evaluate` writes."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from tern.errors import TernError
from tern.evaluation.image_ranking import ImageEvaluation
from tern.evaluation.protocols import METRICS_VERSION, Evaluation
from tern.evaluation.query_table import is_query_table, write_queries
from tern.evaluation.report import render_report
from tern.io.files import replacing_file
from tern.io.manifest import FolderFormat

RESULTS = FolderFormat(kind="metrics", version=METRICS_VERSION, made_by="`tern evaluate`")
QUERIES = "queries.csv"
_FILES = ("metrics.json", "report.html", QUERIES, "scores.npy")


def check_results_folder(out: Path, inputs: Sequence[Path] = ()) -> None:
    """Refuse an `out` where results would replace files that tern did not write. Other files may lie in it."""
    if out.is_file():
        raise TernError(f"{out} is a file. Give `out` a folder.")
    if any(file.resolve() == (out / "scores.npy").resolve() for file in inputs):
        raise TernError(f"The results would replace {out / 'scores.npy'}, which is evaluated. Choose another `out`.")
    # tern 0.1 wrote no table, so one beside its results is the user's.
    theirs = [QUERIES] if (out / QUERIES).exists() and not is_query_table(out / QUERIES) else []
    if not RESULTS.holds(out):
        theirs += [name for name in _FILES if name != QUERIES and (out / name).exists()]
    if theirs:
        raise TernError(f"{out / theirs[0]} was not written by tern. Choose another folder.")


def write_results(evaluation: Evaluation | ImageEvaluation, out: Path, matrix: np.ndarray | None) -> None:
    """Write the files, with scores.npy if there is a `matrix`. All are complete before any replaces an old one."""
    metrics, report, queries, scores = (out / name for name in _FILES)
    with ExitStack() as stack:
        if matrix is not None:
            with stack.enter_context(replacing_file(scores)).open("wb") as stream:
                np.save(stream, matrix.astype(np.float32, copy=False))
        digest = write_queries(evaluation, stack.enter_context(replacing_file(queries)))
        summary = evaluation.summary | {"ranks_sha256": digest}
        page = render_report(evaluation)
        stack.enter_context(replacing_file(report)).write_text(page, encoding="utf-8", errors="backslashreplace")
        stack.enter_context(replacing_file(metrics)).write_text(json.dumps(summary, indent=2) + "\n")
    if matrix is None:
        scores.unlink(missing_ok=True)  # an earlier evaluation's would pass for this one's
