"""Compares evaluations: one row per model, with its mean over seeds and its paired difference from the first model."""

import csv
import json
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tern.errors import TernError, abridge
from tern.evaluation.metrics import paired_intervals
from tern.evaluation.metrics_format import QUERIES, RESULTS, upgrade_summary
from tern.evaluation.origin import flattened
from tern.evaluation.query_table import read_samples
from tern.evaluation.tables import PUBLISHED, PUBLISHED_KEYS, directions, main_columns

log = logging.getLogger(__name__)

# Settings that say where and how fast a run trained, and not what it learnt.
_INCIDENTAL_SETTINGS = re.compile(
    r"seed|out|trust_code|logger.*|data\.(path|images|catalogue|workers)|"
    r"trainer\.(accelerator|devices|num_nodes|chunk_size|compile|log_every_n_steps|checkpoint_every_n_steps)"
)


@dataclass(frozen=True)
class ComparedModel:
    """One row of the table. Its dictionaries are keyed by the metrics' names in metrics.json."""

    name: str
    means: dict[str, float]
    seeds: int = 1
    deviations: dict[str, float] = field(default_factory=dict)  # standard deviations, if there are several seeds
    differences: dict[str, float] = field(default_factory=dict)  # from the first row
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)  # of the differences
    is_published: bool = False


@dataclass(frozen=True)
class Comparison:
    """A table of models by metrics."""

    columns: list[str]
    rows: list[ComparedModel]
    summary: dict[str, Any]  # the first evaluation's metrics.json, for the facts that all have in common


class _SavedEvaluation:
    """An evaluation's folder, read back. With `reranked`, its figures are those after reranking."""

    def __init__(self, folder: Path, *, reranked: bool = False) -> None:
        self.folder = folder
        with RESULTS.opening(folder, csv.Error) as stored:
            self.summary = upgrade_summary(stored)
            if self.summary["ranks_sha256"] is None:
                raise TernError(
                    f"{folder} was written by tern {self.summary['tern']}, which kept no ranks. "
                    "Run `tern evaluate` again."
                )
            self.metrics = (self.summary["reranked"] if reranked else self.summary)["metrics"]
            section = self.summary["reranked"] if reranked else {}
            self.reranker = {key: value for key, value in section.items() if key in ("reranker", "weight", "settings")}
            self.models = self.summary["origin"]["models"]
            self.data = self.summary["origin"]["data"]
            self.samples = read_samples(folder / QUERIES, self.summary, reranked=reranked)
            self.conditions = self._conditions()

    def with_reranked(self) -> list["_SavedEvaluation"]:
        """This one, and its reranked figures where the folder has what is needed to pair them."""
        if self.summary["protocol"] == "contrast" and "reranked" in self.summary:
            return [self, _SavedEvaluation(self.folder, reranked=True)]
        return [self]

    @property
    def seed(self) -> int | None:
        return self.models[0].get("seed") if len(self.models) == 1 else None

    @property
    def recipe(self) -> str:
        """A key that is equal for evaluations of runs that differ only by seed."""
        if self.seed is None:
            return str(self.folder)
        run = self.models[0]
        settings = flattened(run["settings"])
        settings = {key: value for key, value in settings.items() if not _INCIDENTAL_SETTINGS.fullmatch(key)}
        images = self.data.get("features") or self.data["photos"]
        ingredients = [settings, run["trained_on"], run["weights"], images, self.remark, self.reranker]
        return json.dumps(ingredients, sort_keys=True)

    @property
    def remark(self) -> str:
        """The caveats that follow the row's name in brackets, or an empty string."""
        remarks = [f"{model['dimensions']} dimensions" for model in self.models if model.get("dimensions")]
        remarks += [f"stopped, step {model['step']}" for model in self.models if model.get("stopped")]
        scored = self.summary["counts"].get("training_photos_scored")
        if scored:
            remarks.append(f"trained on {scored:,} of these photos")
        if self.reranker:
            remarks.append(f"reranked by {self.reranker['reranker']}, weight {self.reranker['weight']:g}")
        return f" ({'; '.join(dict.fromkeys(remarks))})" if remarks else ""

    def _conditions(self) -> dict[str, Any]:
        """What must be equal for two evaluations to be comparable. The keys appear in the error message."""
        summary = self.summary
        counts = summary["counts"]
        conditions = {
            "protocol": summary.get("protocol_variant", summary["protocol"]),
            "kind of queries": "judged" if "judged_queries" in counts else "the data's own",
            "number of folds": counts["folds"],
            "data": f"{counts['images']:,} images and {counts['captions']:,} captions of the {summary['split']} split",
            "captions, their order or their groups (SHA-256)": self.data["captions"][:12],
        }
        if "items" in counts:
            conditions["data"] = f"{counts['images']:,} images and {counts['items']:,} items"
        for name in ("judgements", "ratings"):
            if name in self.data:
                conditions[f"{name} (SHA-256)"] = self.data[name][:12]
        if any("ndcg" in key for key in self.metrics):
            conditions |= {f"nDCG {name}": value for name, value in summary["ndcg"].items()}
        return conditions | {f"{name} relevance": variant for name, variant in summary["relevance"].items()}


