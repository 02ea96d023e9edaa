"""`tern evaluate`: from runs, an index, embeddings or scores to a folder of results."""

import hashlib
import json
import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tern.data.collection import Collection
from tern.data.scores import Ensemble, Matrix, Scores
from tern.data.store import Store
from tern.errors import TernError
from tern.evaluation.breakdown import Breakdown
from tern.evaluation.evaluated_data import EvaluatedData
from tern.evaluation.image_ranking import ImageEvaluation, ImageTask, Ranking, image_relevance
from tern.evaluation.judgements import read_judged_queries, read_pairs
from tern.evaluation.models import Model, file_origin
from tern.evaluation.models.embeddings import Embeddings
from tern.evaluation.models.score_file import ScoreFile
from tern.evaluation.origin import origin_of
from tern.evaluation.protocols import Evaluation, Protocol, Setup, available_relevances
from tern.evaluation.queries import Queries
from tern.evaluation.relevance import Relevance, RelevanceOptions
from tern.evaluation.results import check_results_folder, write_results
from tern.evaluation.settings import EvaluateSettings
from tern.language.spacy_model import find_spacy_model
from tern.runtime.placement import is_follower

if TYPE_CHECKING:
    from tern.evaluation.reranking import GraphRankings, SplitScores

log = logging.getLogger(__name__)

_GRADES = (0, 3)  # of image queries
_HIGHEST_EXPONENT = 20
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
        self.settings, by_images = settings, settings.protocol == "i2i"
        self.protocol = Protocol(
            name=settings.protocol,
            folds=settings.folds,
            gain=settings.gain,
            depth=settings.depth,
            texts_only=settings.texts_only,
        )
        check_results_folder(settings.out, settings.scores)
        self.data = EvaluatedData(settings)
        self.selection = self.protocol.select(
            self.data.select(settings.split, is_fixed=settings.protocol in ("1k", "5k"))
        )
        self.collection = collection = self.selection.collection
        self.judgements = (
            read_pairs(settings.judgements, collection, _GRADES) if settings.judgements and by_images else None
        )
        self.ratings = read_pairs(settings.ratings, collection) if settings.ratings else None
        self.queries = _queries(settings, collection)
        self.breakdown = Breakdown.of(settings.by, collection, self.queries) if settings.by else None
        self.reranker, self.is_leader = _reranker(settings, self.data), True
        self.matrix = np.empty(0)  # the scores, where they are asked for
        self.validation: SplitScores | None = None  # to choose the graph's weight on

    def load(self, stack: ExitStack) -> bool:
        """Open the models and relevances, and join the other ranks. False on a rank that has nothing to do."""
        settings, relevances = self.settings, dict[str, Relevance]()
        listed = {"judgements": settings.judgements, "ratings": settings.ratings}
        data = {"path": str(settings.data.path or settings.index), "captions": self.collection.captions_digest}
        data |= {name: file_origin(file)["sha256"] for name, file in listed.items() if file}
        if self.queries.are_judged:
            data |= _judged_digests(self.queries, self.collection)
        self.models: list[Model]
        if store := self.data.store:
            # Imported here, so that files are evaluated without loading torch.
            from tern.evaluation.models.run import Run
            from tern.models.saving import load_model
            from tern.runtime.distributed import from_leader, is_leader
            from tern.runtime.launch import process_group

            device, self.models = stack.enter_context(process_group(settings.trainer)), []
            for path in settings.checkpoint:
                model = load_model(path, device, trust_code=settings.trust_code, dimensions=settings.dimensions)
                self.models.append(Run(path, model, store))
                if model.run:
                    self.models[-1].origin["knows_photos"] = bool(
                        (seen := self.data.seen_by[path]) and seen.is_complete
                    )
            self.is_leader = is_leader()
            from_leader(lambda: relevances.update(self._relevances()))
            data["extractor"] = str(store.spec.extractor)
            data["features"] = from_leader(lambda: store.rows_digest(store.rows(self.collection.images)))
        elif is_follower():
            return False
        elif self.data.index:
            self.models = [self.data.index]
            relevances = self._relevances()
        else:
            split = self.data.whole.split(settings.split)
            self.models = [
                Embeddings(file, split, settings.pooling, settings.dimensions) for file in settings.embeddings
            ]
            self.models += [ScoreFile(file, split, settings.scores_rows) for file in settings.scores]
            relevances = self._relevances()
        origin = origin_of(self.models, data)
        self.setup = Setup(self.protocol, self.selection, self.queries, relevances, origin, self.breakdown)
        return True

    def by_texts(self) -> Evaluation:
        self._score_validation()
        scores = self._query_scores(self.models)
        if self.settings.save_scores or self.reranker:
            self.matrix = (scores := scores.held()).values
        evaluation = Evaluation(self.setup, self.setup.rank(scores))
        del scores
        if len(self.models) == 1:
            evaluation = replace(evaluation, model=self.models[0])
        if start := self._pretrained():
            ranked = self.setup.rank(self._query_scores([start]))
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

    def _query_scores(self, models: list[Model]) -> Scores:
        if self.queries.are_judged:
            return _mean_of([model.query_scores(self.collection, self.queries) for model in models])
        scores = _mean_of([model.text_scores(self.collection) for model in models])
        return scores if self.protocol.texts_only else _held_if_cheaper(scores)

    def _score_validation(self) -> None:
        settings = self.settings
        has_other_val = (
            settings.split not in ("val", "all") and sum(i.split == "val" for i in self.data.whole.images) > 1
        )
        if settings.checkpoint and settings.rerank and settings.graph.weight is None and has_other_val:
            val = self.data.select("val").collection.head(_VALIDATION_IMAGES)
            if settings.protocol == "i2i":
                self.validation = val, _image_scores(self.models, val)
            else:
                self.validation = val, _mean_of([model.text_scores(val) for model in self.models]).held().values

    def _relevances(self) -> dict[str, Relevance]:
        """Judged queries have their grades, and need no captions to compare with."""
        settings, relation = self.settings, self.queries.relation
        if self.queries.are_judged:
            return {"judged": Relevance.from_rows("judgements", relation.shape[0], relation.weights)}
        options = RelevanceOptions(
            rouge_variant=settings.rouge_variant,
            rouge_l_file=settings.rouge_l_file,
            spice_file=settings.spice_file,
            spacy_model=None if settings.spice_file and settings.rerank else settings.spacy_model,
        )
        return available_relevances(settings.relevance, self.collection, options)


