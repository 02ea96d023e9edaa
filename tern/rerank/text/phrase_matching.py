"""Chooses the phrases of a text that are worth encoding, and matches them with the regions of images."""

from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from tern.language.phrases import Phrase
from tern.models.encoding import Encoding
from tern.rerank.text.pointing import point

# SigLIP pads every text to the same length, so each phrase takes as long to encode as the whole query.
MOST_PHRASES = 2


def choose_phrases(phrases: Sequence[Phrase]) -> list[Phrase]:
    """The phrases to match, in the text's order. Those with attributes go first: one vector mixes those up."""
    preferred = sorted(phrases, key=lambda phrase: not phrase.has_attribute)[:MOST_PHRASES]
    return [phrase for phrase in phrases if phrase in preferred]


class PhraseMatches:
    """How well one query's phrases fit the regions of its candidates.

    Attributes:
        cosines: [candidates, phrases], with the best region.
        margins: the same, less a baseline: the mean of the cosine with the whole image and the mean cosine with its
            regions. Some phrases lie near every region, and a cosine alone would reward the more usual wording.
    """

    def __init__(self, phrases: Encoding, images: Encoding) -> None:
        if images.regions is not None:
            vectors = phrases.vectors
            self._regions, self._region_boxes = images.regions, images.region_boxes
        else:  # TERAN, whose tokens were trained to match words. All words of a phrase must agree on one of them
            assert phrases.tokens is not None and images.tokens is not None
            vectors = F.normalize(phrases.tokens.sum(), dim=1)
            self._regions, self._region_boxes = images.tokens, images.boxes
        self._all_cosines = self._regions.map(lambda regions: regions @ vectors.T)  # [regions, phrases]
        self.cosines = self._all_cosines.padded().amax(1).numpy()
        baselines = self._all_cosines.sum().numpy() / self._regions.lengths[:, None]
        if images.regions is not None:  # TERAN's single vector does not lie in the space of its words
            baselines = (baselines + (images.vectors @ vectors.T).numpy()) / 2
        self.margins = self.cosines - baselines

    def boxes(self, position: int, generic: Tensor | None) -> np.ndarray:
        """[phrases, 4]: where each phrase lies in one candidate, or NaN.

        For windows, give the `generic_vector`. Without it, a phrase gets the box of its best region.
        """
        if self._region_boxes is None:
            return np.full((self.cosines.shape[1], 4), np.nan)
        image = slice(position, position + 1)
        cosines = self._all_cosines[image].values
        boxes = self._region_boxes[image].values.double().numpy()
        if generic is None:
            return boxes[cosines.argmax(0).numpy()]
        evidence = cosines - (self._regions[image].values @ generic)[:, None]
        return point(evidence.double().numpy(), boxes)
