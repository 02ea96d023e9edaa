"""`checkpoint=RUN`: a run or a pretrained model, on a store."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from tern.backbones.weights import extractor_source
from tern.data.collection import Collection
from tern.data.scores import Scores
from tern.data.store import Store
from tern.evaluation.models import Model
from tern.models.alignment import WordMatch, match_words
from tern.models.inference import CaptionScores, score_images
from tern.models.inputs import ImageInputs, TextInputs
from tern.models.run import CONFIG, RUN, SavedRun, find_model
from tern.models.saving import load_model, model_identity, step_of

log = logging.getLogger(__name__)


class Run(Model):
    def __init__(self, path: Path, store: Store, device: torch.device, trust_code: bool = False) -> None:
        saved, whole = find_model(path), store.collection
        if not whole.has_splits and isinstance(saved, SavedRun) and saved.was_trained_on(whole):
            log.warning(
                "This data has no splits and the model was trained on it, so these figures flatter it. "
                "For fair ones, give the captions a `split` column of train, val and test."
            )
        self.store, self.model = store, load_model(path, device, trust_code=trust_code)
        self.model.check_accepts(store.spec, store.folder)
        pretrained = {name: {"sha256": w.sha256, "revision": w.revision} for name, w in self.model.pretrained.items()}
        self.origin = model_identity(path, self.model) | {"pretrained": pretrained}
        self.origin |= _training_of(saved) if isinstance(saved, SavedRun) else {}

    def text_scores(self, collection: Collection) -> Scores:
        return CaptionScores(self.model, collection).start(self.store)

    def image_scores(self, collection: Collection) -> np.ndarray:
        return score_images(self.model, self.store, collection)

    def as_it_came(self) -> Model | None:
        features = self.model.features
        if not self.model.architecture.is_pretrained:
            return None
        if not features.has_extractor_of(self.store.spec):
            log.warning("%s is not shown as it came, since another model prepared this store.", features.extractor)
            return None
        start = Run(Path(extractor_source(features)), self.store, self.model.device)
        start.origin["path"] = features.extractor
        return start

    @torch.no_grad()
    def word_matches(self, collection: Collection, caption: int, image: int) -> list[WordMatch]:
        if not self.model.scorer.uses_tokens:
            return []
        text = collection.captions[caption]
        texts, images = TextInputs(self.model, [text]), ImageInputs(self.model, self.store)
        regions = images.encode(images.read(self.store.rows([collection.images[image]])))
        return match_words(self.model, text, texts.encode(texts.read(np.arange(1))), regions)[0]


def _training_of(run: SavedRun) -> dict[str, Any]:
    """An imported run has no settings but its model's."""
    settings = {"model": run.model}
    if (run.folder / CONFIG).exists():
        with RUN.opening(run.folder, yaml.YAMLError):
            settings = dict(yaml.safe_load((run.folder / CONFIG).read_bytes()))
    trained_on = {key: run.origin[key] for key in ("data", "features") if key in run.origin}
    facts = {"weights": run.weights.name, "step": step_of(run), "seed": settings.get("seed")}
    return facts | {"trained_on": trained_on, "settings": settings}
