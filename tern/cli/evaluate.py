"""`tern evaluate`."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tern.cli.hydra_program import structured
from tern.cli.terminal import log, printable
from tern.data.collection import Collection
from tern.data.sources import open_collection
from tern.data.store import Store
from tern.errors import TernError, check_choice
from tern.evaluation import tables
from tern.evaluation.embeddings import score_embeddings
from tern.evaluation.protocols import Evaluation, Protocol, available_relevances
from tern.evaluation.relevance import METRICS, Relevance, RelevanceOptions
from tern.evaluation.results import check_results_folder, write_results


@dataclass(frozen=True, kw_only=True)
class _Data:
    path: str
    images: str | None


@dataclass(frozen=True, kw_only=True)
class _Hardware:
    accelerator: str
    devices: int | str
    num_nodes: int


@dataclass(frozen=True, kw_only=True)
class _Settings:
    """conf/evaluate.yaml explains each field."""

    checkpoint: str | None
    embeddings: str | None
    data: _Data
    out: str
    split: str
    protocol: str
    folds: int | None
    save_scores: bool
    relevance: list[str]
    gain: str
    rouge_variant: str
    rouge_l_file: str | None
    spice_file: str | None
    spacy_model: str | None
    trainer: _Hardware

    def __post_init__(self) -> None:
        if (self.checkpoint is None) == (self.embeddings is None):
            raise TernError("Give either checkpoint=RUN or embeddings=FILE.npz.")
        if not isinstance(self.relevance, list):
            raise TernError("relevance is a list, such as [rouge_l,spice], or [] for none.")
        for name in self.relevance:
            check_choice("relevance", name, METRICS)


_PLAIN: dict[str, Any] = {"box": box.SIMPLE_HEAD, "pad_edge": False, "padding": (0, 0, 0, 1)}


def run(given: dict[str, Any]) -> None:
    settings = structured(_Settings, given)
    protocol = Protocol(name=settings.protocol, split=settings.split, folds=settings.folds, gain=settings.gain)
    check_results_folder(Path(settings.out))
    evaluation = (_of_run if settings.checkpoint else _of_embeddings)(settings, protocol)
    if evaluation is not None:
        write_results(evaluation, Path(settings.out), save_scores=settings.save_scores)
        _print(evaluation.summary)
        log.info("Wrote metrics.json and report.html in %s.", settings.out)


def _of_embeddings(settings: _Settings, protocol: Protocol) -> Evaluation:
    file = Path(settings.embeddings or "")
    whole = open_collection(Path(settings.data.path), _path(settings.data.images))
    collection = protocol.select(whole)
    scores = score_embeddings(file, whole.split(protocol.split), collection)
    with file.open("rb") as stream:
        identity = {"path": str(file), "sha256": hashlib.file_digest(stream, "sha256").hexdigest()}
    relevances = _relevances(settings, collection)
    return Evaluation(protocol=protocol, collection=collection, scores=scores, relevances=relevances, model=identity)


def _of_run(settings: _Settings, protocol: Protocol) -> Evaluation | None:
    """None on all ranks but the first."""
    # Embeddings are evaluated without loading torch.
    from tern.cli.ranks import on_devices
    from tern.distributed import from_leader, is_leader
    from tern.models.inference import score_collection
    from tern.models.run import load_model, model_identity, was_trained_on

    run, store, hardware = Path(settings.checkpoint or ""), Store(Path(settings.data.path)), settings.trainer
    collection = protocol.select(store.collection)
    collection = replace(collection, photo_folder=_path(settings.data.images) or collection.photo_folder)
    if not store.collection.has_splits and was_trained_on(run, store.collection):
        log.warning("This data has no splits and the model was trained on it, so these figures flatter it.")
    with on_devices(hardware.devices, hardware.accelerator, hardware.num_nodes) as device:
        model = load_model(run, device)
        identity, relevances = model_identity(run, model), {}
        model.check_accepts(store.spec, store.folder)
        # Before the scores, which can take long: a wrong relevance file should not waste them.
        from_leader(lambda: relevances.update(_relevances(settings, collection)))
        scores = score_collection(model, store, collection)
        if not is_leader():
            return None
    return Evaluation(protocol=protocol, collection=collection, scores=scores, relevances=relevances, model=identity)


def _relevances(settings: _Settings, collection: Collection) -> dict[str, Relevance]:
    options = RelevanceOptions(
        rouge_variant=settings.rouge_variant,
        rouge_l_file=_path(settings.rouge_l_file),
        spice_file=_path(settings.spice_file),
        spacy_model=settings.spacy_model,
    )
    return available_relevances(settings.relevance, collection, options)


def _path(text: str | None) -> Path | None:
    return None if text is None else Path(text)


def _print(summary: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)

    def cells(figure: tables.Figure) -> tuple[str, Text]:
        return figure.value, Text(figure.interval, "dim")

    table = Table("", **_PLAIN)
    for label in tables.DIRECTION_LABELS.values():
        table.add_column(label, justify="right")
        table.add_column("95%", header_style="dim")
    for label, (t2i, i2t) in tables.metric_rows(summary).items():
        table.add_row(label, *cells(t2i), *cells(i2t))
    table.add_row("rsum, both ways", *cells(tables.figure(summary, "rsum")), style="bold")
    console.print(tables.headline(summary), table)
    if "folds" in summary:
        headings, rows = tables.fold_rows(summary)
        folds = Table("fold", *headings, **_PLAIN)
        for label, row in rows.items():
            folds.add_row(label, *row)
        console.print(folds)
    for name, variant in summary["relevance"].items():
        console.print(f"{tables.RELEVANCE_LABELS[name]}: {printable(variant)}", style="dim", soft_wrap=True)
