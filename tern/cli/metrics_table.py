"""Prints the tables of `tern evaluate` and `tern compare` to the terminal."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tern.evaluation import tables
from tern.evaluation.comparison import Comparison
from tern.evaluation.comparison_text import TableCell, notes, table_lines
from tern.evaluation.notes import notes as evaluation_notes
from tern.io.unicode import printable

_TABLE_STYLE: dict[str, Any] = {"box": box.SIMPLE_HEAD, "pad_edge": False, "padding": (0, 0, 0, 1)}
_UNLIMITED_WIDTH = 10_000  # columns


def print_metrics(summary: dict[str, Any]) -> None:
    """Print the contents of metrics.json."""
    console = Console(markup=False, highlight=False)
    console.print(tables.headline(summary))
    for note in evaluation_notes(summary):
        console.print(printable(note), soft_wrap=True)
    if tables.directions(summary):
        table = _figure_table(tables.direction_labels(summary), tables.metric_rows(summary))
        if "rsum" in summary["metrics"]:
            rsum = tables.figure(summary, "rsum")
            table.add_row("rsum, both ways", Text(rsum.value), Text(rsum.interval, "dim"), style="bold")
        console.print(table)
    extended = tables.metric_rows(summary, extended=True)
    if extended:
        console.print(tables.extended_note(summary))
        console.print(_figure_table(tables.DIRECTION_LABELS.values(), extended))
    if summary["protocol"] == "contrast":
        console.print(_figure_table(*tables.contrast_rows(summary)))
    elif "reranked" in summary or summary["protocol"] == "i2i":
        headings, compared = tables.ranking_rows(summary)
        # Three rankings with their intervals would outgrow a terminal.
        console.print(_figure_table(headings, compared, intervals=len(headings) < 3))
    if "pretrained" in summary:
        console.print(f"Beside {printable(summary['pretrained']['model']['path'])}, which the run started as:")
        console.print(_figure_table(*tables.gain_rows(summary)))
    if "folds" in summary:
        console.print(_plain_table("fold", *tables.fold_rows(summary)))
    if "by" in summary:
        console.print(_plain_table(summary["by"]["field"], *tables.breakdown_rows(summary)))
        console.print(tables.breakdown_note(summary), style="dim")
    for name, variant in summary["relevance"].items():
        console.print(f"{tables.RELEVANCE_LABELS[name]}: {printable(variant)}", style="dim", soft_wrap=True)


def print_comparison(comparison: Comparison) -> None:
    """A terminal that is too narrow for all columns gets several tables, one below the other."""
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    unlimited = console.options.update_width(_UNLIMITED_WIDTH)

    def fits(columns: list[str]) -> bool:
        table = _comparison_table(replace(comparison, columns=columns))
        return console.measure(table, options=unlimited).maximum <= console.width

    # The columns under one heading, such as "text → image", stay together if they fit.
    groups = []
    for _, keys in groupby(comparison.columns, lambda key: tables.heading(key, comparison.summary)[0]):
        group = list(keys)
        groups += [group] if fits(group) else [[key] for key in group]
    columns = groups[0]
    for group in groups[1:]:
        if fits(columns + group):
            columns = columns + group
        else:
            console.print(_comparison_table(replace(comparison, columns=columns)))
            columns = group
    console.print(_comparison_table(replace(comparison, columns=columns)))
    console.print(printable(notes(comparison)), style="dim", soft_wrap=True)


def _comparison_table(comparison: Comparison) -> Table:
    table = Table("", **_TABLE_STYLE)
    previous_group = None
    for key in comparison.columns:
        group, label = tables.heading(key, comparison.summary)
        above = "" if group == previous_group else group.replace(" nDCG", "\nnDCG")
        table.add_column(f"{above}\n{printable(label)}".strip(), justify="right")
        previous_group = group
    for line in table_lines(comparison):
        name = Text(f"  {line.label}", "dim") if line.is_difference else Text(printable(line.label))
        table.add_row(name, *map(_comparison_cell, line.cells))
    return table


def _comparison_cell(cell: TableCell) -> Text:
    text = Text()
    text.append(cell.value, "bold" if cell.is_best else "")
    if cell.deviation:
        text.append(f" ± {cell.deviation}", "dim")
    if cell.interval:
        text.append(f"\n{cell.interval}", "dim")
    return text


def _plain_table(corner: str, headings: list[str], rows: dict[str, list[str]]) -> Table:
    table = Table(
        Column(Text(printable(corner))), *(Column(name, justify="right") for name in headings), **_TABLE_STYLE
    )
    for label, row in rows.items():
        table.add_row(Text(printable(label)), *row)
    return table


def _figure_table(headings: Iterable[str], rows: dict[str, list[tables.Figure]], *, intervals: bool = True) -> Table:
    """With `intervals`, a column whose figures have any is followed by a column of them."""
    table = Table("", **_TABLE_STYLE)
    columns = zip(*rows.values(), strict=True)
    shows_intervals = [intervals and any(figure.interval for figure in column) for column in columns]
    for heading, shows_interval in zip(headings, shows_intervals, strict=True):
        table.add_column(heading, justify="right")
        if shows_interval:
            table.add_column("95%", header_style="dim")
    for label, figures in rows.items():
        cells = []
        for figure, shows_interval in zip(figures, shows_intervals, strict=True):
            cells.append(Text(figure.value))
            if shows_interval:
                cells.append(Text(figure.interval, "dim"))
        table.add_row(Text(printable(label)), *cells)
    return table
