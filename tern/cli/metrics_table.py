"""What `tern evaluate` prints."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tern.cli.terminal import printable
from tern.evaluation import tables

_PLAIN: dict[str, Any] = {"box": box.SIMPLE_HEAD, "pad_edge": False, "padding": (0, 0, 0, 1)}


def print_metrics(summary: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    console.print(tables.headline(summary))
    if "rsum" in summary["metrics"]:
        table = _figures(tables.DIRECTION_LABELS.values(), tables.metric_rows(summary))
        table.add_row("rsum, both ways", *_cells([tables.figure(summary, "rsum")]), style="bold")
        console.print(table)
    if "reranked" in summary or summary["protocol"] == "i2i":
        headings, compared = tables.ranking_rows(summary)
        console.print(_figures(headings, compared, intervals=len(headings) < 3))  # three pairs outgrow a terminal
    if "folds" in summary:
        headings, rows = tables.fold_rows(summary)
        folds = Table("fold", *headings, **_PLAIN)
        for label, row in rows.items():
            folds.add_row(label, *row)
        console.print(folds)
    for name, variant in summary["relevance"].items():
        console.print(f"{tables.RELEVANCE_LABELS[name]}: {printable(variant)}", style="dim", soft_wrap=True)


def _figures(headings: Iterable[str], rows: dict[str, list[tables.Figure]], *, intervals: bool = True) -> Table:
    table = Table("", **_PLAIN)
    for heading in headings:
        table.add_column(heading, justify="right")
        if intervals:
            table.add_column("95%", header_style="dim")
    for label, figures in rows.items():
        table.add_row(label, *_cells(figures)[:: 1 if intervals else 2])
    return table


def _cells(figures: list[tables.Figure]) -> list[Text]:
    return [cell for figure in figures for cell in (Text(figure.value), Text(figure.interval, "dim"))]
