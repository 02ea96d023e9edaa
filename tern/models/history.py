"""A run's `logs/history.csv`: the loss of each step and the figure of each validation, whichever logger was used."""

import csv
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tern.io.files import replacing_file

HISTORY = Path("logs", "history.csv")
LOSS = "loss"


class Point(NamedTuple):
    """One row of the file."""

    step: int
    metric: str  # `LOSS`, or the validation figure that `validation.best_by` names
    value: float
    alpha: float = 1.0  # below 1 for WiSE-FT's interpolations of that step's weights


def start_history(run: Path, step: int) -> None:
    """Create the file for a run that starts after `step`. Later points are dropped, since those steps are retaken."""
    earlier = [point for point in read_history(run) if point.step <= step]
    (run / HISTORY).parent.mkdir(exist_ok=True)
    with replacing_file(run / HISTORY) as draft, draft.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([Point._fields, *earlier])


def append_history(run: Path, points: Iterable[Point]) -> None:
    with (run / HISTORY).open("a", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows(points)


def read_history(run: Path) -> list[Point]:
    """The points in the order of their making, or none for a run without the file. A repeated one counts once."""
    if not (run / HISTORY).is_file():
        return []
    # What follows the last line break is empty, or a row that a kill cut short.
    lines = (run / HISTORY).read_text(encoding="utf-8", errors="replace").split("\n")[1:-1]
    points = {}
    for line in lines:
        with suppress(ValueError):  # a damaged log must not keep the run from being resumed or evaluated
            step, metric, value, alpha = line.split(",")
            point = Point(int(step), metric, float(value), float(alpha))
            points[point.step, point.metric, point.alpha] = point
    return list(points.values())
