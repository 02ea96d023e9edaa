"""Runs an evaluation from start to end: opens the data and the models, scores, reranks, and writes the results."""

import hashlib
import json
import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tern.data.collection import Collection
from tern.data.image_set import ImageSet
from tern.data.scores import Ensemble, Matrix, Scores
from tern.data.store import Store
from tern.errors import TernError
from tern.evaluation.breakdown import Breakdown
from tern.evaluation.contrast.evaluation import ContrastEvaluation, ContrastResult
from tern.evaluation.contrast.items import EvaluatedItems, score_pairs
from tern.evaluation.contrast.reranking import extract_arrays, rerank_items
from tern.evaluation.cross_modal import CrossModalEvaluation, CrossModalResult
from tern.evaluation.evaluated_data import EvaluatedData
from tern.evaluation.image_to_image import AlternativeScores, ImageEvaluation, ImageGroundTruth, image_relevance
from tern.evaluation.judgements import read_judged_queries, read_pairs
from tern.evaluation.models.base import EvaluatedModel, file_origin
from tern.evaluation.models.embeddings import EmbeddingsModel
from tern.evaluation.models.score_file import ScoreFile
from tern.evaluation.origin import origin_of
from tern.evaluation.protocols import EvaluationProtocol
from tern.evaluation.queries import Queries
from tern.evaluation.query_table import Evaluation
from tern.evaluation.relevance import Relevance, RelevanceOptions, relevance
from tern.evaluation.reranking import RerankerEvaluator, ScoredSplit
from tern.evaluation.results import check_results_folder, write_results
from tern.evaluation.settings import EvaluateSettings
from tern.evaluation.task import EvaluationTask
from tern.language.spacy_model import ParserUnavailable, find_spacy_model
from tern.rerank.base import RerankContext
from tern.rerank.reranking import check_has_arrays, reranker_config
from tern.runtime.placement import is_follower

log = logging.getLogger(__name__)

_IMAGE_GRADE_RANGE = (0, 3)  # the lowest and highest grade in the judgements for image queries
_MAX_EXPONENTIAL_GRADE = 20  # above it, the gain 2^grade of a few images outweighs all others
_VALIDATION_IMAGES = 1000  # a reranker's weight is tuned on at most this many
# A run's score matrix is held in memory up to this size, which fits COCO 5K. Above it, captions are encoded twice.
_MOST_HELD_CELLS = 1 << 27


def run_evaluation(settings: EvaluateSettings) -> dict[str, Any] | None:
    """Write the results, and return the contents of metrics.json; None on all ranks but the first."""
    evaluator = _Evaluator(settings)
    with ExitStack() as stack:
        if not evaluator.load_models(stack):
            return None
        validation = evaluator.score_validation_split()
        evaluation = evaluator.evaluate()
    if evaluation is None:
        return None
    if settings.rerank:
        evaluation = evaluator.with_reranking(evaluation, settings.rerank, validation)
    write_results(evaluation, settings.out, evaluator.matrix if settings.save_scores else None)
    _warn_if_scores_are_distances(evaluation.summary)
    return evaluation.summary


