"""`tern compare`: several evaluations as the rows of one table."""

import csv
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tern.errors import TernError, abridge
from tern.evaluation.metrics import paired_intervals
from tern.evaluation.origin import flattened
from tern.evaluation.query_table import read_samples
from tern.evaluation.results import QUERIES, RESULTS
from tern.evaluation.tables import PUBLISHED, PUBLISHED_KEYS, directions, main_columns

log = logging.getLogger(__name__)

# Settings that say where and how fast a run trained, and not what it learnt.
_INCIDENTAL = re.compile(
    r"seed|out|trust_code|logger.*|data\.(path|workers)|"
    r"trainer\.(accelerator|devices|num_nodes|chunk_size|compile|log_every_n_steps|checkpoint_every_n_steps)"
)


@dataclass(frozen=True)
class Row:
    """One model. Its values are by the keys of metrics.json."""

    name: str
    means: dict[str, float]
    seeds: int = 1
    deviations: dict[str, float] = field(default_factory=dict)  # with several seeds
    differences: dict[str, float] = field(default_factory=dict)  # from the first row
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)  # of those
    is_published: bool = False


@dataclass(frozen=True)
class Comparison:
    columns: list[str]
    rows: list[Row]
    summary: dict[str, Any]  # of the first evaluation, for what all have in common


class _Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with RESULTS.opening(folder, csv.Error) as summary:
            if "origin" not in summary:
                raise TernError(f"{folder} was written by tern 0.1, which kept no ranks. Run `tern evaluate` again.")
            self.summary, self.metrics, self.models = summary, summary["metrics"], summary["origin"]["models"]
            self.samples, data = read_samples(folder / QUERIES, summary["ranks_sha256"]), summary["origin"]["data"]
            counts = summary["counts"]
            sizes = f"{counts['images']:,} images and {counts['captions']:,} captions"
            is_old_full = (summary["version"], summary["protocol"]) == (1, "full")  # which credited one image a caption
            self.conditions = {
                "protocol": "full as tern 0.2 scored it" if is_old_full else summary["protocol"],
                "kind of queries": "judged" if "judged_queries" in counts else "the data's own",
                "number of folds": counts["folds"],
                "data": f"{sizes} of the {summary['split']} split",
                "captions, their order or their groups (SHA-256)": f"{data['captions']:.12}",
                **{f"{name} (SHA-256)": f"{data[name]:.12}" for name in ("judgements", "ratings") if name in data},
                **({f"nDCG {name}": own for name, own in summary["ndcg"].items()} if self._has_ndcg() else {}),
                **{f"{name} relevance": variant for name, variant in summary["relevance"].items()},
            }

    def _has_ndcg(self) -> bool:
        return any("ndcg" in key for key in self.metrics)

    @property
    def seed(self) -> int | None:
        return self.models[0].get("seed") if len(self.models) == 1 else None

    @property
    def recipe(self) -> str:
        """Equal for evaluations of runs that differ only by seed."""
        if self.seed is None:
            return str(self.folder)
        run = self.models[0]
        settings = {key: own for key, own in flattened(run["settings"]).items() if not _INCIDENTAL.fullmatch(key)}
        features = self.summary["origin"]["data"]["features"]
        return json.dumps([settings, run["trained_on"], run["weights"], features, self.remark], sort_keys=True)

    @property
    def remark(self) -> str:
        """What its row's name must also say."""
        remarks = [f"{model['dimensions']} dimensions" for model in self.models if model.get("dimensions")]
        remarks += [f"stopped, step {model['step']}" for model in self.models if model.get("stopped")]
        counts = self.summary["counts"]
        if scored := counts.get("training_photos_scored"):
            remarks.append(f"trained on {scored:,} of these photos")
        return f" ({'; '.join(dict.fromkeys(remarks))})" if remarks else ""


def compare(
    folders: Sequence[Path], metrics: Sequence[str] = (), names: Sequence[str] = (), *, published: bool = False
) -> Comparison:
    """Each of `folders` holds an evaluation, or a sweep's. `metrics` chooses the columns; `names` names the rows."""
    found = {own.resolve(): own for folder in folders for own in _evaluations_in(folder)}
    evaluations = [_Results(folder) for folder in found.values()]
    _check_alike(evaluations)
    groups, columns = _by_recipe(evaluations), _columns(evaluations, metrics)
    if names and len(names) != len(groups):
        raise TernError(f"There are {len(groups)} rows, {abridge(_names(groups))}. Give --name once for each.")
    rows, first_means, first_samples = list[Row](), dict[str, float](), dict[str, np.ndarray]()
    for name, group in zip(names or _names(groups), groups, strict=True):
        if names:
            log.info("%s is %s.", name, abridge([str(own.folder) for own in group]))
        values = {key: [own.metrics[key] for own in group] for key in columns if all(key in o.metrics for o in group)}
        means = {key: float(np.mean(own)) for key, own in values.items()}
        deviations = {key: float(np.std(own, ddof=1)) for key, own in values.items() if len(group) > 1}
        samples = {key: np.mean([own.samples[key] for own in group], 0) for key in means if key in group[0].samples}
        if directions(group[0].summary) != directions(evaluations[0].summary):
            samples = {}  # an index's captions are drawn one by one, and a run's with their images
        differences = {key: means[key] - first_means[key] for key in means if key in first_means}
        rows.append(
            Row(
                name + group[0].remark,
                means,
                len(group),
                deviations,
                differences,
                paired_intervals(samples, first_samples),
            )
        )
        if len(rows) == 1:
            first_means, first_samples = means, samples
    return Comparison(columns, (_published(evaluations, columns) if published else []) + rows, evaluations[0].summary)


