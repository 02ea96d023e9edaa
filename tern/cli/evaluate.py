"""`tern evaluate`."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tern.cli.hydra_program import structured
from tern.cli.metrics_table import print_metrics
from tern.cli.terminal import log
from tern.data.collection import Collection
from tern.data.sources import open_collection
from tern.data.store import Store
from tern.errors import TernError, check_at_least, check_choice
from tern.evaluation.embeddings import score_embeddings, score_image_embeddings
from tern.evaluation.image_evaluation import ImageEvaluation
from tern.evaluation.image_ranking import ImageTask, image_relevance
from tern.evaluation.judgements import read_pairs
from tern.evaluation.outcomes import NDCG_DEPTH
from tern.evaluation.protocols import Evaluation, Protocol, available_relevances
from tern.evaluation.relevance import METRICS, Relevance, RelevanceOptions
from tern.evaluation.relevance.spice.spacy_model import find_spacy_model
from tern.evaluation.results import check_results_folder, write_results
from tern.graphs.settings import GraphSettings

if TYPE_CHECKING:
    from tern.graphs.evaluation import GraphReranker

_GRADES = (0, 3)
_VALIDATION_IMAGES = 1000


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
    judgements: str | None
    ratings: str | None
    depth: int
    rerank: str | None
    graph: GraphSettings
    trainer: _Hardware

    def __post_init__(self) -> None:
        if (self.checkpoint is None) == (self.embeddings is None):
            raise TernError("Give either checkpoint=RUN or embeddings=FILE.npz.")
        if not isinstance(self.relevance, list):
            raise TernError("relevance is a list, such as [rouge_l,spice], or [] for none.")
        for name in self.relevance:
            check_choice("relevance", name, METRICS)
        if self.protocol != "i2i" and (self.judgements or self.ratings or self.depth != NDCG_DEPTH):
            raise TernError("judgements, ratings and depth measure images against images. Add protocol=i2i.")
        if self.protocol == "i2i" and not (self.relevance or self.judgements or self.ratings):
            raise TernError("protocol=i2i needs a relevance, judgements=FILE or ratings=FILE to measure against.")
        check_at_least("depth", self.depth, 1)
        if self.rerank is not None:
            check_choice("rerank", self.rerank, ["graph"])
            if self.protocol != "i2i":
                self.graph.check_for_texts()
        elif self.graph != GraphSettings():
            raise TernError("The graph settings have no effect without rerank=graph.")


class _Scored(NamedTuple):
    scores: np.ndarray  # [captions or images, images]
    model: dict[str, str]
    relevances: dict[str, Relevance]
    validation: tuple[Collection, np.ndarray] | None = None  # to choose the graph's weight on


def run(given: dict[str, Any]) -> None:
    settings = structured(_Settings, given)
    protocol = Protocol(name=settings.protocol, split=settings.split, folds=settings.folds, gain=settings.gain)
    check_results_folder(Path(settings.out))
    # All input is read before the scores, which can take long: a wrong file should not waste them.
    whole = open_collection(Path(settings.data.path), _path(settings.data.images))
    collection = protocol.select(whole)
    judgements = read_pairs(Path(settings.judgements), collection, _GRADES) if settings.judgements else None
    ratings = read_pairs(Path(settings.ratings), collection) if settings.ratings else None
    reranker = _reranker(settings)
    scored = (_of_run if settings.checkpoint else _of_embeddings)(settings, whole, collection)
    if scored is None:
        return
    own = collection, scored.scores
    common: dict[str, Any] = {"protocol": protocol, "collection": collection, "scores": scored.scores}
    common |= {"model": scored.model, "relevances": scored.relevances}
    evaluation: Evaluation | ImageEvaluation
    if protocol.name == "i2i":
        relevances = {name: image_relevance(found.matrix, collection) for name, found in scored.relevances.items()}
        task = ImageTask(
            relevances=relevances, judgements=judgements, ratings=ratings, depth=settings.depth, gain=settings.gain
        )
        others = reranker.for_images(own, scored.validation, task) if reranker else {}
        evaluation = ImageEvaluation(**common, task=task, others=others)
    else:
        others = reranker.for_texts(own, scored.validation, protocol.fold_count) if reranker else {}
        evaluation = Evaluation(**common, others=others)
    write_results(evaluation, Path(settings.out), save_scores=settings.save_scores)
    print_metrics(evaluation.summary)
    log.info("Wrote metrics.json and report.html in %s.", settings.out)


def _of_embeddings(settings: _Settings, whole: Collection, collection: Collection) -> _Scored:
    file = Path(settings.embeddings or "")
    if settings.protocol == "i2i":
        scores = score_image_embeddings(file, collection)
    else:
        scores = score_embeddings(file, whole.split(settings.split), collection)
    with file.open("rb") as stream:
        identity = {"path": str(file), "sha256": hashlib.file_digest(stream, "sha256").hexdigest()}
    return _Scored(scores, identity, _relevances(settings, collection))


def _of_run(settings: _Settings, whole: Collection, collection: Collection) -> _Scored | None:
    """None on all ranks but the first."""
    # Embeddings are evaluated without loading torch.
    from tern.cli.ranks import on_devices
    from tern.distributed import from_leader, is_leader
    from tern.models.inference import score_collection, score_images
    from tern.models.run import load_model, model_identity, was_trained_on

    run, store, hardware = Path(settings.checkpoint or ""), Store(Path(settings.data.path)), settings.trainer
    if not whole.has_splits and was_trained_on(run, whole):
        log.warning(
            "This data has no splits and the model was trained on it, so these figures flatter it. "
            "For fair ones, give the captions a `split` column of train, val and test."
        )
    score = score_images if settings.protocol == "i2i" else score_collection
    with on_devices(hardware.devices, hardware.accelerator, hardware.num_nodes) as device:
        model, relevances, validation = load_model(run, device), {}, None
        model.check_accepts(store.spec, store.folder)
        identity = model_identity(run, model)
        from_leader(lambda: relevances.update(_relevances(settings, collection)))
        scores = score(model, store, collection)
        has_other_val = settings.split not in ("val", "all") and sum(i.split == "val" for i in whole.images) > 1
        if settings.rerank and settings.graph.weight is None and has_other_val:
            val = whole.split("val").head(_VALIDATION_IMAGES)
            validation = val, score(model, store, val)
        return _Scored(scores, identity, relevances, validation) if is_leader() else None


def _reranker(settings: _Settings) -> "GraphReranker | None":
    if settings.rerank is None:
        return None
    from tern.graphs.evaluation import GraphReranker

    if settings.protocol != "i2i":
        find_spacy_model(settings.spacy_model)
    return GraphReranker(Store(Path(settings.data.path)), settings.graph, settings.spacy_model)


def _relevances(settings: _Settings, collection: Collection) -> dict[str, Relevance]:
    options = RelevanceOptions(
        rouge_variant=settings.rouge_variant,
        rouge_l_file=_path(settings.rouge_l_file),
        spice_file=_path(settings.spice_file),
        spacy_model=None if settings.spice_file and settings.rerank else settings.spacy_model,
    )
    return available_relevances(settings.relevance, collection, options)


def _path(text: str | None) -> Path | None:
    return None if text is None else Path(text)
