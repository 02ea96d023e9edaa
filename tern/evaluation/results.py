"""The folder that `tern evaluate` writes."""

import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from tern.errors import TernError
from tern.evaluation.image_ranking import ImageEvaluation
from tern.evaluation.protocols import Evaluation
from tern.evaluation.report import render_report
from tern.io.files import replacing_file
from tern.io.manifest import FolderFormat

_RESULTS = FolderFormat(kind="metrics", version=1, made_by="`tern evaluate`")
_FILES = ("metrics.json", "report.html", "scores.npy")


def check_results_folder(out: Path) -> None:
    """Refuse an `out` where results would replace files that tern did not write. Other files may lie in it."""
    if out.is_file():
        raise TernError(f"{out} is a file. Give `out` a folder.")
    if not _RESULTS.holds(out) and (foreign := [name for name in _FILES if (out / name).exists()]):
        raise TernError(f"{out / foreign[0]} was not written by tern. Choose another folder.")


def write_results(evaluation: Evaluation | ImageEvaluation, out: Path, *, save_scores: bool) -> None:
    """Write metrics.json, report.html and, if asked, scores.npy. All are complete before any replaces an old one."""
    metrics, report, scores = (out / name for name in _FILES)
    with ExitStack() as stack:
        if save_scores:
            with stack.enter_context(replacing_file(scores)).open("wb") as stream:
                np.save(stream, evaluation.scores)
        stack.enter_context(replacing_file(report)).write_text(render_report(evaluation), encoding="utf-8")
        stack.enter_context(replacing_file(metrics)).write_text(json.dumps(evaluation.summary, indent=2) + "\n")
    if not save_scores:
        scores.unlink(missing_ok=True)  # an earlier evaluation's would pass for this one's
