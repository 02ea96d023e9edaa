"""Reranks a model's best candidates by their Attribute-Graphs, for search and for evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from tern.data.graphs import Graphs
from tern.rerank.captions import CaptionGraph, CaptionMatches, caption_graphs, match_caption
from tern.rerank.explanation import explain_photo, explain_text
from tern.rerank.layout import Calibration, Layout, scene_probabilities
from tern.rerank.matching import Matches, Problem, scene_affinities
from tern.rerank.settings import GraphSettings
from tern.runtime.batching import batches_of

CANDIDATES = 100  # the model's best so many are reranked
IMAGE_WEIGHT, TEXT_WEIGHT = 0.6, 0.5  # chosen as docs/attribute-graph.md says
_MATCHED_AT_ONCE, _SCENES_AT_ONCE = 256, 16_384


GraphQuery = Graphs | CaptionGraph  # of one photo, or of a sentence


@dataclass(frozen=True)
class Reranked:
    """One query's candidates. The arrays are [candidates], in the order in which those were given."""

    scores: np.ndarray  # the model's, plus the bonuses times the graph's weight
    bonuses: np.ndarray  # what the graphs add at a weight of 1
    explain: Callable[[int], dict[str, Any]]  # the terms and matched objects of the candidate in a place

    @property
    def order(self) -> np.ndarray:
        """The candidates' places, best first."""
        return np.argsort(-self.scores, kind="stable")


class Reranker:
    """Holds the graphs of a gallery's images, and knows an image by its row."""

    def __init__(self, graphs: Graphs) -> None:
        self.graphs, self.calibration = graphs, Calibration.of(graphs)

    def rerank(self, query: GraphQuery, rows: np.ndarray, scores: np.ndarray, settings: GraphSettings) -> Reranked:
        """Blend graph scores into the model's `scores` of the images in `rows`; both are [candidates], best first."""
        explain: Callable[[Graphs, int], dict[str, Any]]
        if isinstance(query, CaptionGraph):
            words = self.match_caption(query, rows)
            # Between images every model scores by a cosine, but its scores for a text have a scale of their own.
            spread = float(np.ma.masked_invalid(scores[:CANDIDATES]).std() or 0)  # masked pairs score -inf
            bonuses, default = spread * words.scores, TEXT_WEIGHT
            explain = partial(explain_text, query, words)
        else:
            objects = self.match(query, rows, settings)
            bonuses, default, explain = objects.scores, IMAGE_WEIGHT, partial(explain_photo, query, objects)
        weight = default if settings.weight is None else settings.weight
        return Reranked(scores + weight * bonuses, bonuses, lambda place: explain(self.graphs[rows[[place]]], place))

    def layout(self, graphs: Graphs) -> Layout:
        return Layout(graphs, self.calibration)

    def match(self, query: Graphs, rows: np.ndarray, settings: GraphSettings) -> Matches:
        """Match one photo's graph with those of the images in `rows`."""
        return Problem(self.layout(query), self.layout(self.graphs[rows]), settings).solve()

    def parse(self, captions: Sequence[str], spacy_model: str | None = None) -> list[CaptionGraph]:
        return caption_graphs(captions, (name.decode() for name in self._holders), spacy_model)

    def match_caption(self, query: CaptionGraph, rows: np.ndarray) -> CaptionMatches:
        return match_caption(query, self.layout(self.graphs[rows]))

    def score_all(self, query: GraphQuery, settings: GraphSettings) -> np.ndarray:
        """[images]: graph scores. An image that shares no class with the query is not matched, and scores its scene."""
        assert isinstance(query, Graphs)
        own = self.layout(query)
        scenes = [
            scene_affinities(own.scenes[0], scene_probabilities(block))
            for block in batches_of(self.graphs.scenes, _SCENES_AT_ONCE)
        ]
        scores = Problem(own, own, settings).scene_share * np.concatenate(scenes)
        holders = [self._holders[name] for name in set(query.classes.tolist()) & self._holders.keys()]
        rows = np.unique(np.concatenate(holders)) if holders else np.arange(0)
        rows = rows[np.argsort(self.graphs.counts[rows], kind="stable")]  # so that little is padding
        for batch in batches_of(rows, _MATCHED_AT_ONCE):
            scores[batch] = Problem(own, self.layout(self.graphs[batch]), settings).solve().scores
        return scores

    @cached_property
    def _holders(self) -> dict[bytes, np.ndarray]:
        """The inverted index: for each class, the images that hold one."""
        numbers: dict[bytes, int] = {}
        classes = np.fromiter((numbers.setdefault(bytes(n), len(numbers)) for n in self.graphs.classes), np.int32)
        images = np.repeat(np.arange(len(self.graphs), dtype=np.int32), self.graphs.counts)
        return {name: np.unique(images[classes == number]) for name, number in numbers.items()}
