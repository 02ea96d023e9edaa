"""Runs an evaluation from start to end: opens the data and the models, scores, reranks, and writes the results."""

import logging
from contextlib import ExitStack
from typing import Any

import numpy as np

from tern.data.image_set import ImageSet
from tern.data.scores import Scores
from tern.evaluation.contrast.evaluation import ContrastEvaluation, ContrastResult
from tern.evaluation.contrast.items import EvaluatedItems, score_pairs
from tern.evaluation.cross_modal import CrossModalEvaluation, CrossModalResult
from tern.evaluation.image_to_image import AlternativeScores, ImageEvaluation, ImageGroundTruth, image_relevance
from tern.evaluation.inputs import EvaluationInputs, images_origin
from tern.evaluation.models.base import EvaluatedModel
from tern.evaluation.models.embeddings import EmbeddingsModel
from tern.evaluation.models.ensemble import mean_image_scores, mean_of
from tern.evaluation.models.score_file import ScoreFile
from tern.evaluation.origin import origin_of
from tern.evaluation.query_table import Evaluation
from tern.evaluation.relevance import Relevance
from tern.evaluation.reranking_step import RerankingStep
from tern.evaluation.results import write_results
from tern.evaluation.settings import EvaluateSettings
from tern.evaluation.task import EvaluationTask
from tern.runtime.placement import is_follower

log = logging.getLogger(__name__)

# A run's score matrix is held in memory up to this size, which fits COCO 5K. Above it, captions are encoded twice.
_MOST_HELD_CELLS = 1 << 27


def run_evaluation(settings: EvaluateSettings) -> dict[str, Any] | None:
    """Write the results, and return the contents of metrics.json; None on all ranks but the first."""
    evaluator = _Evaluator(settings)
    with ExitStack() as stack:
        if not evaluator.load_models(stack):
            return None
        evaluator.reranking.prepare(evaluator.models, evaluator.device)
        evaluation = evaluator.evaluate()
    if evaluation is None:
        return None
    if settings.rerank:
        evaluation = evaluator.reranking.apply(evaluation, settings.rerank, evaluator.matrix)
    write_results(evaluation, settings.out, evaluator.matrix if settings.save_scores else None)
    _warn_if_scores_are_distances(evaluation.summary)
    return evaluation.summary


class _Evaluator:
    """The steps of `run_evaluation`. Every rank takes part in scoring, but only the first gets an evaluation."""

    models: list[EvaluatedModel]  # several are an ensemble
    task: EvaluationTask
    device: Any = None  # of the checkpoints

    def __init__(self, settings: EvaluateSettings) -> None:
        self.settings = settings
        self.inputs = EvaluationInputs(settings)
        self.reranking = RerankingStep(self.inputs)
        self.is_leader = True
        self.matrix = np.empty(0)  # the model's scores, if they are to be saved or reranked

    def load_models(self, stack: ExitStack) -> bool:
        """Open the models and relevances, and join the other ranks. False on a rank that has nothing to do."""
        settings = self.settings
        inputs = self.inputs
        data_origin = inputs.origin()
        images = inputs.data.images
        if images is not None:
            # Imported here, so that files are evaluated without loading torch.
            from tern.runtime.distributed import from_leader, is_leader
            from tern.runtime.launch import process_group

            self.device = stack.enter_context(process_group(settings.trainer))
            self.models = self._open_checkpoints(images, self.device)
            self.is_leader = is_leader()
            # Only the first rank computes the relevances. They are too large to send, and no other rank needs them.
            relevances: dict[str, Relevance] = {}
            from_leader(lambda: relevances.update(inputs.relevances()))
            data_origin |= from_leader(lambda: images_origin(images, inputs.collection))
        elif is_follower():
            return False
        else:
            self.models = [inputs.data.index] if inputs.data.index else self._open_files()
            relevances = inputs.relevances()
        origin = origin_of(self.models, data_origin)
        self.task = EvaluationTask(
            inputs.protocol, inputs.selection, inputs.queries, relevances, origin, inputs.breakdown, images
        )
        return True

    def evaluate(self) -> Evaluation | None:
        if self.inputs.items:
            return self._contrast(self.inputs.items)
        return self._image_to_image() if self.settings.protocol == "i2i" else self._cross_modal()

    def _contrast(self, items: EvaluatedItems) -> ContrastEvaluation | None:
        def result_of(models: list[EvaluatedModel], description: dict[str, Any]) -> ContrastResult:
            scores = mean_of([model.query_scores(self.inputs.collection, self.inputs.queries) for model in models])
            return ContrastResult(items, score_pairs(scores, self.inputs.queries), description)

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
        self.matrix = mean_image_scores(self.models, self.inputs.collection)
        baseline_scores = None
        baseline = self._baseline()
        if baseline:
            baseline_scores = AlternativeScores(baseline.image_scores(self.inputs.collection), _describe(baseline))
        if not self.is_leader:
            return None
        relevances = self.task.relevances
        truth = ImageGroundTruth(
            relevances={name: image_relevance(relevances[name].matrix, self.inputs.collection) for name in relevances},
            judgements=self.inputs.image_judgements,
            ratings=self.inputs.ratings,
            depth=self.settings.depth,
            gain=self.settings.gain,
        )
        return ImageEvaluation(self.task, truth, self.matrix, baseline_scores)

    def _open_checkpoints(self, images: ImageSet, device: Any) -> list[EvaluatedModel]:
        from tern.evaluation.models.checkpoint import CheckpointModel
        from tern.models.saving import load_model

        settings = self.settings
        models: list[EvaluatedModel] = []
        for path in settings.checkpoint:
            network = load_model(path, device, trust_code=settings.trust_code, dimensions=settings.dimensions)
            if settings.pooling:
                network.score_by_single_vectors()
            if self.reranking.has_regions:
                network = network.with_regions()
            model = CheckpointModel(path, network, images, keeps_encodings=settings.reranker is not None)
            if settings.pooling:
                model.origin["pooling"] = settings.pooling
            if network.run:
                seen = self.inputs.data.seen_by[path]
                model.origin["knows_photos"] = bool(seen and seen.is_complete)
            models.append(model)
        return models

    def _open_files(self) -> list[EvaluatedModel]:
        settings = self.settings
        split = self.inputs.data.whole.split(settings.split)
        if settings.embeddings:
            return [EmbeddingsModel(file, split, settings.pooling, settings.dimensions) for file in settings.embeddings]
        return [ScoreFile(file, split, settings.scores_rows) for file in settings.scores]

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
        if self.inputs.queries.are_judged:
            return mean_of([model.query_scores(self.inputs.collection, self.inputs.queries) for model in models])
        scores = mean_of([model.text_scores(self.inputs.collection) for model in models])
        # Ranking in both directions reads each row twice, so costly scores are computed once and held.
        fits_in_memory = scores.shape[0] * scores.shape[1] <= _MOST_HELD_CELLS
        if scores.is_costly and fits_in_memory and not self.inputs.protocol.texts_only:
            return scores.held()
        return scores


def _describe(model: EvaluatedModel) -> dict[str, Any]:
    return {"model": {"path": model.origin["path"], "sha256": model.origin["sha256"]}}


def _warn_if_scores_are_distances(summary: dict[str, Any]) -> None:
    gallery_size = summary["counts"]["images"] / summary["counts"]["folds"]
    # Random scores give a mean rank of about half the gallery. In a tiny one, chance alone can do much worse.
    if gallery_size >= 20 and summary["metrics"].get("t2i/meanr", 0) > 0.75 * gallery_size:
        log.warning("These ranks are far worse than chance. A better match must score higher, so negate distances.")
