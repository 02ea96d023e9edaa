"""A gallery's graphs, ready to be matched against a photo's graph or a caption's."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tern.batching import batches_of
from tern.data.graphs import Graphs
from tern.graphs.captions import CaptionGraph, CaptionMatches, caption_graphs, match_caption
from tern.graphs.layout import Calibration, Layout, scene_probabilities
from tern.graphs.matching import Matches, Problem, scene_affinities
from tern.graphs.settings import GraphSettings

_MATCHED_AT_ONCE, _SCENES_AT_ONCE = 256, 16_384


class GraphGallery:
    def __init__(self, graphs: Graphs) -> None:
        self.graphs, self.calibration = graphs, Calibration.of(graphs)

    def layout(self, graphs: Graphs) -> Layout:
        return Layout(graphs, self.calibration)

    def match(self, query: Graphs, rows: np.ndarray, settings: GraphSettings) -> Matches:
        """One graph against these rows."""
        return Problem(self.layout(query), self.layout(self.graphs[rows]), settings).solve()

    def parse(self, captions: Sequence[str], spacy_model: str | None = None) -> list[CaptionGraph]:
        return caption_graphs(captions, (name.decode() for name in self._holders), spacy_model)

    def match_caption(self, query: CaptionGraph, rows: np.ndarray) -> CaptionMatches:
        return match_caption(query, self.layout(self.graphs[rows]))

    def score_all(self, query: Graphs, settings: GraphSettings) -> np.ndarray:
        """[images]. Only those that share a class with the query are matched; the others have just their scene."""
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
