"""The README.md of a run on the hub."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from tern.data.regions import READY_FEATURES
from tern.errors import TernError
from tern.evaluation import tables
from tern.evaluation.comparison_text import markdown_text
from tern.evaluation.notes import notes
from tern.evaluation.origin import flattened
from tern.evaluation.results import RESULTS
from tern.models.run import SavedRun, stop_notice
from tern.models.saving import is_stopped, step_of
from tern.runtime.targets import foreign_targets


def model_card(run: SavedRun, repository: str, evaluation: Path | None) -> str:
    """`evaluation` is a folder from `tern evaluate`, or its metrics.json."""
    bases = [name.partition("@")[0] for name, weights in run.pretrained.items() if weights.revision]
    facts = {"library_name": "tern", "tags": ["image-text-retrieval"]} | ({"base_model": bases} if bases else {})
    sha256 = run.weights_hash()
    settings = flattened(run.model) | {"weights (SHA-256)": sha256}
    parts = [
        f"---\n{yaml.safe_dump(facts)}---",
        f"# {markdown_text(repository)}",
        "An image-text retrieval model for the Python package `tern-retrieval`.",
        *([stop_notice("Its training", step_of(run))] if is_stopped(run) else []),
        *_usage(run, repository),
        "## Results",
        *(_results(evaluation, sha256) if evaluation else ["No evaluation was pushed with these weights."]),
        "## Model",
        _table(["setting", "value"], ([key, str(value)] for key, value in settings.items()), "---"),
    ]
    return "\n\n".join(parts) + "\n"


def _usage(run: SavedRun, repository: str) -> Iterator[str]:
    own_code, extractor = foreign_targets(run.model), run.features.extractor
    reads_photos = extractor not in (None, READY_FEATURES)
    code = ["import tern", "", f'model = tern.load("{repository}"{", trust_code=True" * bool(own_code)})']
    code.append('texts = model.encode_texts(["a dog on a beach"])')
    code += ['scores = model.score(texts, model.encode_images(["photo.jpg"]))'] * reads_photos
    yield "\n".join(["```python", *code, "```"])
    if own_code:
        yield f"Loading it imports code that you must have and trust: {markdown_text(', '.join(own_code))}."
    if not reads_photos:
        yield f"It takes ready region features of width {run.features.width}, and cannot read photos."
    elif str(extractor).startswith("/"):
        yield (
            f"It needs the model {markdown_text(str(extractor)[1:])}, which is not on the hub. "
            "Set `TERN_MODELS` to a folder with a copy."
        )
    else:
        yield f"It reads photos through {markdown_text(str(extractor))}, which is downloaded when it is first needed."


def _results(evaluation: Path, sha256: str) -> list[str]:
    folder = evaluation.parent if evaluation.name == "metrics.json" else evaluation
    if not RESULTS.holds(folder):
        raise TernError(f"{evaluation} is not an evaluation. Give the folder that `tern evaluate` wrote.")
    with RESULTS.opening(folder) as summary:
        if summary["model"]["sha256"] != sha256:
            raise TernError(
                f"{evaluation} evaluates other weights ({summary['model']['sha256']:.12}) than this run's "
                f"({sha256:.12}). Evaluate the run as it is now, and give that folder."
            )
        return list(_figures(summary))


def _figures(summary: dict[str, Any]) -> Iterator[str]:
    yield markdown_text(f"{tables.headline(summary)}. In brackets are 95% intervals.")
    yield from map(markdown_text, notes(summary, of_models=False))
    directions = tables.direction_labels(summary)
    if summary["protocol"] == "i2i":
        yield _figure_table(*tables.ranking_rows(summary))
    else:
        yield _figure_table(directions, tables.metric_rows(summary))
    if "rsum" in summary["metrics"]:
        yield f"rsum: {_cell(tables.figure(summary, 'rsum'))}"
    if extended := tables.metric_rows(summary, extended=True):
        yield from (tables.extended_note(summary), _figure_table(directions, extended))
    if summary.get("pretrained"):
        yield from ("Against the pretrained model that it started as:", _figure_table(*tables.gain_rows(summary)))
    yield "\n".join(f"- **{term}**: {meaning}" for term, meaning in tables.terms(summary).items())


def _cell(figure: tables.Figure) -> str:
    return figure.value + f" ({figure.interval})" * bool(figure.interval)


def _figure_table(headings: Sequence[str], rows: Mapping[str, Sequence[tables.Figure]]) -> str:
    return _table(["", *headings], ([label, *map(_cell, figures)] for label, figures in rows.items()), "---:")


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], rule: str) -> str:
    lines = [headings, ["---", *[rule] * (len(headings) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(markdown_text, line))} |" for line in lines)