def _evaluations_in(folder: Path) -> list[Path]:
    below = sorted(filter(RESULTS.holds, folder.glob("*/")), key=_naturally)
    if RESULTS.holds(folder) and below:
        log.warning("%s holds an evaluation itself, so the %d in its folders are left out.", folder, len(below))
    elif not RESULTS.holds(folder) and not below and not (folder / "metrics.json").exists():
        problem = "holds no evaluation" if folder.exists() else "does not exist"
        raise TernError(f"{folder} {problem}. Give the `out` of `tern evaluate`.")
    return [folder] if RESULTS.holds(folder) or not below else below


def _naturally(folder: Path) -> list[Any]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", folder.name))]


def _check_alike(evaluations: Sequence[_Results]) -> None:
    seen: dict[str, _Results] = {}
    for own in evaluations:
        for name, value in own.conditions.items():
            first = seen.setdefault(name, own)
            # The same images may be one source's test split and all of another.
            is_same_data = first.summary["origin"]["data"]["captions"] == own.summary["origin"]["data"]["captions"]
            if first.conditions[name] != value and not (name == "data" and is_same_data):
                raise TernError(
                    f"{first.folder} and {own.folder} differ in their {name}: "
                    f"{first.conditions[name]} against {value}. Evaluate both in the same way."
                )


def _by_recipe(evaluations: Sequence[_Results]) -> list[list[_Results]]:
    """A second run with the same seed is no further sample, so it begins another row."""
    groups, repeats = defaultdict[tuple[str, int], list[_Results]](list), defaultdict[object, int](int)
    for own in evaluations:
        groups[own.recipe, repeats[own.recipe, own.seed]].append(own)
        repeats[own.recipe, own.seed] += 1
    return list(groups.values())


def _columns(evaluations: Sequence[_Results], chosen: Sequence[str]) -> list[str]:
    present = list(dict.fromkeys(key for own in evaluations for key in own.metrics))
    if unknown := [key for key in chosen if key not in present]:
        raise TernError(f"No evaluation has the metric {unknown[0]}. They have {', '.join(present)}.")
    return list(dict.fromkeys(chosen)) or main_columns(present)


def _names(groups: Sequence[Sequence[_Results]]) -> list[str]:
    """The shortest that tell the rows apart: the models' names, their paths, or else the evaluations' folders."""
    for name_of in (
        lambda own: " + ".join(Path(model["path"]).name or model["path"] for model in own.models),
        lambda own: own.summary["model"]["path"],
        lambda own: str(own.folder),
    ):
        names = [_without_seed([name_of(own) for own in group]) for group in groups]
        if all(names) and len({name + group[0].remark for name, group in zip(names, groups, strict=True)}) == len(
            names
        ):
            return names
    return [str(group[0].folder) for group in groups]


def _without_seed(names: list[str]) -> str:
    """
    >>> _without_seed(["seed=0,model=tern", "seed=1,model=tern"]), _without_seed(["big-s10", "big-s11"])
    ('model=tern', 'big')
    """
    if len(set(names)) == 1:
        return names[0]
    names = [re.sub(r"[\W_]?seed[\W_]?\d+", "", name).strip(",_-/") for name in names]
    shared = os.path.commonprefix(names)  # noqa: RUF071 - these are names, not paths
    return shared if len(set(names)) == 1 else re.sub(r"([\W_]+s?)?\d*$", "", shared, count=1)


def _published(evaluations: Sequence[_Results], columns: Sequence[str]) -> list[Row]:
    summary = evaluations[0].summary
    if not (rows := PUBLISHED.get(summary["published"])):
        raise TernError(
            "The published figures are for COCO's test split in Karpathy's order, under protocol=1k or 5k. "
            f"{evaluations[0].folder} is of other data or another protocol. Leave out --published."
        )
    with_ndcg = [own.summary for own in evaluations if any("ndcg" in key and key in own.metrics for key in columns)]
    if any(own["ndcg"]["gain"] == "linear" or own["relevance"].get("rouge_l") == "rouge-score" for own in with_ndcg):
        raise TernError("The published nDCGs have exponential gain and the papers' ROUGE-L. Evaluate with those.")
    shown = {
        name: {key: own for key, own in zip(PUBLISHED_KEYS, row, strict=True) if own and key in columns}
        for name, row in rows.items()
    }
    if not any(shown.values()):
        raise TernError(f"The published figures are {', '.join(PUBLISHED_KEYS)}. Give one of them with --metric.")
    return [Row(name, means, is_published=True) for name, means in shown.items() if means]