class _Evaluator:
    """The steps of `run_evaluation`. Every rank takes part in scoring, but only the first gets an evaluation.

    The constructor reads and checks all input, so that a bad file is refused before the slow scoring begins.
    """

    models: list[EvaluatedModel]  # several are an ensemble
    task: EvaluationTask
    device: Any  # of the checkpoints

    def __init__(self, settings: EvaluateSettings) -> None:
        self.settings = settings
        self.protocol = EvaluationProtocol(
            name=settings.protocol,
            folds=settings.folds,
            gain=settings.gain,
            depth=settings.depth,
            texts_only=settings.texts_only,
        )
        check_results_folder(settings.out, settings.scores)
        self.data = EvaluatedData(settings)
        self.selection = self.protocol.select(self.data.select(settings.split, is_fixed=self.protocol.is_coco))
        self.collection = self.selection.collection
        self.image_judgements = None
        if settings.judgements and settings.protocol == "i2i":
            self.image_judgements = read_pairs(settings.judgements, self.collection, _IMAGE_GRADE_RANGE)
        self.ratings = read_pairs(settings.ratings, self.collection) if settings.ratings else None
        self.items = None
        self.breakdown = None
        if settings.protocol == "contrast":
            assert self.data.images is not None
            self.items = EvaluatedItems.of(self.data.contrast_items, self.selection, self.data.images)
            self.queries = self.items.queries(len(self.collection))
        else:
            self.queries = _read_queries(settings, self.collection)
            self.breakdown = Breakdown.of(settings.by, self.collection, self.queries) if settings.by else None
        # Whether the reranker gets regions. They come from the model, and an ensemble's would not be comparable.
        uses_regions = settings.reranker is not None and settings.reranker.uses_regions and settings.protocol != "i2i"
        self.has_regions = uses_regions and len(settings.checkpoint) == 1
        self.reranker_store = self._check_reranker()
        self.is_leader = True
        self.matrix = np.empty(0)  # the model's scores, if they are to be saved or reranked

    def load_models(self, stack: ExitStack) -> bool:
        """Open the models and relevances, and join the other ranks. False on a rank that has nothing to do."""
        settings = self.settings
        data_origin = self._data_origin()
        images = self.data.images
        if images is not None:
            # Imported here, so that files are evaluated without loading torch.
            from tern.runtime.distributed import from_leader, is_leader
            from tern.runtime.launch import process_group

            self.device = stack.enter_context(process_group(settings.trainer))
            self.models = self._open_checkpoints(images, self.device)
            self.is_leader = is_leader()
            # Only the first rank computes the relevances. They are too large to send, and no other rank needs them.
            relevances: dict[str, Relevance] = {}
            from_leader(lambda: relevances.update(self._relevances()))
            data_origin |= from_leader(lambda: _images_origin(images, self.collection))
        elif is_follower():
            return False
        else:
            self.models = [self.data.index] if self.data.index else self._open_files()
            relevances = self._relevances()
        origin = origin_of(self.models, data_origin)
        self.task = EvaluationTask(
            self.protocol, self.selection, self.queries, relevances, origin, self.breakdown, images
        )
        return True

    def score_validation_split(self) -> ScoredSplit | None:
        """The val split with the model's scores, if a reranker's weight is to be tuned and can be."""
        settings = self.settings
        if settings.reranker is None or settings.reranker.weight is not None or not settings.checkpoint:
            return None
        if settings.protocol != "i2i" and not settings.reranker.tunes_text_weight:
            return None
        if self.items:  # the weight is tuned for ranking a gallery, and never on contrast items
            return None
        if settings.split in ("val", "all") or sum(image.split == "val" for image in self.data.whole.images) < 2:
            return None
        val = self.data.select("val").collection.head(_VALIDATION_IMAGES)
        if settings.protocol == "i2i":
            return ScoredSplit(val, _image_scores(self.models, val))
        return ScoredSplit(val, _mean_of([model.text_scores(val) for model in self.models]).held().values)

    def evaluate(self) -> Evaluation | None:
        if self.items:
            return self._contrast(self.items)
        return self._image_to_image() if self.settings.protocol == "i2i" else self._cross_modal()

    def _contrast(self, items: EvaluatedItems) -> ContrastEvaluation | None:
        def result_of(models: list[EvaluatedModel], description: dict[str, Any]) -> ContrastResult:
            scores = _mean_of([model.query_scores(self.collection, self.queries) for model in models])
            return ContrastResult(items, score_pairs(scores, self.queries), description)

        result = result_of(self.models, {})
        baseline = self._baseline()
        baseline_result = result_of([baseline], _describe(baseline)) if baseline else None
        if not self.is_leader:
            return None
        model = self.models[0] if len(self.models) == 1 else None
        return ContrastEvaluation(self.task, result, baseline_result, model=model)

    def _cross_modal(self) -> CrossModalEvaluation | None:
        result = self._cross_modal_result()
        baseline_result = None
        baseline = self._baseline()
        if baseline:
            baseline_result = CrossModalResult.of(self.task, self._query_scores([baseline]), _describe(baseline))
        if not self.is_leader:
            return None
        model = self.models[0] if len(self.models) == 1 else None
        return CrossModalEvaluation(self.task, result, baseline_result, model=model)

    def _image_to_image(self) -> ImageEvaluation | None:
        self.matrix = _image_scores(self.models, self.collection)
        baseline_scores = None
        baseline = self._baseline()
        if baseline:
            baseline_scores = AlternativeScores(baseline.image_scores(self.collection), _describe(baseline))
        if not self.is_leader:
            return None
        relevances = self.task.relevances
        truth = ImageGroundTruth(
            relevances={name: image_relevance(relevances[name].matrix, self.collection) for name in relevances},
            judgements=self.image_judgements,
            ratings=self.ratings,
            depth=self.settings.depth,
            gain=self.settings.gain,
        )
        return ImageEvaluation(self.task, truth, self.matrix, baseline_scores)

    def with_reranking(self, evaluation: Evaluation, name: str, validation: ScoredSplit | None) -> Evaluation:
        """The evaluation, with the figures after reranking beside the model's."""
        assert self.settings.reranker is not None
        config = reranker_config(name, self.settings.reranker_settings)
        recorded = {key: value for key, value in config.items() if key not in ("_target_", "weight")}
        if isinstance(evaluation, ContrastEvaluation):
            context = self._rerank_context(self.collection)
            description = {"reranker": name, "settings": recorded}
            return replace(
                evaluation, reranked=rerank_items(evaluation.result, self.settings.reranker, context, description)
            )
        evaluator = RerankerEvaluator(name, self.settings.reranker, recorded, self._rerank_context)
        split = ScoredSplit(self.collection, self.matrix)
        if isinstance(evaluation, ImageEvaluation):
            return replace(evaluation, alternatives=evaluator.for_images(split, validation, evaluation.truth))
        reranked = evaluator.for_texts(split, validation, self.protocol.fold_count)
        result = CrossModalResult.of(self.task, Matrix(reranked.scores), reranked.description)
        return replace(evaluation, reranked=result)

    def _check_reranker(self) -> Store | None:
        """Refuse a reranker that lacks its parser or its arrays. Returns the store with those arrays, or None."""
        reranker = self.settings.reranker
        if reranker is None:
            return None
        if reranker.needs_parser and self.settings.protocol != "i2i":
            find_spacy_model(self.settings.spacy_model)
        if reranker.needs_regions and not self.has_regions:
            raise TernError(f"`rerank={self.settings.rerank}` needs one model's regions. Give one `checkpoint=RUN`.")
        if reranker.extractor is None or self.items:
            return None
        if self.has_regions:  # so its arrays are optional
            images = self.data.images
            return images if isinstance(images, Store) and reranker.extractor.name in images.reranker_origins else None
        store = self.data.images if isinstance(self.data.images, Store) else Store(self.data.path)
        check_has_arrays(reranker, store.reranker_origins, store.folder)
        return store

    def _rerank_context(self, collection: Collection) -> RerankContext:
        reranker = self.settings.reranker
        store = self.reranker_store
        arrays = None
        if reranker and reranker.extractor and store:
            arrays = store.reranker_data.arrays[reranker.extractor.name][store.rows(collection.images)]
        elif reranker and reranker.extractor and self.items and not reranker.needs_regions:
            assert self.data.images is not None
            arrays = extract_arrays(reranker.extractor.name, self.data.images, collection, self.device)

        def only_model() -> EvaluatedModel:
            if len(self.models) > 1:
                raise TernError("This reranker uses the model's encoders, so it cannot rerank an ensemble.")
            return self.models[0]

        first = self.models[0]
        all_images = cache(lambda: only_model().encode_images(collection))
        return RerankContext(
            size=len(collection),
            arrays=arrays,
            image_ids=lambda rows: [collection.images[row].id for row in rows],
            encode_images=lambda rows: all_images()[rows],
            encode_texts=lambda texts: only_model().encode_texts(texts),
            spacy_model=self.settings.spacy_model,
            has_regions=self.has_regions,
            has_windows=first.is_clip_like,
            model_identity=f"{first.origin['sha256']} {first.origin.get('dimensions')}",
            score_scale=first.score_scale,
        )

    def _data_origin(self) -> dict[str, str]:
        """The data's path and digests, by which `tern compare` tells whether two evaluations are of the same data."""
        settings = self.settings
        origin = {
            "path": str(settings.data.path or settings.index_location or "a data set"),
            "captions": self.items.digest if self.items else self.collection.captions_digest,
        }
        if settings.judgements:
            origin["judgements"] = file_origin(settings.judgements)["sha256"]
        if settings.ratings:
            origin["ratings"] = file_origin(settings.ratings)["sha256"]
        if self.queries.are_judged:
            origin |= _judged_digests(self.queries, self.collection)
        return origin

    def _open_checkpoints(self, images: ImageSet, device: Any) -> list[EvaluatedModel]:
        from tern.evaluation.models.checkpoint import CheckpointModel
        from tern.models.saving import load_model

        settings = self.settings
        models: list[EvaluatedModel] = []
        for path in settings.checkpoint:
            network = load_model(path, device, trust_code=settings.trust_code, dimensions=settings.dimensions)
            if self.has_regions:
                network = network.with_regions()
            model = CheckpointModel(path, network, images, keeps_encodings=settings.reranker is not None)
            if network.run:
                seen = self.data.seen_by[path]
                model.origin["knows_photos"] = bool(seen and seen.is_complete)
            models.append(model)
        return models

    def _open_files(self) -> list[EvaluatedModel]:
        settings = self.settings
        split = self.data.whole.split(settings.split)
        if settings.embeddings:
            return [EmbeddingsModel(file, split, settings.pooling, settings.dimensions) for file in settings.embeddings]
        return [ScoreFile(file, split, settings.scores_rows) for file in settings.scores]

    def _relevances(self) -> dict[str, Relevance]:
        """The relevances for nDCG, by name. For judged queries, their grades are the only relevance.

        A relevance whose parser is not installed is left out, with a warning.
        """
        settings = self.settings
        if self.items:
            return {}
        if self.queries.are_judged:
            relation = self.queries.relation
            return {"judged": Relevance.from_rows("judgements", relation.shape[0], relation.weights)}
        options = RelevanceOptions(
            rouge_variant=settings.rouge_variant,
            rouge_l_file=settings.rouge_l_file,
            spice_file=settings.spice_file,
            # With `spice_file`, SPICE needs no parser, so `spacy_model` can only be meant for the reranker.
            spacy_model=None if settings.spice_file and settings.rerank else settings.spacy_model,
        )
        relevances: dict[str, Relevance] = {}
        for name in settings.relevance:
            try:
                relevances[name] = relevance(name, self.collection, options)
            except ParserUnavailable as error:
                log.warning("Leaving out %s. %s", name, error)
        return relevances

    def _baseline(self) -> EvaluatedModel | None:
        if self.settings.pretrained and len(self.models) == 1:
            return self.models[0].zero_shot_baseline()
        return None

    def _cross_modal_result(self) -> CrossModalResult:
        """The model's result. Its scores are freed before the baseline runs, unless they are saved or reranked."""
        scores = self._query_scores(self.models)
        if self.settings.save_scores or self.settings.rerank:
            scores = scores.held()
            self.matrix = scores.values
        return CrossModalResult.of(self.task, scores)

    def _query_scores(self, models: list[EvaluatedModel]) -> Scores:
        if self.queries.are_judged:
            return _mean_of([model.query_scores(self.collection, self.queries) for model in models])
        scores = _mean_of([model.text_scores(self.collection) for model in models])
        # Ranking in both directions reads each row twice, so costly scores are computed once and held.
        fits_in_memory = scores.shape[0] * scores.shape[1] <= _MOST_HELD_CELLS
        if scores.is_costly and fits_in_memory and not self.protocol.texts_only:
            return scores.held()
        return scores