def _queries(settings: EvaluateSettings, collection: Collection) -> Queries:
    if settings.judgements and settings.protocol != "i2i":
        queries = read_judged_queries(settings.judgements, settings.queries, collection)
        if settings.gain == "exponential" and (highest := queries.relation.pair_weights.max()) > _HIGHEST_EXPONENT:
            raise TernError(
                f"{settings.judgements} has a grade of {highest:g}, and the gain 2^grade of a few images would "
                "outweigh all others. For counts such as clicks, give gain=linear."
            )
        return queries
    if settings.protocol != "i2i" and not collection.captions:
        raise TernError(
            "The data has no captions. Give judgements=FILE for text queries; or protocol=i2i, with judgements=FILE "
            "or ratings=FILE."
        )
    return Queries.of(collection, paired=settings.protocol != "full")


def _judged_digests(queries: Queries, collection: Collection) -> dict[str, str]:
    """Of all that judged figures depend on: not the gallery's captions or order, nor the judgements' file format."""
    relation, ids = queries.relation, collection.image_ids
    pairs = zip(relation.pair_rows.tolist(), relation.pair_images, relation.pair_weights.tolist(), strict=True)
    grades = sorted((row, ids[image], grade) for row, image, grade in pairs)
    contents = {"captions": sorted(ids), "judgements": [queries.texts, grades]}
    return {name: hashlib.sha256(json.dumps(content).encode()).hexdigest() for name, content in contents.items()}


def _mean_of(members: list[Scores]) -> Scores:
    return Ensemble(members) if len(members) > 1 else members[0]


def _image_scores(models: list[Model], collection: Collection) -> np.ndarray:
    first, *others = (model.image_scores(collection) for model in models)
    return sum(others, first) / len(models) if others else first


def _held_if_cheaper(scores: Scores) -> Scores:
    return scores.held() if scores.is_costly and scores.shape[0] * scores.shape[1] <= _MOST_HELD_CELLS else scores


def _identity(model: Model) -> dict[str, Any]:
    return {"model": {key: model.origin[key] for key in ("path", "sha256")}}


def _reranker(settings: EvaluateSettings, data: EvaluatedData) -> "GraphRankings | None":
    if settings.rerank is None:
        return None
    from tern.evaluation.reranking import GraphRankings

    if settings.protocol != "i2i":
        find_spacy_model(settings.spacy_model)
    return GraphRankings(data.store or Store(data.path), settings.graph, settings.spacy_model)
