"""Finds where in a photo a phrase points, from its cosines with the overlapping windows of a CLIP or SigLIP model.

The best window alone often misses, since some windows lie near every text. So the windows are compared by how much
nearer they are to the phrase than to nouns in general, and neighbours vote together. The constants were chosen for
SigLIP 2 base, on Flickr8k's val split.
"""

from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tern.rerank.base import RerankContext
from tern.runtime.disk_cache import disk_cached

GENERIC_NOUNS = (
    *("person", "animal", "plant", "food", "tool", "machine", "vehicle", "building"),
    *("furniture", "clothes", "ground", "water", "sky", "wall", "toy", "sign"),
)
# Distances are in fractions of the photo's sides, and heat is in standard deviations of the evidence.
_SMOOTHING = 0.07  # the Gaussian's sigma
_CENTRE_PRIOR = 4.0  # the heat that a window loses for each unit of its squared distance from the photo's centre
_NEIGHBOURHOOD = 0.21  # around the hottest window: it takes in the eight next to it
_TEMPERATURE = 0.5  # of the softmax that weighs those windows
_LEAST_EVIDENCE = 0.01  # in cosines. If no window has more, the thing is probably not there

_generic_vectors: WeakKeyDictionary[RerankContext, Tensor] = WeakKeyDictionary()


def generic_vector(context: RerankContext) -> Tensor:
    """[width]: the normalised mean vector of `GENERIC_NOUNS`. It is encoded once for each model, and kept on disk."""

    def encode() -> list[float]:
        return F.normalize(context.encode_texts(GENERIC_NOUNS).vectors.mean(0), dim=0).tolist()

    if context not in _generic_vectors:
        key = ["generic nouns", GENERIC_NOUNS, context.model_identity]
        _generic_vectors[context] = torch.tensor(disk_cached("models", key, encode))
    return _generic_vectors[context]


def point(evidence: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """One photo's box for each phrase, [phrases, 4], or NaN for a phrase that points nowhere.

    `evidence`, [windows, phrases], is each window's cosine with the phrase less that with the `generic_vector`.
    `windows` are their boxes, [windows, 4].
    """
    centres = (windows[:, :2] + windows[:, 2:]) / 2
    squared_distances = ((centres[:, None] - centres) ** 2).sum(2)  # [windows, windows]
    kernel = np.exp(-squared_distances / (2 * _SMOOTHING**2))
    spreads = evidence.std(0)
    standardised = (evidence - evidence.mean(0)) / spreads.clip(min=1e-9)
    heat = kernel @ standardised / kernel.sum(1, keepdims=True)
    heat -= _CENTRE_PRIOR * ((centres - 0.5) ** 2).sum(1, keepdims=True)

    is_near_peak = squared_distances[:, heat.argmax(0)] < _NEIGHBOURHOOD**2  # [windows, phrases]
    weights = np.exp((heat - heat.max(0)) / _TEMPERATURE) * is_near_peak
    boxes = (weights / weights.sum(0)).T @ windows
    boxes[(evidence.max(0) <= _LEAST_EVIDENCE) | (spreads == 0)] = np.nan
    return boxes
