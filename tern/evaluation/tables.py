"""Turns the contents of metrics.json, the `summary`, into labelled rows of text for the terminal, the report and the
model card. It also holds the figures that papers have published."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from tern.errors import counted
from tern.evaluation.metrics_format import alone_key
from tern.evaluation.outcomes import CONTRAST, DIRECTIONS, RECALL_DEPTHS

DIRECTION_LABELS = {"t2i": "text → image", "i2t": "image → text"}
RELEVANCE_LABELS = {"rouge_l": "ROUGE-L", "spice": "SPICE"}
_GROUPS = DIRECTION_LABELS | {"i2i": "image → image"}
_LABELS = {
    "r1": "R@1",
    "r5": "R@5",
    "r10": "R@10",
    "map": "mAP",
    "mrr": "MRR",
    "medr": "median rank",
    "meanr": "mean rank",
    **{f"ndcg_{name}": f"nDCG@{{depth}} {label}" for name, label in RELEVANCE_LABELS.items()},
    "ndcg_judged": "nDCG@{depth} judged",
    "spearman": "Spearman",
    "eccv_map_at_r": "ECCV mAP@R",
    "eccv_rprecision": "ECCV R-precision",
    "eccv_r1": "ECCV R@1",
    "cxc_r1": "CxC R@1",
    "cxc_r5": "CxC R@5",
    "cxc_r10": "CxC R@10",
}

_RECALLS = [f"{direction}/r{k}" for direction in DIRECTIONS for k in RECALL_DEPTHS]
_NDCGS = [f"{direction}/ndcg_{name}" for direction in _GROUPS for name in RELEVANCE_LABELS]
PAPER_COLUMNS = (*_RECALLS, "rsum", *_NDCGS, "i2i/ndcg_judged", "i2i/spearman")
_SEARCH_COLUMNS = ("t2i/ndcg_judged", "t2i/map", "t2i/mrr")
_MAX_BREAKDOWN_VALUES = 30  # the most values of a field that a table shows

# The glossary: each term and its explanation, keyed by the prefix of the metric names that it explains.
TERMS: dict[str | tuple[str, ...], tuple[str, str]] = {
    "r1": ("R@K", "the share of queries with a right answer among the first K results."),
    "rsum": ("rsum", "the sum of R@1, R@5 and R@10 in both directions; 600 at best."),
    "map": ("mAP", "the mean precision at the ranks of a query's right answers; 1 at best."),
    "mrr": ("MRR", "the mean of 1 / the rank of a query's first right answer; 1 at best."),
    "ndcg_judged": ("judged nDCG", "how well the first results follow the judgements' grades; 1 at best."),
    "medr": ("rank", "the place of a query's first right answer; 1 at best."),
    ("ndcg_rouge_l", "ndcg_spice"): (
        "nDCG",
        "how well the first results are ordered when near misses earn part of the credit; 1 at best. "
        "ROUGE-L gives that credit by shared words, and SPICE by shared objects, attributes and relations.",
    ),
    "spearman": ("Spearman", "the rank correlation of the scores with people's ratings of pairs; 1 at best."),
    "eccv": (
        "ECCV",
        "ECCV Caption marks many further pairs as right for some queries. With R right answers, R-precision is their "
        "share of the first R results, and mAP@R also rewards their coming early.",
    ),
    "cxc": ("CxC", "R@K when the pairs that people rated as matching in Crisscrossed Captions count as right too."),
}
_CONTRAST_TERMS = {
    "accuracy": "the share of items whose right captions all score above the wrong ones. A tie is wrong.",
    "mean": "the plain mean over the kinds, however many items each has.",
}

# Text to image on COCO's test split: R@1, then nDCG@25 by ROUGE-L and by SPICE (Messina et al., 2020 and 2021).
PUBLISHED_KEYS = ("t2i/r1", "t2i/ndcg_rouge_l", "t2i/ndcg_spice")
PUBLISHED: dict[str, dict[str, tuple[float | None, float, float]]] = {
    "1k": {
        "VSE-0": (None, 0.702, 0.616),
        "VSE++": (None, 0.712, 0.617),
        "VSRN": (None, 0.723, 0.620),
        "TERN": (51.9, 0.725, 0.653),
        "TERAN MrSw": (65.0, 0.741, 0.668),
    },
    "5k": {
        "VSE-0": (None, 0.633, 0.549),
        "VSE++": (None, 0.656, 0.577),
        "VSRN": (None, 0.676, 0.596),
        "TERN": (28.7, 0.665, 0.600),
        "TERAN MrSw": (42.6, 0.682, 0.610),
    },
}


@dataclass(frozen=True)
class Figure:
    """A metric's value and its 95% interval, formatted."""

    value: str
    interval: str  # empty where none is computed


