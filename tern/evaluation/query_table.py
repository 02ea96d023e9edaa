"""`queries.csv`: every query's rank, nDCG and top results. `tern compare` reads its intervals from it."""

import csv
import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tern.errors import TernError
from tern.evaluation.image_ranking import ImageEvaluation, Measure
from tern.evaluation.metrics import bootstrap
from tern.evaluation.outcomes import RECALL_DEPTHS, TOP_RESULTS, Fold, Outcomes, Top
from tern.evaluation.protocols import Evaluation, Setup
from tern.io.text import spreadsheet_text

_DIGESTED = "{direction},{fold},{image},{rank}\n"
_HEADINGS = ("direction", "fold", "query", "image", "text", "rank")


def is_query_table(file: Path) -> bool:
    with file.open("rb") as stream:
        return ",".join(_HEADINGS).encode() in stream.read(100)


def write_queries(evaluation: Evaluation | ImageEvaluation, file: Path) -> str:
    """Returns a SHA-256 of the ranks in their order, by which `read_samples` knows the table again."""
    digest, setup = hashlib.sha256(), evaluation.setup
    if isinstance(evaluation, Evaluation):
        folds = list(enumerate(evaluation.folds, 1))
        sides = [(way, number, fold[way]) for way in evaluation.folds[0] for number, fold in folds]
    else:
        images, top = np.arange(len(evaluation.scores)), evaluation.top(evaluation.scores)
        ndcg = {name: values[:, None] for name, values in evaluation.ndcgs.items()}
        ranks = np.full(len(images), np.inf)
        sides = [("i2i", 1, Outcomes(queries=images, clusters=images, ranks=ranks, ndcg=ndcg, top=top))]
    results = [f"{kind}_{place}" for place in range(1, TOP_RESULTS + 1) for kind in ("result", "score")]
    figures = _figures(sides[0][2])
    headings = [*_HEADINGS, *(name for name in figures if name.startswith("ndcg_")), *results]
    headings += [name for name in figures if name not in headings]
    with file.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream:
        table = csv.DictWriter(stream, headings)
        table.writeheader()
        for direction, fold, outcomes in sides:
            for row in _rows(direction, outcomes, setup):
                table.writerow(row := {"direction": direction, "fold": str(fold), **row})
                digest.update(_DIGESTED.format_map(row).encode(errors="backslashreplace"))
    return digest.hexdigest()


def _figures(outcomes: Outcomes) -> dict[str, np.ndarray]:
    """[queries] for each column of numbers."""
    figures = {f"ndcg_{name}": curves[:, -1] for name, curves in outcomes.ndcg.items()}
    figures |= {f"hit_{k}": outcomes.recalls[k] for k in RECALL_DEPTHS if k in outcomes.recalls}
    if outcomes.precisions is not None:
        figures["average_precision"] = outcomes.precisions
    return figures | {"cluster": outcomes.clusters + 1}


def _rows(direction: str, outcomes: Outcomes, setup: Setup) -> Iterator[dict[str, str]]:
    collection, queries, figures = setup.collection, setup.queries, _figures(outcomes)
    images, texts = ([*map(spreadsheet_text, ids)] for ids in (collection.image_ids, queries.ids))
    results = texts if direction == "i2t" else images
    for place, query in enumerate(outcomes.queries.tolist()):
        if direction == "t2i":
            image = "" if queries.are_judged else images[collection.caption_images[query]]
            row = {"query": texts[query], "image": image, "text": spreadsheet_text(queries.texts[query])}
        else:
            row = {"query": images[query], "image": images[query]}
        row["rank"] = _number(outcomes.ranks[place] + 1)
        row |= {name: _number(values[place]) for name, values in figures.items()}
        top = zip(outcomes.top.items[place].tolist(), outcomes.top.scores[place].tolist(), strict=True)
        for number, (item, score) in enumerate(top, 1):
            if score > -math.inf or not setup.protocol.texts_only:
                row |= {f"result_{number}": results[item], f"score_{number}": f"{score:.6g}"}
        yield row


def _number(value: float) -> str:
    return f"{value:.10g}" if math.isfinite(value) else ""


def read_samples(file: Path, ranks_sha256: str) -> dict[str, np.ndarray]:
    """The bootstrap samples of each metric that the table holds. A damaged one raises ValueError or LookupError."""
    sides, digest = defaultdict[tuple[str, str], list[dict[str, str]]](list), hashlib.sha256()
    with file.open(encoding="utf-8-sig", newline="") as stream:
        table = csv.DictReader(stream, restval="")
        names = [name for name in table.fieldnames or () if not name.startswith(("result_", "score_", "text"))]
        for row in table:
            sides[row["direction"], row["fold"]].append({name: row[name] for name in names})
            digest.update(_DIGESTED.format_map(row).encode())
    # Two models' samples are paired by the order of the rows, which a spreadsheet changes with one click.
    if digest.hexdigest() != ranks_sha256:
        raise TernError(f"{file} was sorted, edited or cut short since it was written. Run `tern evaluate` again.")
    ndcgs = [name for name in names if name.startswith("ndcg_")]

    def numbers(rows: list[dict[str, str]], key: str, empty: str = "nan") -> np.ndarray:
        return np.array([float(row[key] or empty) for row in rows])

    if ("i2i", "1") in sides:
        return {f"i2i/{key}": Measure.mean_of(numbers(sides["i2i", "1"], key)).samples() for key in ndcgs}
    if "cluster" not in names:
        _upgrade_version_1(sides)
    folds = defaultdict[str, Fold](dict)
    for (direction, fold), rows in sides.items():
        folds[fold][direction] = Outcomes(
            queries=np.arange(len(rows)),
            clusters=np.array([int(row["cluster"]) - 1 for row in rows]),
            ranks=numbers(rows, "rank", "inf") - 1,
            recalls={k: numbers(rows, f"hit_{k}") for k in RECALL_DEPTHS},
            precisions=numbers(rows, "average_precision") if "average_precision" in names else None,
            ndcg={key.removeprefix("ndcg_"): numbers(rows, key)[:, None] for key in ndcgs},
            top=Top(np.empty(0), np.empty(0)),
        )
    return bootstrap(list(folds.values()))


def _upgrade_version_1(sides: dict[tuple[str, str], list[dict[str, str]]]) -> None:
    """There, each image was a cluster, and the hits followed from the rank."""
    for (_, fold), rows in sides.items():
        clusters = {row["image"]: str(number) for number, row in enumerate(sides["i2t", fold], 1)}
        for row in rows:
            row["cluster"] = clusters[row["image"]]
            row |= {f"hit_{k}": str(int(int(row["rank"]) <= k)) for k in RECALL_DEPTHS}
