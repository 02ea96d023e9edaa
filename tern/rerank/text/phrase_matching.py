"""Chooses the phrases of a text that are worth encoding, and finds each one's best region in each image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F

from tern.data.ragged import Ragged
from tern.language.phrases import Phrase
from tern.models.encoding import Encoding

# SigLIP pads every text to the same length, so each phrase takes as long to encode as the whole query.
MOST_PHRASES = 2


@dataclass(frozen=True)
class PhraseMatches:
    """Where each phrase of one query fits each candidate best."""

    cosines: np.ndarray  # [candidates, phrases]
    boxes: np.ndarray  # [candidates, phrases, 4]. NaN where the best fit is the whole image, or a region without a box

    @staticmethod
    def none(candidates: int) -> "PhraseMatches":
        return PhraseMatches(np.empty((candidates, 0)), np.empty((candidates, 0, 4)))


def choose_phrases(phrases: Sequence[Phrase]) -> list[Phrase]:
    """The phrases to match, in the text's order. Those with attributes go first: one vector mixes those up."""
    preferred = sorted(phrases, key=lambda phrase: not phrase.has_attribute)[:MOST_PHRASES]
    return [phrase for phrase in phrases if phrase in preferred]


def match_phrases(phrases: Encoding, images: Encoding) -> PhraseMatches:
    """Find each phrase's best region in each image."""
    if images.regions is not None:
        vectors = phrases.vectors
        regions, boxes = images.regions, images.region_boxes
        whole_cosines = (images.vectors @ vectors.T).numpy()
    else:  # TERAN, whose tokens were trained to match words. All words of a phrase must agree on one of them
        assert phrases.tokens is not None and images.tokens is not None
        vectors = F.normalize(phrases.tokens.sum(), dim=1)
        regions, boxes = images.tokens, images.boxes
        whole_cosines = np.full((len(images), len(phrases)), -np.inf)
    region_cosines = regions.padding.pad(regions.values @ vectors.T).numpy()  # [images, regions, phrases]
    best_cosines = region_cosines.max(1)
    best_boxes = _boxes_at(boxes, region_cosines.argmax(1))
    best_boxes[whole_cosines > best_cosines] = np.nan
    return PhraseMatches(np.maximum(best_cosines, whole_cosines), best_boxes)


def _boxes_at(boxes: Ragged | None, regions: np.ndarray) -> np.ndarray:
    """[images, phrases], each a region of its image -> [images, phrases, 4]"""
    if boxes is None:
        return np.full((*regions.shape, 4), np.nan)
    return np.take_along_axis(boxes.padded().numpy(), regions[..., None], axis=1).astype(float)
