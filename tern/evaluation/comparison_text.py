"""Formats the table of `tern compare` as Markdown, LaTeX or CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from tern.evaluation import tables
from tern.evaluation.comparison import ComparedModel, Comparison
from tern.evaluation.latex_text import latex_text
from tern.evaluation.notes import data_notes
from tern.io.text import spreadsheet_text
from tern.io.unicode import CONTROL_CHARACTER

_MAX_LATEX_COLUMNS = 7


class TableCell(NamedTuple):
    """One figure, rounded for display."""

    value: str = ""
    deviation: str = ""  # over seeds
    interval: str = ""  # of a difference
    is_best: bool = False


class TableLine(NamedTuple):
    """A model's figures, or their differences from the first model's."""

    label: str
    cells: list[TableCell]
    is_difference: bool = False
    is_published: bool = False


def table_lines(comparison: Comparison) -> Iterator[TableLine]:
    """Each model's line, followed by its difference from the first model.

    Every value that rounds to the best one in its column is marked as best.
    """
    columns = comparison.columns
    best = {key: _best_value(comparison, key) for key in columns}
    for row in comparison.rows:
        cells = []
        for key in columns:
            value = tables.number(key, row.means.get(key))
            cells.append(TableCell(value, tables.number(key, row.deviations.get(key)), is_best=value == best[key]))
        label = row.name
        if row.is_published:
            label += " (published)"
        elif row.seeds > 1:
            label += f" ({row.seeds} seeds)"
        if any(cell.value for cell in cells):
            yield TableLine(label, cells, is_published=row.is_published)
        if any(key in row.differences for key in columns):
            yield TableLine("difference", [_difference(row, key) for key in columns], is_difference=True)


def notes(comparison: Comparison) -> str:
    """The table's caption."""
    rows = comparison.rows
    summary = comparison.summary
    sentences = [f"{tables.headline(summary)}.", *data_notes(summary)]
    if any(row.deviations for row in rows):
        sentences.append("Seeds are given as mean and standard deviation.")
    if any(row.differences for row in rows):
        first = next(row.name for row in rows if not row.is_published)
        sentences.append(
            f"Differences are from {first}, with 95% paired bootstrap intervals over {tables.bootstrap_unit(summary)}."
        )
    if any(row.is_published for row in rows):
        sentences.append(
            "Published rows are from Messina et al., ICPR 2020 and TOMM 2021, with the official SPICE parser."
        )
    return " ".join(sentences)


def markdown(comparison: Comparison) -> str:
    headings = [" ".join(tables.heading(key, comparison.summary)).strip() for key in comparison.columns]
    rows = [["model", *headings], ["---", *("---:" for _ in headings)]]
    for line in table_lines(comparison):
        label = f"*{line.label}*" if line.is_difference else markdown_text(line.label)
        rows.append([label, *map(_markdown_cell, line.cells)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{markdown_text(notes(comparison))}\n"


def latex(comparison: Comparison) -> str:
    """A `tabular` that needs no package. If it would be too wide for a page, the nDCGs go into a second one."""
    column_groups = [comparison.columns]
    if len(comparison.columns) > _MAX_LATEX_COLUMNS:
        column_groups = [
            [key for key in comparison.columns if "ndcg" not in key],
            [key for key in comparison.columns if "ndcg" in key],
        ]
    tabulars = "\\par\\medskip\n".join(_tabular(replace(comparison, columns=keys)) for keys in column_groups if keys)
    return f"% {_one_line(notes(comparison))}\n{{\\footnotesize\\setlength{{\\tabcolsep}}{{2pt}}\n{tabulars}}}\n"


def comma_separated(comparison: Comparison) -> str:
    """A row for each model, with unrounded numbers."""
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    suffixes = ("", " std", " difference", " low", " high")
    table.writerow(["model", "seeds", *(key + suffix for suffix in suffixes for key in comparison.columns)])
    for row in comparison.rows:
        lows = {key: low for key, (low, _) in row.intervals.items()}
        highs = {key: high for key, (_, high) in row.intervals.items()}
        name = spreadsheet_text(row.name)
        cells: list[object] = [f"{name} (published)", None] if row.is_published else [name, row.seeds]
        for values in (row.means, row.deviations, row.differences, lows, highs):
            cells += [values.get(key) for key in comparison.columns]
        table.writerow(cells)
    return text.getvalue()


FORMATS: dict[str, Callable[[Comparison], str]] = {"markdown": markdown, "latex": latex, "csv": comma_separated}


def markdown_text(text: str) -> str:
    """The text on one line, with Markdown's special characters escaped."""
    return re.sub(r"([\\`*_\[\]<>|~&$])", r"\\\1", _one_line(text))


def _best_value(comparison: Comparison, key: str) -> str | None:
    """The metric's best value, formatted for display. None if fewer than two models have the metric."""
    values = [row.means[key] for row in comparison.rows if key in row.means]
    if len(values) < 2:
        return None
    is_rank = key.endswith(("medr", "meanr"))
    return tables.number(key, min(values) if is_rank else max(values))


def _difference(row: ComparedModel, key: str) -> TableCell:
    if key not in row.differences:
        return TableCell()
    bounds = ", ".join(tables.number(key, bound, "+") for bound in row.intervals.get(key, ()))
    return TableCell(tables.number(key, row.differences[key], "+"), interval=f"[{bounds}]" if bounds else "")


def _markdown_cell(cell: TableCell) -> str:
    text = f"**{cell.value}**" if cell.is_best else cell.value
    if cell.deviation:
        text += f" ± {cell.deviation}"
    if cell.interval:
        text += f" {cell.interval}"
    return text


def _tabular(comparison: Comparison) -> str:
    groups, labels = zip(*(tables.heading(key, comparison.summary) for key in comparison.columns), strict=True)
    spans = [rf"\multicolumn{{{len(list(run))}}}{{c}}{{{_latex_text(group)}}}" for group, run in groupby(groups)]
    text = [
        rf"\begin{{tabular}}{{@{{}}l{'c' * len(labels)}@{{}}}}",
        r"\hline",
        _latex_row("", spans),
        _latex_row("model", map(_latex_text, labels)),
    ]
    for _, lines in groupby(table_lines(comparison), lambda line: line.is_published):
        text.append(r"\hline")
        for line in lines:
            if not line.is_difference:
                text.append(_latex_row(_latex_text(line.label), map(_latex_cell, line.cells)))
                continue
            differences = [_latex_small(cell.value) for cell in line.cells]
            text.append(_latex_row(rf"\quad\scriptsize {line.label}", differences))
            intervals = [_latex_small(cell.interval) for cell in line.cells]
            if any(intervals):
                text.append(_latex_row(r"\quad\scriptsize 95\% interval", intervals))
    return "\n".join([*text, r"\hline", r"\end{tabular}", ""])


def _latex_row(label: str, cells: Iterable[str]) -> str:
    return " & ".join([label, *cells]) + r" \\"


def _latex_cell(cell: TableCell) -> str:
    text = rf"\textbf{{{cell.value}}}" if cell.is_best else cell.value
    text = text.replace("-", "$-$")
    if cell.deviation:
        text += rf"{{\scriptsize$\pm${cell.deviation}}}"
    return text


def _latex_small(text: str) -> str:
    """The text in a small font with tight spacing, because the intervals determine the columns' widths."""
    return rf"\scriptsize${text}$".replace(", ", r",\!") if text else ""


def _latex_text(text: str) -> str:
    return latex_text(_one_line(text))


def _one_line(text: str) -> str:
    return " ".join(CONTROL_CHARACTER.sub(" ", text).split())
