"""A comparison as cells of text, and those as Markdown, LaTeX or CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from tern.evaluation import tables
from tern.evaluation.comparison import Comparison, Row
from tern.evaluation.notes import data_notes
from tern.io.text import spreadsheet_text

_MOST_LATEX_COLUMNS = 7
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}"}
_LATEX |= {">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "→": r"$\to$"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


class Cell(NamedTuple):
    value: str = ""
    deviation: str = ""  # over seeds
    interval: str = ""  # of a difference
    is_best: bool = False


class Line(NamedTuple):
    label: str
    cells: list[Cell]
    is_difference: bool = False
    is_published: bool = False


def lines(comparison: Comparison) -> Iterator[Line]:
    """Each model's line, followed by its difference from the first. All that print as the best figure count as best."""
    columns, rows = comparison.columns, comparison.rows
    best = {}
    for key in columns:
        values = [row.means[key] for row in rows if key in row.means]
        best[key] = len(values) > 1 and tables.number(key, (min if key.endswith(("medr", "meanr")) else max)(values))
    for row in rows:
        figures = [
            (tables.number(key, row.means.get(key)), tables.number(key, row.deviations.get(key))) for key in columns
        ]
        cells = [Cell(*own, is_best=own[0] == best[key]) for key, own in zip(columns, figures, strict=True)]
        note = " (published)" if row.is_published else f" ({row.seeds} seeds)" * (row.seeds > 1)
        if any(cell.value for cell in cells):
            yield Line(row.name + note, cells, is_published=row.is_published)
        if any(key in row.differences for key in columns):
            yield Line("difference", [_difference(row, key) for key in columns], is_difference=True)


def notes(comparison: Comparison) -> str:
    rows, summary = comparison.rows, comparison.summary
    sentences = [f"{tables.headline(summary)}.", *data_notes(summary)]
    if any(row.deviations for row in rows):
        sentences.append("Seeds are given as mean and standard deviation.")
    if any(row.differences for row in rows):
        first = next(row.name for row in rows if not row.is_published)
        sentences.append(
            f"Differences are from {first}, with 95% paired bootstrap intervals over {tables.drawn(summary)}."
        )
    if any(row.is_published for row in rows):
        sentences.append(
            "Published rows are from Messina et al., ICPR 2020 and TOMM 2021, with the official SPICE parser."
        )
    return " ".join(sentences)


def markdown(comparison: Comparison) -> str:
    def cell(own: Cell) -> str:
        value = f"**{own.value}**" if own.is_best else own.value
        return value + f" ± {own.deviation}" * bool(own.deviation) + f" {own.interval}" * bool(own.interval)

    headings = [" ".join(tables.heading(key, comparison.summary)).strip() for key in comparison.columns]
    rows = [["model", *headings], ["---", *["---:"] * len(headings)]]
    for line in lines(comparison):
        rows.append([f"*{line.label}*" if line.is_difference else markdown_text(line.label), *map(cell, line.cells)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{markdown_text(notes(comparison))}\n"


def latex(comparison: Comparison) -> str:
    """A `tabular` that needs no package. Where one would outgrow a page, the nDCGs get a second."""
    ndcgs = [key for key in comparison.columns if "ndcg" in key and len(comparison.columns) > _MOST_LATEX_COLUMNS]
    parts = [key for key in comparison.columns if key not in ndcgs], ndcgs
    tabulars = "\\par\\medskip\n".join(_tabular(replace(comparison, columns=part)) for part in parts if part)
    return f"% {_one_line(notes(comparison))}\n{{\\footnotesize\\setlength{{\\tabcolsep}}{{2pt}}\n{tabulars}}}\n"


def _tabular(comparison: Comparison) -> str:
    def figure(own: Cell) -> str:
        value = rf"\textbf{{{own.value}}}" if own.is_best else own.value
        return value.replace("-", "$-$") + rf"{{\scriptsize$\pm${own.deviation}}}" * bool(own.deviation)

    def small(text: str) -> str:
        return text and rf"\scriptsize${text}$".replace(", ", r",\!")  # intervals set the columns' widths

    def row(*cells: str) -> str:
        return " & ".join(cells) + r" \\"

    groups, labels = zip(*(tables.heading(key, comparison.summary) for key in comparison.columns), strict=True)
    spans = [rf"\multicolumn{{{len(list(own))}}}{{c}}{{{_latex_text(group)}}}" for group, own in groupby(groups)]
    text = [rf"\begin{{tabular}}{{@{{}}l{'c' * len(labels)}@{{}}}}", r"\hline", row("", *spans)]
    text.append(row("model", *map(_latex_text, labels)))
    for _, own in groupby(lines(comparison), lambda line: line.is_published):
        text.append(r"\hline")
        for line in own:
            if not line.is_difference:
                text.append(row(_latex_text(line.label), *map(figure, line.cells)))
                continue
            text.append(row(rf"\quad\scriptsize {line.label}", *(small(cell.value) for cell in line.cells)))
            if any(cell.interval for cell in line.cells):
                text.append(row(r"\quad\scriptsize 95\% interval", *(small(cell.interval) for cell in line.cells)))
    return "\n".join([*text, r"\hline", r"\end{tabular}", ""])


def comma_separated(comparison: Comparison) -> str:
    """A row for each model, with unrounded numbers."""
    parts = ("", " std", " difference", " low", " high")
    table = csv.writer(text := io.StringIO(), lineterminator="\n")
    table.writerow(["model", "seeds", *(key + part for part in parts for key in comparison.columns)])
    for row in comparison.rows:
        low, high = ({key: bounds[side] for key, bounds in row.intervals.items()} for side in (0, 1))
        each = (
            own.get(key)
            for own in (row.means, row.deviations, row.differences, low, high)
            for key in comparison.columns
        )
        name = spreadsheet_text(row.name) + " (published)" * row.is_published
        table.writerow([name, None if row.is_published else row.seeds, *each])
    return text.getvalue()


FORMATS: dict[str, Callable[[Comparison], str]] = {"markdown": markdown, "latex": latex, "csv": comma_separated}


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&$])", r"\\\1", _one_line(text))


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in _one_line(text))


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _difference(row: Row, key: str) -> Cell:
    if key not in row.differences:
        return Cell()
    bounds = ", ".join(tables.number(key, bound, "+") for bound in row.intervals.get(key, ()))
    return Cell(tables.number(key, row.differences[key], "+"), interval=bounds and f"[{bounds}]")
