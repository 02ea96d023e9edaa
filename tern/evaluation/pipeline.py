"""`tern evaluate`: from runs, embeddings or scores to a folder of results."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tern.data.captions import FieldNames
from tern.data.collection import Collection
from tern.data.scores import Ensemble, Matrix, Scores
from tern.data.sources import open_collection
from tern.data.store import Store
from tern.evaluation.image_ranking import ImageEvaluation, ImageTask, Ranking, image_relevance
from tern.evaluation.judgements import read_pairs
from tern.evaluation.models import Model, file_origin
from tern.evaluation.models.embeddings import Embeddings
from tern.evaluation.models.score_file import ScoreFile
from tern.evaluation.origin import origin_of
from tern.evaluation.protocols import Evaluation, Protocol, Setup, available_relevances
from tern.evaluation.relevance import Relevance, RelevanceOptions
from tern.evaluation.results import check_results_folder, write_results
from tern.evaluation.settings import EvaluateSettings
from tern.language.spacy_model import find_spacy_model
from tern.runtime.placement import is_follower

if TYPE_CHECKING:
    from tern.evaluation.reranking import GraphRankings, SplitScores

log = logging.getLogger(__name__)

_GRADES = (0, 3)
_VALIDATION_IMAGES = 1000
# Up to here, which takes in COCO 5K, a run's matrix is held. Beyond, its captions are encoded twice instead.
_MOST_HELD_CELLS = 1 << 27


def run_evaluation(settings: EvaluateSettings) -> dict[str, Any] | None:
    """Write the results, and return the contents of metrics.json; None on all ranks but the first."""
    job = _Job(settings)
    with ExitStack() as stack:
        if not job.load(stack):
            return None
        evaluation = job.by_images() if settings.protocol == "i2i" else job.by_texts()
    if not job.is_leader:
        return None
    evaluation = job.reranked(evaluation)
    write_results(evaluation, settings.out, job.matrix if settings.save_scores else None)
    _warn_of_distances(evaluation.summary)
    return evaluation.summary


def _warn_of_distances(summary: dict[str, Any]) -> None:
    gallery = summary["counts"]["images"] / summary["counts"]["folds"]
    if gallery >= 20 and summary["metrics"].get("t2i/meanr", 0) > 0.75 * gallery:
        log.warning("These ranks are far worse than chance. A better match must score higher, so negate distances.")


class _Job:
    """All input is read before the scores, which can take long: a wrong file should not waste them."""

    def __init__(self, settings: EvaluateSettings) -> None:
        self.settings, data = settings, settings.data
        self.protocol = Protocol(name=settings.protocol, split=settings.split, folds=settings.folds, gain=settings.gain)
        check_results_folder(settings.out, settings.scores)
        chosen = FieldNames(data.image_field, data.caption_field, data.split_field)
        self.whole = open_collection(data.path, data.images, chosen)
        self.collection = self.protocol.select(self.whole)
        self.judgements = read_pairs(settings.judgements, self.collection, _GRADES) if settings.judgements else None
        self.ratings = read_pairs(settings.ratings, self.collection) if settings.ratings else None
        self.reranker, self.is_leader = _reranker(settings), True
        self.matrix = np.empty(0)  # the scores, where they are asked for
        self.validation: SplitScores | None = None  # to choose the graph's weight on

    def load(self, stack: ExitStack) -> bool:
        """Open the models and relevances, and join the other ranks. False on a rank that has nothing to do."""
        settings, split, relevances = self.settings, self.whole.split(self.settings.split), dict[str, Relevance]()
        listed = {"judgements": settings.judgements, "ratings": settings.ratings}
        data = {"path": str(settings.data.path), "captions": self.collection.captions_digest}
        data |= {name: file_origin(file)["sha256"] for name, file in listed.items() if file}
        if settings.checkpoint:
            # Imported here, so that files are evaluated without loading torch.
            from tern.evaluation.models.run import Run
            from tern.runtime.distributed import from_leader, is_leader
            from tern.runtime.launch import process_group

            device, store = stack.enter_context(process_group(settings.trainer)), Store(settings.data.path)
            self.models: list[Model] = [Run(path, store, device, settings.trust_code) for path in settings.checkpoint]
            self.is_leader = is_leader()
            from_leader(lambda: relevances.update(_relevances(settings, self.collection)))
            data["extractor"] = str(store.spec.extractor)
            data["features"] = from_leader(lambda: store.rows_digest(store.rows(self.collection.images)))
        elif is_follower():
            return False
        else:
            self.models = [Embeddings(file, split, settings.pooling) for file in settings.embeddings]
            self.models += [ScoreFile(file, split, settings.scores_rows) for file in settings.scores]
            relevances = _relevances(settings, self.collection)
        self.setup = Setup(self.protocol, self.collection, relevances, origin_of(self.models, data))
        return True

    def by_texts(self) -> Evaluation:
        self._score_validation()
        scores = _text_scores(self.models, self.collection)
        if self.settings.save_scores or self.reranker:
            self.matrix = (scores := scores.held()).values
        evaluation = Evaluation(self.setup, self.setup.rank(_held_if_cheaper(scores)))
        del scores
        if len(self.models) == 1:
            evaluation = replace(evaluation, model=self.models[0])
        if start := self._pretrained():
            ranked = self.setup.rank(_held_if_cheaper(start.text_scores(self.collection)))
            evaluation = replace(evaluation, pretrained=replace(ranked, facts=_identity(start)))
        return evaluation

    def by_images(self) -> ImageEvaluation | None:
        self._score_validation()
        self.matrix, start = _image_scores(self.models, self.collection), self._pretrained()
        pretrained = Ranking(start.image_scores(self.collection), _identity(start)) if start else None
        if not self.is_leader:
            return None
        relevances = {name: image_relevance(own.matrix, self.collection) for name, own in self.setup.relevances.items()}
        depth, gain = self.settings.depth, self.settings.gain
        task = ImageTask(
            relevances=relevances, judgements=self.judgements, ratings=self.ratings, depth=depth, gain=gain
        )
        return ImageEvaluation(self.setup, task, self.matrix, pretrained)

    def reranked(self, evaluation: Evaluation | ImageEvaluation | None) -> Evaluation | ImageEvaluation:
        assert evaluation is not None
        if self.reranker is None:
            return evaluation
        own = self.collection, self.matrix
        if isinstance(evaluation, ImageEvaluation):
            return replace(evaluation, others=self.reranker.for_images(own, self.validation, evaluation.task))
        ranking = self.reranker.for_texts(own, self.validation, self.protocol.fold_count)
        return replace(evaluation, reranked=replace(self.setup.rank(Matrix(ranking.scores)), facts=ranking.facts))

    def _pretrained(self) -> Model | None:
        return self.models[0].as_it_came() if self.settings.pretrained and len(self.models) == 1 else None

    def _score_validation(self) -> None:
        settings = self.settings
        has_other_val = settings.split not in ("val", "all") and sum(i.split == "val" for i in self.whole.images) > 1
        if settings.checkpoint and settings.rerank and settings.graph.weight is None and has_other_val:
            val, by_image = self.whole.split("val").head(_VALIDATION_IMAGES), settings.protocol == "i2i"
            scores = _image_scores(self.models, val) if by_image else _text_scores(self.models, val).held().values
            self.validation = val, scores


def _text_scores(models: list[Model], collection: Collection) -> Scores:
    members = [model.text_scores(collection) for model in models]
    return Ensemble(members) if len(members) > 1 else members[0]


def _image_scores(models: list[Model], collection: Collection) -> np.ndarray:
    first, *others = (model.image_scores(collection) for model in models)
    return sum(others, first) / len(models) if others else first


def _held_if_cheaper(scores: Scores) -> Scores:
    return scores.held() if scores.is_costly and scores.shape[0] * scores.shape[1] <= _MOST_HELD_CELLS else scores


def _identity(model: Model) -> dict[str, Any]:
    return {"model": {key: model.origin[key] for key in ("path", "sha256")}}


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
