"""Writes the model card of a run on the Hugging Face hub: how to load it, its evaluation and its settings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from tern.data.regions import READY_FEATURES
from tern.errors import TernError
from tern.evaluation import tables
from tern.evaluation.comparison_text import markdown_text
from tern.evaluation.metrics_format import RESULTS, upgrade_summary
from tern.evaluation.notes import notes
from tern.evaluation.origin import flattened
from tern.models.run import SavedRun, stop_notice
from tern.models.saving import is_stopped, step_of
from tern.runtime.targets import foreign_targets

_PLAIN_USAGE = """\
## With sentence-transformers

```python
from PIL import Image
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("{repository}")
scores = model.similarity(model.encode(["a dog on a beach"]), model.encode([Image.open("photo.jpg")]))
```

## With transformers

```python
from PIL import Image
from transformers import AutoModel, AutoProcessor

model, processor = AutoModel.from_pretrained("{repository}"), AutoProcessor.from_pretrained("{repository}")
outputs = model(**processor(text=["a dog on a beach"], images=[Image.open("photo.jpg")], return_tensors="pt"))
scores = outputs.text_embeds @ outputs.image_embeds.T
```

The scores are cosines. `logit_scale` and any `logit_bias` are the pretrained model's: the logits rank as the cosines
do, but the probabilities that follow from them are not calibrated for these weights."""


def model_card(run: SavedRun, repository: str, evaluation: Path | None, *, is_plain: bool = False) -> str:
    """The card's Markdown. `evaluation` is a folder from `tern evaluate`, or its metrics.json.

    `is_plain` says that the repository also holds the run as a plain CLIP or SigLIP model.
    """
    bases = [name.partition("@")[0] for name, weights in run.pretrained.items() if weights.revision]
    front_matter: dict[str, Any] = {"library_name": "tern", "tags": ["image-text-retrieval"]}
    if is_plain:
        front_matter |= {"library_name": "transformers", "pipeline_tag": "zero-shot-image-classification"}
        front_matter["tags"] += ["sentence-transformers", "tern"]
    if bases:
        front_matter["base_model"] = bases
    sha256 = run.weights_hash()
    settings = flattened(run.model) | {"weights (SHA-256)": sha256}

    paragraphs = [
        f"---\n{yaml.safe_dump(front_matter)}---",
        f"# {markdown_text(repository)}",
        "An image-text retrieval model, made with the Python package `tern-retrieval`.",
    ]
    if is_stopped(run):
        paragraphs.append(stop_notice("Its training", step_of(run)))
    if is_plain:
        paragraphs += [_PLAIN_USAGE.format(repository=repository), "## With tern"]
    paragraphs += _usage(run, repository)
    if run.model.get("hubness"):
        paragraphs.append("For its hubness correction, its weights include vectors of training captions and photos.")
    paragraphs.append("## Results")
    paragraphs += _results(evaluation, sha256) if evaluation else ["No evaluation was pushed with these weights."]
    paragraphs.append("## Model")
    paragraphs.append(_table(["setting", "value"], ([key, str(value)] for key, value in settings.items()), "---"))
    return "\n\n".join(paragraphs) + "\n"


def _usage(run: SavedRun, repository: str) -> Iterator[str]:
    """The paragraphs on loading the run: a snippet of Python, and what else that needs."""
    custom_classes = foreign_targets(run.model)
    extractor = run.features.extractor
    reads_photos = extractor not in (None, READY_FEATURES)
    trust = ", trust_code=True" if custom_classes else ""
    code = [
        "import tern",
        "",
        f'model = tern.load("{repository}"{trust})',
        'texts = model.encode_texts(["a dog on a beach"])',
    ]
    if reads_photos:
        code.append('scores = model.score(texts, model.encode_images(["photo.jpg"]))')
    yield "\n".join(["```python", *code, "```"])
    if custom_classes:
        yield f"Loading it imports code that you must have and trust: {markdown_text(', '.join(custom_classes))}."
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
        return list(_figures(upgrade_summary(summary)))


def _figures(summary: dict[str, Any]) -> Iterator[str]:
    yield markdown_text(f"{tables.headline(summary)}. In brackets are 95% intervals.")
    yield from map(markdown_text, notes(summary, of_models=False))
    directions = tables.direction_labels(summary)
    if summary["protocol"] == "i2i":
        yield _figure_table(*tables.ranking_rows(summary))
    elif summary["protocol"] == "contrast":
        yield _figure_table(*tables.contrast_rows(summary))
    else:
        yield _figure_table(directions, tables.metric_rows(summary))
    if "rsum" in summary["metrics"]:
        yield f"rsum: {_cell(tables.figure(summary, 'rsum'))}"
    extended = tables.metric_rows(summary, extended=True)
    if extended:
        yield tables.extended_note(summary)
        yield _figure_table(directions, extended)
    if summary.get("pretrained"):
        yield "Against the pretrained model that it started as:"
        yield _figure_table(*tables.gain_rows(summary))
    yield "\n".join(f"- **{term}**: {meaning}" for term, meaning in tables.terms(summary).items())


def _cell(figure: tables.Figure) -> str:
    return f"{figure.value} ({figure.interval})" if figure.interval else figure.value


def _figure_table(headings: Sequence[str], rows: Mapping[str, Sequence[tables.Figure]]) -> str:
    return _table(["", *headings], ([label, *map(_cell, figures)] for label, figures in rows.items()), "---:")


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], alignment: str) -> str:
    lines = [headings, ["---", *[alignment] * (len(headings) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(markdown_text, line))} |" for line in lines)
