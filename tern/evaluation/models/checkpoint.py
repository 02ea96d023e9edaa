"""Evaluates a trained run or a pretrained model, by encoding the captions and images of an image set."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tern.backbones.deferred import full_network
from tern.backbones.halves import text_half, tuned_image_half
from tern.backbones.stored import StoredBackbone
from tern.backbones.tuning import Tunable, Tuning, is_tuned
from tern.backbones.weights import extractor_source
from tern.data.collection import Collection
from tern.data.image_set import ImageSet
from tern.data.scores import ROWS_AT_ONCE, Scores
from tern.evaluation.models.base import EvaluatedModel
from tern.evaluation.queries import Queries
from tern.models.alignment import WordMatch, match_words
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.history import read_history
from tern.models.inference import CaptionScores, encode_collection, score_among, score_images
from tern.models.inputs import ImageInputs, TextInputs, encode_images, encode_texts
from tern.models.run import SavedRun
from tern.models.saving import is_stopped, load_zero_shot, model_identity, step_of
from tern.runtime.batching import batches_of


class CheckpointModel(EvaluatedModel):
    """The `model` that was loaded from `path`.

    If it `keeps_encodings` of the images that it scores, a reranker gets them without another pass over the photos.
    """

    def __init__(self, path: Path, model: DualEncoder, images: ImageSet, *, keeps_encodings: bool = False) -> None:
        _cut_at_frozen_blocks(model)
        self.inputs = ImageInputs(model, images)  # which refuses images that the model cannot read
        self.images = images
        self.model = model
        self.is_clip_like = model.is_clip_like
        self.score_scale = model.scorer.scale
        self._keeps_encodings = keeps_encodings
        self._encodings: dict[tuple[str, ...], Encoding] = {}  # on the CPU, by the ids of a collection's images
        self.origin = dict(model_identity(path, model))
        self.origin["pretrained"] = {
            name: {"sha256": weights.sha256, "revision": weights.revision} for name, weights in model.pretrained.items()
        }
        if model.run:
            self.origin |= _training_origin(model.run)
            self.history = read_history(model.run.folder)

    def text_scores(self, collection: Collection) -> Scores:
        return self._started(CaptionScores(self.model, collection))

    def query_scores(self, collection: Collection, queries: Queries) -> Scores:
        return self._started(CaptionScores(self.model, collection, queries.texts))

    def image_scores(self, collection: Collection) -> np.ndarray:
        if self._keeps_encodings:
            return score_among(self.model.scorer, self._kept_encoding(collection).to(self.model.device))
        return score_images(self.model, self.images, collection)

    def zero_shot_baseline(self) -> EvaluatedModel | None:
        """The baseline gets the same input as the run: a store's features, or the output of the run's frozen blocks."""
        model = self.model
        if not model.is_pretrained:
            return None
        name = extractor_source(model.features)
        pretrained = load_zero_shot(name, model.device)
        pretrained.reads_stored_regions = model.reads_stored_regions
        image, text = _halves_with_frozen_blocks(model)
        if image and image.tuning:
            pretrained.image.backbone = tuned_image_half(name, Tuning(image.tuning.layers), model.features)
        if text and text.tuning:
            pretrained.text.backbone = text_half(name, Tuning(text.tuning.layers))
        pretrained.to(model.device)
        baseline = CheckpointModel(Path(name), pretrained, self.images)
        baseline.origin["path"] = model.features.extractor
        return baseline

    @torch.no_grad()
    def word_matches(self, collection: Collection, text: str, image: int) -> list[WordMatch]:
        if not self.model.scores_by_regions:  # a pretrained model's word pieces do not point at what they name
            return []
        texts = TextInputs(self.model, [text])
        words = encode_texts(self.model, texts.read(np.arange(1)))
        regions = encode_images(self.model, self.inputs.read(self.images.rows([collection.images[image]])))
        return match_words(self.model, text, words, regions)[0]

    @torch.no_grad()
    def encode_texts(self, texts: Sequence[str]) -> Encoding:
        """The work is not divided among the ranks, since only the first one reranks."""
        inputs = TextInputs(self.model, list(texts))
        rows = np.arange(len(texts))
        inputs.limit_cache(rows)
        batches = (encode_texts(self.model, inputs.read(batch)) for batch in batches_of(rows, ROWS_AT_ONCE))
        return self.model.for_search(Encoding.cat([batch.to(torch.device("cpu")) for batch in batches]))

    def encode_images(self, collection: Collection) -> Encoding:
        return self.model.for_search(self._kept_encoding(collection))

    def _started(self, scores: CaptionScores) -> CaptionScores:
        if self._keeps_encodings:
            return scores.with_images([self._kept_encoding(scores.collection)])
        return scores.start(self.images)

    def _kept_encoding(self, collection: Collection) -> Encoding:
        ids = tuple(collection.image_ids)
        if ids not in self._encodings:
            self._encodings[ids] = Encoding.cat(list(encode_collection(self.model, self.images, collection)))
        return self._encodings[ids]


def _halves_with_frozen_blocks(model: DualEncoder) -> list[Tunable | None]:
    """The image and the text backbone, each if it is a fine-tuned one whose first blocks are as pretrained."""
    image = None if isinstance(model.image.backbone, StoredBackbone) else model.image.backbone.network
    text = None if model.text.backbone.frozen else full_network(model.text.backbone)
    return [half if is_tuned(half) and half.frozen_blocks else None for half in (image, text)]


def _cut_at_frozen_blocks(model: DualEncoder) -> None:
    """Run the frozen blocks through the disk cache, as validation does. So a run, its zero-shot baseline and other runs
    with the same frozen blocks share that work."""
    for tower, half in zip(("image_tower", "text_tower"), _halves_with_frozen_blocks(model), strict=True):
        if half is not None:
            half.start_training()
            # A custom tower may read regions or words whatever the scorer.
            half.gives_tokens = model.scorer.uses_tokens or bool(model.description.get(tower))
            if tower == "image_tower" and model.gives_regions:
                half.gives_tokens = True


def _training_origin(run: SavedRun) -> dict[str, Any]:
    """How the run was trained, for metrics.json. An imported run has no settings but its model's."""
    settings = run.config() or {"model": run.model}
    return {
        "weights": run.weights.name,
        "step": step_of(run),
        "stopped": is_stopped(run),
        "seed": settings.get("seed"),
        "trained_on": {key: run.origin[key] for key in ("data", "features", "photos") if key in run.origin},
        "settings": settings,
    }
