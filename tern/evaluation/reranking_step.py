"""The step of an evaluation that `rerank=NAME` adds: it gives the reranker the data and the model that it needs."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tern.data.collection import Collection
from tern.data.scores import Matrix
from tern.data.store import Store
from tern.errors import TernError
from tern.evaluation.contrast.evaluation import ContrastEvaluation
from tern.evaluation.contrast.reranking import extract_arrays, rerank_items
from tern.evaluation.cross_modal import CrossModalResult
from tern.evaluation.image_to_image import ImageEvaluation
from tern.evaluation.inputs import EvaluationInputs
from tern.evaluation.models.base import EvaluatedModel
from tern.evaluation.models.ensemble import mean_image_scores, mean_of
from tern.evaluation.query_table import Evaluation
from tern.evaluation.reranking import RerankerEvaluator, ScoredSplit
from tern.language.spacy_model import find_spacy_model
from tern.rerank.base import RerankContext
from tern.rerank.reranking import check_has_arrays, reranker_config

_VALIDATION_IMAGES = 1000  # a reranker's weight is tuned on at most this many


class RerankingStep:
    """The constructor refuses a reranker that cannot run. Without a reranker, there is nothing to `apply`."""

    def __init__(self, inputs: EvaluationInputs) -> None:
        self.inputs = inputs
        self.settings = settings = inputs.settings
        # Whether the reranker gets regions. They come from the model, and an ensemble's would not be comparable.
        uses_regions = settings.reranker is not None and settings.reranker.uses_regions and settings.protocol != "i2i"
        self.has_regions = uses_regions and len(settings.checkpoint) == 1
        self.reranker_store = self._check_reranker()

    def prepare(self, models: list[EvaluatedModel], device: Any) -> None:
        """Call it on every rank, which all take part in scoring the val split. `device` is that of the checkpoints."""
        self.models = models
        self.device = device
        self._validation = self._score_validation_split()

    def apply(self, evaluation: Evaluation, name: str, matrix: np.ndarray) -> Evaluation:
        """The evaluation, with the figures after reranking beside the model's. `matrix` has the model's scores."""
        assert self.settings.reranker is not None
        config = reranker_config(name, self.settings.reranker_settings)
        recorded = {key: value for key, value in config.items() if key not in ("_target_", "weight")}
        if isinstance(evaluation, ContrastEvaluation):
            context = self._context(self.inputs.collection)
            description = {"reranker": name, "settings": recorded}
            return replace(
                evaluation, reranked=rerank_items(evaluation.result, self.settings.reranker, context, description)
            )
        evaluator = RerankerEvaluator(name, self.settings.reranker, recorded, self._context)
        split = ScoredSplit(self.inputs.collection, matrix)
        if isinstance(evaluation, ImageEvaluation):
            return replace(evaluation, alternatives=evaluator.for_images(split, self._validation, evaluation.truth))
        reranked = evaluator.for_texts(split, self._validation, self.inputs.protocol.fold_count)
        result = CrossModalResult.of(evaluation.task, Matrix(reranked.scores), reranked.description)
        return replace(evaluation, reranked=result)

    def _score_validation_split(self) -> ScoredSplit | None:
        """The val split with the model's scores, if a reranker's weight is to be tuned and can be."""
        settings = self.settings
        if settings.reranker is None or settings.reranker.weight is not None or not settings.checkpoint:
            return None
        if settings.protocol != "i2i" and not settings.reranker.tunes_text_weight:
            return None
        if self.inputs.items:  # the weight is tuned for ranking a gallery, and never on contrast items
            return None
        if settings.split in ("val", "all") or sum(image.split == "val" for image in self.inputs.data.whole.images) < 2:
            return None
        val = self.inputs.data.select("val").collection.head(_VALIDATION_IMAGES)
        if settings.protocol == "i2i":
            return ScoredSplit(val, mean_image_scores(self.models, val))
        return ScoredSplit(val, mean_of([model.text_scores(val) for model in self.models]).held().values)

    def _check_reranker(self) -> Store | None:
        """Refuse a reranker that lacks its parser or its arrays. Returns the store with those arrays, or None."""
        reranker = self.settings.reranker
        if reranker is None:
            return None
        if reranker.needs_parser and self.settings.protocol != "i2i":
            find_spacy_model(self.settings.spacy_model)
        if reranker.needs_regions and not self.has_regions:
            raise TernError(f"`rerank={self.settings.rerank}` needs one model's regions. Give one `checkpoint=RUN`.")
        if reranker.extractor is None or self.inputs.items:
            return None
        if self.has_regions:  # so its arrays are optional
            images = self.inputs.data.images
            return images if isinstance(images, Store) and reranker.extractor.name in images.reranker_origins else None
        store = self.inputs.data.images if isinstance(self.inputs.data.images, Store) else Store(self.inputs.data.path)
        check_has_arrays(reranker, store.reranker_origins, store.folder)
        return store

    def _context(self, collection: Collection) -> RerankContext:
        reranker = self.settings.reranker
        store = self.reranker_store
        arrays = None
        if reranker and reranker.extractor and store:
            arrays = store.reranker_data.arrays[reranker.extractor.name][store.rows(collection.images)]
        elif reranker and reranker.extractor and self.inputs.items and not reranker.needs_regions:
            assert self.inputs.data.images is not None
            arrays = extract_arrays(reranker.extractor.name, self.inputs.data.images, collection, self.device)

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
