"""`queries.csv`: every query's rank, nDCG and top results. `tern compare` reads its intervals from it."""

import csv
import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tern.data.collection import Collection
from tern.errors import TernError
from tern.evaluation.image_ranking import ImageEvaluation, Measure
from tern.evaluation.metrics import bootstrap
from tern.evaluation.outcomes import DIRECTIONS, TOP_RESULTS, Outcomes, Top
from tern.evaluation.protocols import Evaluation
from tern.io.text import spreadsheet_text

_NO_RANK = -1
_HEADINGS = ("direction", "fold", "query", "image", "text", "rank")


def is_query_table(file: Path) -> bool:
    with file.open("rb") as stream:
        return ",".join(_HEADINGS).encode() in stream.read(100)


def write_queries(evaluation: Evaluation | ImageEvaluation, file: Path) -> str:
    """Returns a SHA-256 of the ranks in their order, by which `read_samples` knows the table again."""
    digest = hashlib.sha256()
    names, places = list(evaluation.setup.relevances), range(1, TOP_RESULTS + 1)
    headings = [*_HEADINGS, *(f"ndcg_{name}" for name in names)]
    headings += [f"{kind}_{place}" for place in places for kind in ("result", "score")]
    if isinstance(evaluation, Evaluation):
        sides = [(way, number, fold[way]) for way in DIRECTIONS for number, fold in enumerate(evaluation.folds, 1)]
    else:
        images, ndcg = np.arange(len(evaluation.scores)), {n: own[:, None] for n, own in evaluation.ndcgs.items()}
        ranks, top = np.full_like(images, _NO_RANK), evaluation.top(evaluation.scores)
        sides = [("i2i", 1, Outcomes(queries=images, images=images, ranks=ranks, ndcg=ndcg, top=top))]
    with file.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream:
        table = csv.writer(stream)
        table.writerow(headings)
        for direction, fold, outcomes in sides:
            for row in _rows(direction, outcomes, evaluation.setup.collection, names):
                table.writerow([direction, fold, *row, *[""] * (len(headings) - 2 - len(row))])
                digest.update(f"{direction},{fold},{row[1]},{row[3]}\n".encode(errors="backslashreplace"))
    return digest.hexdigest()


def _rows(direction: str, outcomes: Outcomes, collection: Collection, names: Sequence[str]) -> Iterator[list[Any]]:
    images, captions = ([*map(spreadsheet_text, ids)] for ids in (collection.image_ids, collection.caption_ids))
    results = captions if direction == "i2t" else images
    for place, query in enumerate(outcomes.queries.tolist()):
        row: list[Any]
        if direction == "t2i":
            text = spreadsheet_text(collection.captions[query])
            row = [captions[query], images[collection.caption_images[query]], text]
        else:
            row = [images[query], images[query], ""]
        row.append("" if (rank := outcomes.ranks[place]) == _NO_RANK else rank + 1)
        row += ["" if math.isnan(own := outcomes.ndcg[name][place, -1]) else f"{own:.8f}" for name in names]
        for item, score in zip(outcomes.top.items[place].tolist(), outcomes.top.scores[place].tolist(), strict=True):
            row += [results[item], f"{score:.6g}"]
        yield row


def read_samples(file: Path, ranks_sha256: str) -> dict[str, np.ndarray]:
    """The bootstrap samples of each metric that the table holds. A damaged one raises ValueError or LookupError."""
    sides, digest = defaultdict[tuple[str, str], list[dict[str, str]]](list), hashlib.sha256()
    with file.open(encoding="utf-8-sig", newline="") as stream:
        table = csv.DictReader(stream, restval="")
        ndcgs = [name for name in table.fieldnames or () if name.startswith("ndcg_")]
        for row in table:
            sides[row["direction"], row["fold"]].append({key: row[key] for key in ("image", "rank", *ndcgs)})
            digest.update("{direction},{fold},{image},{rank}\n".format_map(row).encode())
    # Two models' samples are paired by the order of the rows, which a spreadsheet changes with one click.
    if digest.hexdigest() != ranks_sha256:
        raise TernError(f"{file} was sorted, edited or cut short since it was written. Run `tern evaluate` again.")

    def numbers(rows: list[dict[str, str]], key: str) -> np.ndarray:
        return np.array([float(row[key] or "nan") for row in rows])

    if ("i2i", "1") in sides:
        return {f"i2i/{key}": Measure.mean_of(numbers(sides["i2i", "1"], key)).samples() for key in ndcgs}

    def outcomes(direction: str, fold: str) -> Outcomes:
        rows, places = sides[direction, fold], {row["image"]: place for place, row in enumerate(sides["i2t", fold])}
        return Outcomes(
            queries=np.arange(len(rows)),
            images=np.array([places[row["image"]] for row in rows]),
            ranks=np.array([int(row["rank"]) - 1 for row in rows]),
            ndcg={key.removeprefix("ndcg_"): numbers(rows, key)[:, None] for key in ndcgs},
            top=Top(np.empty(0), np.empty(0)),
        )

    folds = [fold for direction, fold in sides if direction == "t2i"]
    return bootstrap([{direction: outcomes(direction, fold) for direction in DIRECTIONS} for fold in folds])
