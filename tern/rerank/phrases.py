"""Reranks the results of a text by how well each of its noun phrases matches some region. See docs/phrases.md."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tern.errors import TernError
from tern.language.phrases import Phrase, parse_phrases
from tern.language.spacy_model import load_parser
from tern.rerank.base import Bonuses, RerankContext, Reranker, RerankQuery

if TYPE_CHECKING:  # these import torch, which takes seconds
    from tern.data.ragged import Ragged
    from tern.models.encoding import Encoding

# SigLIP pads every text to the same length, so each phrase takes as long to encode as the whole query.
MOST_PHRASES = 2


@dataclass(frozen=True)
class EncodedPhrases:
    """The phrases of one query."""

    texts: list[str]
    encoding: "Encoding | None"  # None if there are no phrases


@dataclass(frozen=True)
class PhraseMatches:
    """Where each phrase of one query fits each candidate best."""

    cosines: np.ndarray  # [candidates, phrases]
    boxes: np.ndarray  # [candidates, phrases, 4]. NaN where the best fit is the whole image, or a region without a box


class PhraseReranker(Reranker):
    """The bonus is the mean, over the text's phrases, of each one's highest cosine with a region or the whole image."""

    needs_parser = True
    needs_regions = True

    def check_query(self, *, is_text: bool) -> None:
        if not is_text:
            raise TernError("Phrases come from a text, so they cannot rerank the results of a photo.")

    def encode_queries(self, queries: Sequence[RerankQuery], context: RerankContext) -> list[EncodedPhrases]:
        parsed = parse_phrases([str(query.text) for query in queries], load_parser(context.spacy_model))
        chosen = [choose_phrases(phrases) for phrases in parsed]
        distinct = list(dict.fromkeys(text for texts in chosen for text in texts))
        row_of = {text: row for row, text in enumerate(distinct)}
        encoding = context.encode_texts(distinct) if distinct else None
        return [
            EncodedPhrases(texts, encoding[np.array([row_of[text] for text in texts])] if encoding and texts else None)
            for texts in chosen
        ]

    def score(
        self, query: EncodedPhrases, rows: np.ndarray, model_scores: np.ndarray, context: RerankContext
    ) -> Bonuses:
        if query.encoding is None:
            # The model's own score keeps the order, and unlike 0 it is comparable with the bonus of another text.
            return Bonuses(model_scores / context.score_scale, lambda position: {"phrases": []})
        matches = match_phrases(query.encoding, context.encode_images(rows))
        return Bonuses(matches.cosines.mean(1), partial(_explain, query.texts, matches))


def choose_phrases(phrases: Sequence[Phrase]) -> list[str]:
    """The phrases to match, in the text's order. Those with attributes go first: one vector mixes those up."""
    preferred = sorted(phrases, key=lambda phrase: not phrase.has_attribute)[:MOST_PHRASES]
    return [phrase.text for phrase in phrases if phrase in preferred]


def match_phrases(phrases: "Encoding", images: "Encoding") -> PhraseMatches:
    """Find each phrase's best region in each image."""
    if images.regions is not None:
        vectors = phrases.vectors
        regions, boxes = images.regions, images.region_boxes
        whole_cosines = (images.vectors @ vectors.T).numpy()
    else:  # TERAN, whose tokens were trained to match words. All words of a phrase must agree on one of them
        assert phrases.tokens is not None and images.tokens is not None
        sums = phrases.tokens.sum()
        vectors = sums / sums.norm(dim=1, keepdim=True)
        regions, boxes = images.tokens, images.boxes
        whole_cosines = np.full((len(images), len(phrases)), -np.inf)
    region_cosines = regions.padding.pad(regions.values @ vectors.T).numpy()  # [images, regions, phrases]
    best_cosines = region_cosines.max(1)
    best_boxes = _boxes_at(boxes, region_cosines.argmax(1))
    best_boxes[whole_cosines > best_cosines] = np.nan
    return PhraseMatches(np.maximum(best_cosines, whole_cosines), best_boxes)


def _boxes_at(boxes: "Ragged | None", regions: np.ndarray) -> np.ndarray:
    """[images, phrases], each a region of its image -> [images, phrases, 4]"""
    if boxes is None:
        return np.full((*regions.shape, 4), np.nan)
    return np.take_along_axis(boxes.padded().numpy(), regions[..., None], axis=1).astype(float)


def _explain(texts: list[str], matches: PhraseMatches, position: int) -> dict[str, Any]:
    phrases = []
    for text, cosine, box in zip(texts, matches.cosines[position], matches.boxes[position], strict=True):
        corners = None if np.isnan(box).any() else box.round(4).tolist()
        phrases.append({"phrase": text, "box": corners, "cosine": float(cosine)})
    return {"phrases": phrases}