def number(key: str, value: float | None, sign: str = "") -> str:
    """A metric's value, with three decimals for a fraction and one for the rest. `sign` is "+" for a difference."""
    if value is None:
        return ""
    is_fraction = key.rpartition("/")[2].startswith("ndcg") or key.endswith(("/map", "/mrr", "/spearman"))
    decimals = 3 if is_fraction and not key.startswith(CONTRAST) else 1  # a kind may have any name
    return f"{value:{sign}z.{decimals}f}"


def main_columns(present: Collection[str]) -> list[str]:
    """The `present` metrics that a short table shows. Without an rsum, it also shows judged nDCG, mAP and MRR."""
    columns = PAPER_COLUMNS if "rsum" in present else PAPER_COLUMNS + _SEARCH_COLUMNS
    return [key for key in columns if key in present] + [key for key in present if key.startswith(CONTRAST)]


def directions(summary: dict[str, Any]) -> list[str]:
    """The directions, among t2i and i2t, that were evaluated."""
    return [direction for direction in DIRECTIONS if f"{direction}/r1" in summary["metrics"]]


def bootstrap_unit(summary: dict[str, Any]) -> str:
    """The unit that the bootstrap resamples."""
    return "queries" if directions(summary) == ["t2i"] else "images"


def direction_labels(summary: dict[str, Any]) -> list[str]:
    return [DIRECTION_LABELS[direction] for direction in directions(summary)]


def unit(key: str) -> str:
    is_percentage = key.startswith(CONTRAST) or re.fullmatch(r"r\d+|(eccv|cxc)_.*", key.rpartition("/")[2])
    return "%" if is_percentage else ""


def heading(key: str, summary: dict[str, Any]) -> tuple[str, str]:
    """The heading of a column's group, and the column's short name within that group."""
    if key.startswith(CONTRAST):
        return "accuracy", key.removeprefix(CONTRAST)
    direction, _, name = key.rpartition("/")
    if name.startswith("ndcg_"):
        kind = name.removeprefix("ndcg_")
        return f"{_GROUPS[direction]} nDCG@{summary['ndcg']['depth']}", RELEVANCE_LABELS.get(kind, kind)
    return _GROUPS.get(direction, ""), _LABELS.get(name, name)


def figure(summary: dict[str, Any], key: str) -> Figure:
    """A metric of the summary, or of one of its sections."""
    interval = " to ".join(number(key, bound) for bound in summary["intervals"].get(key, ()))
    return Figure(number(key, summary["metrics"][key]) + unit(key), interval)


def metric_rows(summary: dict[str, Any], *, extended: bool = False) -> dict[str, list[Figure]]:
    """Each metric's label, with its figure in both directions. The `extended` ones are ECCV Caption's and CxC's."""
    return {
        label.format(**summary["ndcg"]): [figure(summary, f"{direction}/{name}") for direction in directions(summary)]
        for name, label in _LABELS.items()
        if f"t2i/{name}" in summary["metrics"] and name.startswith(("eccv", "cxc")) == extended
    }


def extended_note(summary: dict[str, Any]) -> str:
    size = summary["counts"]["images"] // summary["counts"]["folds"]
    note = "ECCV Caption and CxC count more pairs as right. They rank among all 5,000 images"
    if size < 5000:
        note += f", not within folds of {size:,}, so they do not compare with the recalls above"
    return f"{note}."


def gain_rows(summary: dict[str, Any]) -> tuple[list[str], dict[str, list[Figure]]]:
    """Column headings, and the main figures before and after training, with the gain's paired interval."""
    baseline = summary["pretrained"]
    rows = {}
    for key in main_columns(baseline["gains"]):
        before = baseline["metrics"][key]
        after = summary["metrics"][key]
        rows[" ".join(heading(key, summary)).strip()] = [
            Figure(number(key, before) + unit(key), ""),
            Figure(number(key, after) + unit(key), ""),
            _gain(key, after - before, baseline["gains"][key]),
        ]
    run = summary["origin"]["models"][0]
    # Weights from step 0, or from a run that was stopped, are labelled by their step.
    is_fully_trained = run.get("step") != 0 and not run.get("stopped")
    return ["as it came", "trained" if is_fully_trained else f"at step {run['step']}", "gain"], rows


def _gain(key: str, difference: float, bounds: Sequence[float]) -> Figure:
    return Figure(number(key, difference, "+"), " to ".join(number(key, bound, "+") for bound in bounds))