_Seeds = list[_SavedEvaluation]  # the evaluations of runs that differ only by seed


def compare(
    folders: Sequence[Path], metric: Sequence[str] = (), name: Sequence[str] = (), *, published: bool = False
) -> Comparison:
    """Compare the evaluations in `folders`. Each folder holds one evaluation, or a sweep with one per subfolder.

    `metric` lists the columns, and `name` has a name for each row. `published` adds the papers' figures.
    """
    distinct = {found.resolve(): found for folder in folders for found in _evaluations_in(folder)}
    evaluations = [each for folder in distinct.values() for each in _SavedEvaluation(folder).with_reranked()]
    _check_comparable(evaluations)
    groups = _group_seeds(evaluations)
    columns = _columns(evaluations, metric)
    row_names = _default_names(groups)
    if name:
        if len(name) != len(groups):
            raise TernError(f"There are {len(groups)} rows, {abridge(row_names)}. Give `name` once for each.")
        row_names = list(name)
        for row_name, group in zip(row_names, groups, strict=True):
            log.info("%s is %s.", row_name, abridge([str(evaluation.folder) for evaluation in group]))

    rows = _published_rows(evaluations, columns) if published else []
    for row_name, group in zip(row_names, groups, strict=True):
        rows.append(_row(row_name, group, columns, reference=None if group is groups[0] else groups[0]))
    return Comparison(columns, rows, evaluations[0].summary)


def _row(name: str, seeds: _Seeds, columns: Sequence[str], reference: _Seeds | None) -> ComparedModel:
    """The mean over a model's seeds, and its difference from the `reference` model."""
    means = _means(seeds, columns)
    deviations = {}
    if len(seeds) > 1:
        deviations = {key: float(np.std([seed.metrics[key] for seed in seeds], ddof=1)) for key in means}
    differences = {}
    bounds = {}
    if reference:
        reference_means = _means(reference, columns)
        differences = {key: means[key] - reference_means[key] for key in means if key in reference_means}
        # The bootstrap resamples single captions for an index, but clusters for a run, so those two are not paired.
        if directions(seeds[0].summary) == directions(reference[0].summary):
            keys = list(differences)
            bounds = paired_intervals(_mean_samples(seeds, keys), _mean_samples(reference, keys))
    return ComparedModel(name + seeds[0].remark, means, len(seeds), deviations, differences, bounds)


def _means(seeds: _Seeds, columns: Sequence[str]) -> dict[str, float]:
    """The mean over the seeds, for each metric that every seed has."""
    keys = [key for key in columns if all(key in seed.metrics for seed in seeds)]
    return {key: float(np.mean([seed.metrics[key] for seed in seeds])) for key in keys}


def _mean_samples(seeds: _Seeds, keys: Sequence[str]) -> dict[str, np.ndarray]:
    return {key: np.mean([seed.samples[key] for seed in seeds], axis=0) for key in keys if key in seeds[0].samples}


def _evaluations_in(folder: Path) -> list[Path]:
    """The folder itself if it is an evaluation, and else those of its subfolders that are."""
    subfolders = sorted(filter(RESULTS.holds, folder.glob("*/")), key=_natural_sort_key)
    if RESULTS.holds(folder):
        if subfolders:
            log.warning(
                "%s holds an evaluation itself, so the %d in its folders are left out.", folder, len(subfolders)
            )
        return [folder]
    if subfolders:
        return subfolders
    if (folder / "metrics.json").exists():
        return [folder]  # opening it will raise an error that explains the problem
    problem = "holds no evaluation" if folder.exists() else "does not exist"
    raise TernError(f"{folder} {problem}. Give the folder that `tern evaluate` wrote.")


