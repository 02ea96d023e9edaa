"""The scores of one model or of several, as their mean."""

import numpy as np

from tern.data.collection import Collection
from tern.data.scores import Ensemble, Scores
from tern.evaluation.models.base import EvaluatedModel


def mean_of(members: list[Scores]) -> Scores:
    return Ensemble(members) if len(members) > 1 else members[0]


def mean_image_scores(models: list[EvaluatedModel], collection: Collection) -> np.ndarray:
    """[query images, images]: the mean over the models."""
    total = models[0].image_scores(collection)
    for model in models[1:]:
        total = total + model.image_scores(collection)
    return total / len(models) if len(models) > 1 else total