def _images_origin(images: ImageSet, collection: Collection) -> dict[str, str]:
    """A digest of what the model reads of the collection's images: a store's features, or else the photos."""
    rows = images.rows(collection.images)
    if isinstance(images, Store):
        return {"extractor": str(images.spec.extractor), "features": images.rows_digest(rows)}
    return {"photos": hashlib.sha256(images.photo_digests(rows).tobytes()).hexdigest()}


def _read_queries(settings: EvaluateSettings, collection: Collection) -> Queries:
    """The judged texts if there are any, and else the collection's captions."""
    if settings.protocol == "i2i":
        return Queries.of(collection, paired=True)
    if settings.judgements:
        queries = read_judged_queries(settings.judgements, settings.queries, collection)
        highest = queries.relation.pair_weights.max()
        if settings.gain == "exponential" and highest > _MAX_EXPONENTIAL_GRADE:
            raise TernError(
                f"{settings.judgements} has a grade of {highest:g}, and the gain 2^grade of a few images would "
                "outweigh all others. For counts such as clicks, give `gain=linear`."
            )
        return queries
    if not collection.captions:
        raise TernError(
            "The data has no captions. Give `judgements=FILE` for text queries; or `protocol=i2i`, with "
            "`judgements=FILE` or `ratings=FILE`."
        )
    return Queries.of(collection, paired=settings.protocol != "full")


