"""The metrics as rows of text, for the terminal and the report."""

from dataclasses import dataclass
from typing import Any

from tern.evaluation.outcomes import DIRECTIONS

DIRECTION_LABELS = {"t2i": "text → image", "i2t": "image → text"}
RELEVANCE_LABELS = {"rouge_l": "ROUGE-L", "spice": "SPICE"}
RANKING_LABELS = {"model": "the model", "graph": "graph alone", "reranked": "reranked"}
_LABELS = {
    "r1": "R@1",
    "r5": "R@5",
    "r10": "R@10",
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
    value: str
    interval: str  # empty where none is computed


def number(key: str, value: float | None) -> str:
    return "" if value is None else f"{value:.3f}" if "ndcg" in key or "spearman" in key else f"{value:.1f}"


def figure(summary: dict[str, Any], key: str) -> Figure:
    bounds = summary["intervals"].get(key, ())
    return Figure(number(key, summary["metrics"][key]), " to ".join(number(key, bound) for bound in bounds))


def metric_rows(summary: dict[str, Any]) -> dict[str, list[Figure]]:
    """Each metric's label, with its figure in both directions."""
    return {
        label.format(**summary["ndcg"]): [figure(summary, f"{direction}/{name}") for direction in DIRECTIONS]
        for name, label in _LABELS.items()
        if f"t2i/{name}" in summary["metrics"]
    }


def ranking_rows(summary: dict[str, Any]) -> tuple[list[str], dict[str, list[Figure]]]:
    """Column headings, and each metric's figure under the model's own ranking and the others."""
    direction, sections = "i2i" if summary["protocol"] == "i2i" else "t2i", summary | {"model": summary}
    rankings = {label: sections[name] for name, label in RANKING_LABELS.items() if name in sections}
    rows = {
        label.format(**summary["ndcg"]): [figure(own, f"{direction}/{name}") for own in rankings.values()]
        for name, label in _LABELS.items()
        if all(f"{direction}/{name}" in own["metrics"] for own in rankings.values())
    }
    return list(rankings), rows


def fold_rows(summary: dict[str, Any]) -> tuple[list[str], dict[str, list[str]]]:
    """Column headings, and the main figures of each fold with their standard deviation."""
    keys = [key for key in summary["fold_std"] if key.partition("/")[2] not in ("r5", "r10", "medr", "meanr")]
    short = {"r1": "R@1", **{f"ndcg_{name}": label for name, label in RELEVANCE_LABELS.items()}}
    headings = [" ".join(short.get(part, part) for part in key.split("/")) for key in keys]
    rows = {str(place): fold for place, fold in enumerate(summary["folds"], 1)} | {"std": summary["fold_std"]}
    return headings, {label: [number(key, row[key]) for key in keys] for label, row in rows.items()}


def headline(summary: dict[str, Any]) -> str:
    counts = summary["counts"]
    folds = f", mean of {counts['folds']} folds" if counts["folds"] > 1 else ""
    return (
        f"{summary['split']} split, protocol {summary['protocol']}: "
        f"{counts['images']:,} images, {counts['captions']:,} captions{folds}"
    )
