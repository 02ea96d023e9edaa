"""Writes queries.csv, with every query's rank, nDCG and top results, and reads it back for comparisons."""

import csv
import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tern.errors import TernError
from tern.evaluation.contrast.evaluation import ContrastEvaluation
from tern.evaluation.contrast.item_table import item_rows, item_samples
from tern.evaluation.cross_modal import CrossModalEvaluation
from tern.evaluation.image_to_image import ImageEvaluation, Statistic, top_other_images
from tern.evaluation.metrics import bootstrap
from tern.evaluation.metrics_format import QueryRows, upgrade_query_rows
from tern.evaluation.outcomes import RECALL_DEPTHS, TOP_RESULTS, Fold, QueryOutcomes, TopResults
from tern.evaluation.task import EvaluationTask
from tern.io.text import spreadsheet_text

Evaluation = CrossModalEvaluation | ImageEvaluation | ContrastEvaluation

_DIGESTED_COLUMNS = ("direction", "fold", "image", "rank", "metric", "reranked_rank")  # the last two are contrast's
_FIRST_HEADINGS = ("direction", "fold", "query", "image", "text", "rank")


def is_query_table(file: Path) -> bool:
    """Whether the file begins with this table's headings."""
    with file.open("rb") as stream:
        return ",".join(_FIRST_HEADINGS).encode() in stream.read(100)


def write_queries(evaluation: Evaluation, file: Path) -> str:
    """Write the table. Returns a SHA-256 of its ranks in order, with which `read_samples` detects a changed table."""
    headings, rows = _headings_and_rows(evaluation)
    digest = hashlib.sha256()
    with file.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream:
        table = csv.DictWriter(stream, headings)
        table.writeheader()
        for row in rows:
            table.writerow(row)
            digest.update(_digested(row))
    return digest.hexdigest()


def read_samples(file: Path, summary: Mapping[str, Any], *, reranked: bool = False) -> dict[str, np.ndarray]:
    """The bootstrap samples of each metric that the table holds. `summary` is the metrics.json beside it.

    Only for contrast items does it hold the `reranked` outcomes too. A damaged table raises ValueError or LookupError.
    """
    groups: QueryRows = defaultdict(list)
    digest = hashlib.sha256()
    with file.open(encoding="utf-8-sig", newline="") as stream:
        table = csv.DictReader(stream, restval="")
        headings = [name for name in table.fieldnames or () if not name.startswith(("result_", "score_", "text"))]
        for row in table:
            groups[row["direction"], row["fold"]].append({name: row[name] for name in headings})
            digest.update(_digested(row))
    # Two models' samples are paired by the order of the rows, which a spreadsheet changes with one click.
    if digest.hexdigest() != summary["ranks_sha256"]:
        raise TernError(f"{file} was sorted, edited or cut short since it was written. Run `tern evaluate` again.")
    upgrade_query_rows(groups, summary)

    if summary["protocol"] == "contrast":
        return item_samples(groups["contrast", "1"], reranked=reranked)
    ndcgs = [name for name in headings if name.startswith("ndcg_")]
    if ("i2i", "1") in groups:
        return {f"i2i/{name}": Statistic.mean_of(_column(groups["i2i", "1"], name)).samples() for name in ndcgs}
    folds: dict[str, Fold] = defaultdict(dict)
    for (direction, fold), rows in groups.items():
        folds[fold][direction] = QueryOutcomes(
            queries=np.arange(len(rows)),
            clusters=np.array([int(row["cluster"]) - 1 for row in rows]),
            ranks=_column(rows, "rank", if_empty="inf") - 1,
            recalls={k: _column(rows, f"hit_{k}") for k in RECALL_DEPTHS},
            precisions=_column(rows, "average_precision") if "average_precision" in headings else None,
            ndcg={name.removeprefix("ndcg_"): _column(rows, name)[:, None] for name in ndcgs},
            top=TopResults(np.empty(0), np.empty(0)),
        )
    return bootstrap(list(folds.values()))


def _digested(row: Mapping[str, str]) -> bytes:
    line = ",".join(row[name] for name in _DIGESTED_COLUMNS if name in row)
    return f"{line}\n".encode(errors="backslashreplace")


