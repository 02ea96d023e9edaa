"""`tern evaluate`: from a run or a file of embeddings to metrics.json and report.html."""

import hashlib
import logging
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tern.data.captions import FieldNames
from tern.data.collection import Collection
from tern.data.embeddings import score_embeddings, score_image_embeddings
from tern.data.sources import open_collection
from tern.data.store import Store
from tern.evaluation.image_ranking import ImageEvaluation, ImageTask, image_relevance
from tern.evaluation.judgements import read_pairs
from tern.evaluation.protocols import Evaluation, Protocol, available_relevances
from tern.evaluation.relevance import Relevance, RelevanceOptions
from tern.evaluation.results import check_results_folder, write_results
from tern.evaluation.settings import EvaluateSettings
from tern.language.spacy_model import find_spacy_model
from tern.models.run import SavedRun, find_model
from tern.runtime.placement import is_follower

if TYPE_CHECKING:
    from tern.evaluation.reranking import GraphRankings

log = logging.getLogger(__name__)

_GRADES = (0, 3)
_VALIDATION_IMAGES = 1000


class _Outputs(NamedTuple):
    scores: np.ndarray  # [captions or images, images]
    model: dict[str, str]
    relevances: dict[str, Relevance]
    validation: tuple[Collection, np.ndarray] | None = None  # to choose the graph's weight on


def run_evaluation(settings: EvaluateSettings) -> dict[str, Any] | None:
    """Write the results, and return the contents of metrics.json; None on all ranks but the first."""
    protocol = Protocol(name=settings.protocol, split=settings.split, folds=settings.folds, gain=settings.gain)
    check_results_folder(settings.out)
    # All input is read before the scores, which can take long: a wrong file should not waste them.
    data = settings.data
    whole = open_collection(data.path, data.images, FieldNames(data.image_field, data.caption_field, data.split_field))
    collection = protocol.select(whole)
    judgements = read_pairs(settings.judgements, collection, _GRADES) if settings.judgements else None
    ratings = read_pairs(settings.ratings, collection) if settings.ratings else None
    reranker = _reranker(settings)
    scored = (_of_run if settings.checkpoint else _of_embeddings)(settings, whole, collection)
    if scored is None:
        return None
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
    write_results(evaluation, settings.out, save_scores=settings.save_scores)
    return evaluation.summary


def _of_embeddings(settings: EvaluateSettings, whole: Collection, collection: Collection) -> _Outputs | None:
    if is_follower():  # there is nothing to share
        return None
    file = settings.embeddings
    assert file is not None
    if settings.protocol == "i2i":
        scores = score_image_embeddings(file, collection)
    else:
        scores = score_embeddings(file, whole.split(settings.split), collection)
    with file.open("rb") as stream:
        identity = {"path": str(file), "sha256": hashlib.file_digest(stream, "sha256").hexdigest()}
    return _Outputs(scores, identity, _relevances(settings, collection))


def _of_run(settings: EvaluateSettings, whole: Collection, collection: Collection) -> _Outputs | None:
    # Imported here, so that embeddings are evaluated without loading torch.
    from tern.models.inference import score_collection, score_images
    from tern.models.saving import load_model, model_identity
    from tern.runtime.distributed import from_leader, is_leader
    from tern.runtime.launch import process_group

    run, store = settings.checkpoint, Store(settings.data.path)
    assert run is not None
    if not whole.has_splits and isinstance(saved := find_model(run), SavedRun) and saved.was_trained_on(whole):
        log.warning(
            "This data has no splits and the model was trained on it, so these figures flatter it. "
            "For fair ones, give the captions a `split` column of train, val and test."
        )
    score = score_images if settings.protocol == "i2i" else score_collection
    with process_group(settings.trainer) as device:
        model, relevances, validation = load_model(run, device, trust_code=settings.trust_code), {}, None
        model.check_accepts(store.spec, store.folder)
        identity = model_identity(run, model)
        from_leader(lambda: relevances.update(_relevances(settings, collection)))
        scores = score(model, store, collection)
        has_other_val = settings.split not in ("val", "all") and sum(i.split == "val" for i in whole.images) > 1
        if settings.rerank and settings.graph.weight is None and has_other_val:
            val = whole.split("val").head(_VALIDATION_IMAGES)
            validation = val, score(model, store, val)
        return _Outputs(scores, identity, relevances, validation) if is_leader() else None


def _reranker(settings: EvaluateSettings) -> "GraphRankings | None":
    if settings.rerank is None:
        return None
    from tern.evaluation.reranking import GraphRankings

    if settings.protocol != "i2i":
        find_spacy_model(settings.spacy_model)
    return GraphRankings(Store(settings.data.path), settings.graph, settings.spacy_model)


def _relevances(settings: EvaluateSettings, collection: Collection) -> dict[str, Relevance]:
    options = RelevanceOptions(
        rouge_variant=settings.rouge_variant,
        rouge_l_file=settings.rouge_l_file,
        spice_file=settings.spice_file,
        spacy_model=None if settings.spice_file and settings.rerank else settings.spacy_model,
    )
    return available_relevances(settings.relevance, collection, options)
