"""What `tern evaluate` and `tern compare` print."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tern.cli.terminal import printable
from tern.evaluation import tables
from tern.evaluation.comparison import Comparison
from tern.evaluation.comparison_text import Cell, lines, notes
from tern.evaluation.notes import notes as evaluation_notes

_PLAIN: dict[str, Any] = {"box": box.SIMPLE_HEAD, "pad_edge": False, "padding": (0, 0, 0, 1)}
_UNLIMITED = 10_000  # columns


def print_metrics(summary: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    console.print(tables.headline(summary))
    for note in evaluation_notes(summary):
        console.print(printable(note), soft_wrap=True)
    if tables.directions(summary):
        table = _figures(tables.direction_labels(summary), tables.metric_rows(summary))
        if "rsum" in summary["metrics"]:
            table.add_row("rsum, both ways", *_cells([tables.figure(summary, "rsum")]), style="bold")
        console.print(table)
    if extended := tables.metric_rows(summary, extended=True):
        console.print(tables.extended_note(summary))
        console.print(_figures(tables.DIRECTION_LABELS.values(), extended))
    if "reranked" in summary or summary["protocol"] == "i2i":
        headings, compared = tables.ranking_rows(summary)
        console.print(_figures(headings, compared, intervals=len(headings) < 3))  # three pairs outgrow a terminal
    if "pretrained" in summary:
        console.print(f"Beside {printable(summary['pretrained']['model']['path'])}, which the run started as:")
        console.print(_figures(*tables.gain_rows(summary)))
    if "folds" in summary:
        console.print(_plain_table("fold", *tables.fold_rows(summary)))
    if "by" in summary:
        console.print(_plain_table(summary["by"]["field"], *tables.breakdown_rows(summary)))
        console.print(tables.breakdown_note(summary), style="dim")
    for name, variant in summary["relevance"].items():
        console.print(f"{tables.RELEVANCE_LABELS[name]}: {printable(variant)}", style="dim", soft_wrap=True)


def print_comparison(comparison: Comparison) -> None:
    """A terminal that is too narrow for all columns gets them in several parts, one below the other."""
    console = Console(markup=False, highlight=False)
    console.width = console.width if console.is_terminal else _UNLIMITED
    headings = {key: tables.heading(key, comparison.summary) for key in comparison.columns}
    groups = [[*own] for _, own in groupby(headings, lambda key: headings[key][0])]

    def table_of(keys: list[str]) -> Table:
        table = Table("", **_PLAIN)
        for key in keys:
            group, label = headings[key]
            above = group.replace(" nDCG", "\nnDCG") if any(own[0] == key for own in groups) else ""
            table.add_column(f"{above}\n{label}".strip(), justify="right")
        for line in lines(replace(comparison, columns=keys)):
            name = Text(f"  {line.label}", "dim") if line.is_difference else Text(printable(line.label))
            table.add_row(name, *map(_compared, line.cells))
        return table

    parts, roomy = [groups[0]], console.options.update_width(_UNLIMITED)
    for group in groups[1:]:
        fits = console.measure(table_of(parts[-1] + group), options=roomy).maximum <= console.width
        parts[-1:] = [parts[-1] + group] if fits else [parts[-1], group]
    for part in parts:
        console.print(table_of(part))
    console.print(printable(notes(comparison)), style="dim", soft_wrap=True)


def _plain_table(corner: str, headings: list[str], rows: dict[str, list[str]]) -> Table:
    table = Table(Column(Text(printable(corner))), *(Column(name, justify="right") for name in headings), **_PLAIN)
    for label, row in rows.items():
        table.add_row(Text(printable(label)), *row)
    return table


def _compared(cell: Cell) -> Text:
    rest = f" ± {cell.deviation}" * bool(cell.deviation) + f"\n{cell.interval}" * bool(cell.interval)
    return Text.assemble((cell.value, "bold" if cell.is_best else ""), (rest, "dim"))


def _figures(headings: Iterable[str], rows: dict[str, list[tables.Figure]], *, intervals: bool = True) -> Table:
    table = Table("", **_PLAIN)
    shown = [intervals and any(figure.interval for figure in column) for column in zip(*rows.values(), strict=True)]
    for heading, has_interval in zip(headings, shown, strict=True):
        table.add_column(heading, justify="right")
        if has_interval:
            table.add_column("95%", header_style="dim")
    for label, figures in rows.items():
        cells = (_cells([figure])[: 1 + has_interval] for figure, has_interval in zip(figures, shown, strict=True))
        table.add_row(label, *chain.from_iterable(cells))
    return table


def _cells(figures: list[tables.Figure]) -> list[Text]:
    return [cell for figure in figures for cell in (Text(figure.value), Text(figure.interval, "dim"))]