def _natural_sort_key(folder: Path) -> list[Any]:
    """Puts seed=2 before seed=10."""
    return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", folder.name)]


def _check_comparable(evaluations: Sequence[_SavedEvaluation]) -> None:
    first_with: dict[str, _SavedEvaluation] = {}
    for evaluation in evaluations:
        for condition, value in evaluation.conditions.items():
            first = first_with.setdefault(condition, evaluation)
            if condition == "data" and first.data["captions"] == evaluation.data["captions"]:
                continue  # the same images may be one source's test split and all of another
            if first.conditions[condition] != value:
                raise TernError(
                    f"{first.folder} and {evaluation.folder} differ in their {condition}: "
                    f"{first.conditions[condition]} against {value}. Evaluate both in the same way."
                )


def _group_seeds(evaluations: Sequence[_SavedEvaluation]) -> list[_Seeds]:
    """Group the runs that differ only by seed. A repeated seed is no independent sample, so it starts a new group."""
    groups: dict[tuple[str, int], _Seeds] = defaultdict(list)
    repeats: Counter[tuple[str, int | None]] = Counter()
    for evaluation in evaluations:
        run = evaluation.recipe, evaluation.seed
        groups[evaluation.recipe, repeats[run]].append(evaluation)
        repeats[run] += 1
    return list(groups.values())


def _columns(evaluations: Sequence[_SavedEvaluation], chosen: Sequence[str]) -> list[str]:
    present = list(dict.fromkeys(key for evaluation in evaluations for key in evaluation.metrics))
    for key in chosen:
        if key not in present:
            raise TernError(f"No evaluation has the metric {key}. They have {', '.join(present)}.")
    return list(dict.fromkeys(chosen)) or main_columns(present)


def _default_names(groups: Sequence[_Seeds]) -> list[str]:
    """The shortest names that tell the rows apart: the models' names, their paths, or the evaluations' folders."""

    def model_names(evaluation: _SavedEvaluation) -> str:
        return " + ".join(Path(model["path"]).name or model["path"] for model in evaluation.models)

    def model_paths(evaluation: _SavedEvaluation) -> str:
        return str(evaluation.summary["model"]["path"])

    def folder(evaluation: _SavedEvaluation) -> str:
        return str(evaluation.folder)

    for name_of in (model_names, model_paths, folder):
        names = [_without_seed([name_of(evaluation) for evaluation in group]) for group in groups]
        labels = {name + group[0].remark for name, group in zip(names, groups, strict=True)}
        if all(names) and len(labels) == len(groups):
            return names
    return [folder(group[0]) for group in groups]


def _without_seed(names: list[str]) -> str:
    """One name for the runs of several seeds.

    >>> _without_seed(["seed=0,model=tern", "seed=1,model=tern"]), _without_seed(["big-s10", "big-s11"])
    ('model=tern', 'big')
    """
    if len(set(names)) == 1:
        return names[0]
    names = [re.sub(r"[\W_]?seed[\W_]?\d+", "", name).strip(",_-/") for name in names]
    if len(set(names)) == 1:
        return names[0]
    prefix = os.path.commonprefix(names)  # noqa: RUF071 - these are names, not paths
    return re.sub(r"([\W_]+s?)?\d*$", "", prefix, count=1)


def _published_rows(evaluations: Sequence[_SavedEvaluation], columns: Sequence[str]) -> list[ComparedModel]:
    papers = PUBLISHED.get(evaluations[0].summary["published"])
    if not papers:
        raise TernError(
            "The published figures are for COCO's test split in Karpathy's order, under protocol=1k or 5k. "
            f"{evaluations[0].folder} is of other data or another protocol. Leave out `published`."
        )
    for evaluation in evaluations:
        summary = evaluation.summary
        shows_ndcg = any("ndcg" in key and key in evaluation.metrics for key in columns)
        if shows_ndcg and (summary["ndcg"]["gain"] == "linear" or summary["relevance"].get("rouge_l") == "rouge-score"):
            raise TernError("The published nDCGs have exponential gain and the papers' ROUGE-L. Evaluate with those.")
    rows = []
    for name, figures in papers.items():
        means = {key: value for key, value in zip(PUBLISHED_KEYS, figures, strict=True) if value and key in columns}
        if means:
            rows.append(ComparedModel(name, means, is_published=True))
    if not rows:
        raise TernError(f"The published figures are {', '.join(PUBLISHED_KEYS)}. Give one of them with `metric`.")
    return rows