def contrast_rows(summary: dict[str, Any]) -> tuple[list[str], dict[str, list[Figure]]]:
    """Column headings, and each kind's accuracy; with a reranker, also after reranking, with the paired gain."""
    reranked = summary.get("reranked")
    rows = {}
    for key, accuracy in summary["metrics"].items():
        kind = key.removeprefix(CONTRAST)
        items = summary["kinds"].get(kind)  # None for the mean
        rows[kind] = [Figure(f"{items:,}" if items else "", ""), figure(summary, key)]
        if reranked:
            gain = _gain(key, reranked["metrics"][key] - accuracy, reranked["gains"][key])
            rows[kind] += [Figure(figure(reranked, key).value, ""), gain]
    return ["items", "the model", "reranked", "gain"] if reranked else ["items", "accuracy"], rows


def breakdown_rows(summary: dict[str, Any]) -> tuple[list[str], dict[str, list[str]]]:
    """Column headings, and the main figures for each of the field's commonest values."""
    values = summary["by"]["values"]
    wanted = ("t2i/r1", "t2i/r10", "t2i/map", "t2i/ndcg_judged", "i2t/r1", "rsum")
    keys = [key for key in wanted if key in summary["metrics"]]
    headings = ["texts", *(_short_heading(key, summary) for key in keys)]
    rows = {}
    for label, value in list(values.items())[:_MAX_BREAKDOWN_VALUES]:
        figures = [number(key, value["metrics"][key]) + unit(key) if key in value["metrics"] else "" for key in keys]
        rows[label] = [f"{value['queries'].get('t2i', 0):,}", *figures]
    return headings, rows


def breakdown_note(summary: dict[str, Any]) -> str:
    others = len(summary["by"]["values"]) - _MAX_BREAKDOWN_VALUES
    more = f" metrics.json has {others:,} more values." if others > 0 else ""
    return f"The queries are grouped by the field's value, and each still ranks the whole gallery.{more}"


def _short_heading(key: str, summary: dict[str, Any]) -> str:
    direction, _, name = key.rpartition("/")
    return f"{direction} {_LABELS.get(name, name).format(**summary['ndcg'])}".strip()


def terms(summary: dict[str, Any]) -> dict[str, str]:
    """A glossary of the metrics that the summary has."""
    if summary["protocol"] == "contrast":
        return _CONTRAST_TERMS
    names = [key.rpartition("/")[2] for key in summary["metrics"]]
    return dict(line for start, line in TERMS.items() if any(name.startswith(start) for name in names))


def ranking_labels(summary: dict[str, Any]) -> dict[str, str]:
    """The label of each section that holds the figures of a reranker, by the section's key."""
    if "reranked" not in summary:
        return {}
    reranker = summary["reranked"].get("reranker")
    labels = {alone_key(reranker): f"{reranker} alone"} if summary["protocol"] == "i2i" else {}
    return labels | {"reranked": "reranked"}


def ranking_rows(summary: dict[str, Any]) -> tuple[list[str], dict[str, list[Figure]]]:
    """Column headings, and each metric's figure by the model, by any reranker alone, and after reranking."""
    direction = "i2i" if summary["protocol"] == "i2i" else "t2i"
    sections = {"the model": summary} | {label: summary[key] for key, label in ranking_labels(summary).items()}
    rows = {}
    for name, label in _LABELS.items():
        key = f"{direction}/{name}"
        if all(key in section["metrics"] for section in sections.values()):
            rows[label.format(**summary["ndcg"])] = [figure(section, key) for section in sections.values()]
    return list(sections), rows


def fold_rows(summary: dict[str, Any]) -> tuple[list[str], dict[str, list[str]]]:
    """Column headings, and the main figures of each fold with their standard deviation."""
    keys = [key for key in summary["fold_std"] if key.partition("/")[2] not in ("r5", "r10", "mrr", "medr", "meanr")]
    short_labels = {"r1": "R@1", "map": "mAP", **{f"ndcg_{name}": label for name, label in RELEVANCE_LABELS.items()}}
    headings = [" ".join(short_labels.get(word, word) for word in key.split("/")) for key in keys]
    rows = {str(fold): metrics for fold, metrics in enumerate(summary["folds"], start=1)}
    rows["std"] = summary["fold_std"]
    return headings, {label: [number(key, row[key]) + unit(key) for key in keys] for label, row in rows.items()}


def headline(summary: dict[str, Any]) -> str:
    """What was evaluated, in one line."""
    counts = summary["counts"]
    folds = f", mean of {counts['folds']} folds" if counts["folds"] > 1 else ""
    split = "all the data" if summary["split"] == "all" else f"{summary['split']} split"
    judged = counts.get("judged_queries")
    texts = f"{judged:,} judged queries" if judged else f"{counts['captions']:,} captions"
    if "items" in counts:
        texts = counted(counts["items"], "item")
    return f"{split}, protocol {summary['protocol']}: {counts['images']:,} images, {texts}{folds}"