def _judged_digests(queries: Queries, collection: Collection) -> dict[str, str]:
    """Digests of all that the metrics of judged queries depend on: the image ids, the query texts and the grades.

    They ignore the gallery's captions and order, and the format of the judgements' file. So under the key `captions`,
    a digest of the image ids replaces the usual one.
    """
    relation = queries.relation
    ids = collection.image_ids
    pairs = zip(relation.pair_rows.tolist(), relation.pair_images, relation.pair_weights.tolist(), strict=True)
    grades = sorted((row, ids[image], grade) for row, image, grade in pairs)
    contents = {"captions": sorted(ids), "judgements": [queries.texts, grades]}
    return {name: hashlib.sha256(json.dumps(content).encode()).hexdigest() for name, content in contents.items()}


def _mean_of(members: list[Scores]) -> Scores:
    return Ensemble(members) if len(members) > 1 else members[0]


def _image_scores(models: list[EvaluatedModel], collection: Collection) -> np.ndarray:
    """[query images, images]: the mean over the models."""
    total = models[0].image_scores(collection)
    for model in models[1:]:
        total = total + model.image_scores(collection)
    return total / len(models) if len(models) > 1 else total


def _describe(model: EvaluatedModel) -> dict[str, Any]:
    return {"model": {"path": model.origin["path"], "sha256": model.origin["sha256"]}}


def _warn_if_scores_are_distances(summary: dict[str, Any]) -> None:
    gallery_size = summary["counts"]["images"] / summary["counts"]["folds"]
    # Random scores give a mean rank of about half the gallery. In a tiny one, chance alone can do much worse.
    if gallery_size >= 20 and summary["metrics"].get("t2i/meanr", 0) > 0.75 * gallery_size:
        log.warning("These ranks are far worse than chance. A better match must score higher, so negate distances.")