def _headings_and_rows(evaluation: Evaluation) -> tuple[list[str], Iterable[dict[str, str]]]:
    if isinstance(evaluation, ContrastEvaluation):
        items = list(item_rows(evaluation))
        return list(dict.fromkeys([*_FIRST_HEADINGS, *items[0]])), items
    groups = _outcomes_by_direction_and_fold(evaluation)
    number_headings = list(_number_columns(next(iter(groups.values()))))
    headings = [*_FIRST_HEADINGS, *(name for name in number_headings if name.startswith("ndcg_"))]
    for rank in range(1, TOP_RESULTS + 1):
        headings += [f"result_{rank}", f"score_{rank}"]
    headings += [name for name in number_headings if name not in headings]
    rows = (
        {"direction": direction, "fold": str(fold), **cells}
        for (direction, fold), outcomes in groups.items()
        for cells in _rows(direction, outcomes, evaluation.task)
    )
    return headings, rows


def _outcomes_by_direction_and_fold(
    evaluation: CrossModalEvaluation | ImageEvaluation,
) -> dict[tuple[str, int], QueryOutcomes]:
    """The outcomes by (direction, fold), in the table's order. Folds count from 1."""
    if isinstance(evaluation, CrossModalEvaluation):
        return {
            (direction, number): fold[direction]
            for direction in evaluation.folds[0]
            for number, fold in enumerate(evaluation.folds, start=1)
        }
    images = np.arange(len(evaluation.scores))
    outcomes = QueryOutcomes(
        queries=images,
        clusters=images,
        ranks=np.full(len(images), np.inf),  # image queries have no right answer, and so no rank
        ndcg={name: values[:, None] for name, values in evaluation.truth.ndcgs(evaluation.scores).items()},
        top=top_other_images(evaluation.scores),
    )
    return {("i2i", 1): outcomes}


def _number_columns(outcomes: QueryOutcomes) -> dict[str, np.ndarray]:
    """The table's numeric columns, each [queries], by their headings."""
    columns = {f"ndcg_{name}": curves[:, -1] for name, curves in outcomes.ndcg.items()}
    columns |= {f"hit_{k}": outcomes.recalls[k] for k in RECALL_DEPTHS if k in outcomes.recalls}
    if outcomes.precisions is not None:
        columns["average_precision"] = outcomes.precisions
    columns["cluster"] = outcomes.clusters + 1
    return columns


def _rows(direction: str, outcomes: QueryOutcomes, task: EvaluationTask) -> Iterator[dict[str, str]]:
    queries = task.queries
    columns = _number_columns(outcomes)
    image_ids = [spreadsheet_text(image_id) for image_id in task.collection.image_ids]
    text_ids = [spreadsheet_text(text_id) for text_id in queries.ids]
    result_ids = text_ids if direction == "i2t" else image_ids
    for position, query in enumerate(outcomes.queries.tolist()):
        if direction == "t2i":
            image = "" if queries.are_judged else image_ids[task.collection.caption_images[query]]
            row = {"query": text_ids[query], "image": image, "text": spreadsheet_text(queries.texts[query])}
        else:
            row = {"query": image_ids[query], "image": image_ids[query]}
        row["rank"] = _format_number(outcomes.ranks[position] + 1)
        row |= {name: _format_number(values[position]) for name, values in columns.items()}
        results = zip(outcomes.top.items[position].tolist(), outcomes.top.scores[position].tolist(), strict=True)
        for rank, (item, score) in enumerate(results, start=1):
            was_not_found = task.protocol.texts_only and score == -math.inf
            if not was_not_found:
                row[f"result_{rank}"] = result_ids[item]
                row[f"score_{rank}"] = f"{score:.6g}"
        yield row


def _format_number(value: float) -> str:
    return f"{value:.10g}" if math.isfinite(value) else ""


def _column(rows: list[dict[str, str]], heading: str, if_empty: str = "nan") -> np.ndarray:
    return np.array([float(row[heading] or if_empty) for row in rows])
