"""Matches a query's graph against the Attribute-Graphs of a gallery of images."""

from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from tern.rerank.base import RerankContext
from tern.rerank.graph.matching import MatchingProblem, PhotoMatches, scene_affinities
from tern.rerank.graph.nodes import Graphs
from tern.rerank.graph.padded import AttributeStatistics, PaddedGraphs, scene_probabilities
from tern.rerank.graph.settings import GraphSettings
from tern.runtime.batching import batches_of

_MATCHING_BATCH_SIZE = 256
_SCENE_BATCH_SIZE = 16_384


class GraphGallery:
    """A gallery's graphs, with the statistics that standardise attributes and an inverted index on object classes."""

    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs
        self._statistics = AttributeStatistics.of(graphs)

    @property
    def class_names(self) -> list[str]:
        """The classes that occur in the gallery."""
        return [name.decode() for name in self._rows_by_class]

    def pad(self, graphs: Graphs) -> PaddedGraphs:
        return PaddedGraphs(graphs, self._statistics)

    def match_photo(self, query: Graphs, candidates: Graphs, settings: GraphSettings) -> PhotoMatches:
        """Match one photo's graph with each candidate's."""
        return MatchingProblem(self.pad(query), self.pad(candidates), settings).solve()

    def score_all(self, query: Graphs, settings: GraphSettings) -> np.ndarray:
        """[images]: the graph score of every image in the gallery.

        An image with none of the query's classes skips graph matching, and gets only the scene's term.
        """
        padded_query = self.pad(query)
        scene_terms = [
            scene_affinities(padded_query.scenes[0], scene_probabilities(cosines))
            for cosines in batches_of(self.graphs.scenes, _SCENE_BATCH_SIZE)
        ]
        # The coefficient depends only on the query and the settings, so the query can stand in for the candidates.
        scene_coefficient = MatchingProblem(padded_query, padded_query, settings).scene_coefficient
        scores = scene_coefficient * np.concatenate(scene_terms)

        common_classes = set(query.classes.tolist()) & self._rows_by_class.keys()
        if not common_classes:
            return scores
        rows = np.unique(np.concatenate([self._rows_by_class[name] for name in common_classes]))
        rows = rows[np.argsort(self.graphs.counts[rows], kind="stable")]  # so that a batch needs little padding
        for batch in batches_of(rows, _MATCHING_BATCH_SIZE):
            scores[batch] = MatchingProblem(padded_query, self.pad(self.graphs[batch]), settings).solve().scores
        return scores

    @cached_property
    def _rows_by_class(self) -> dict[bytes, np.ndarray]:
        """The inverted index: for each class, the rows of the images that contain an object of that class."""
        class_ids: dict[bytes, int] = {}
        ids = (class_ids.setdefault(bytes(name), len(class_ids)) for name in self.graphs.classes)
        class_of_object = np.fromiter(ids, np.int32)
        row_of_object = np.repeat(np.arange(len(self.graphs), dtype=np.int32), self.graphs.counts)
        return {name: np.unique(row_of_object[class_of_object == class_id]) for name, class_id in class_ids.items()}


_galleries: WeakKeyDictionary[RerankContext, GraphGallery] = WeakKeyDictionary()


def gallery_of(context: RerankContext) -> GraphGallery:
    """Its statistics take a pass over the graphs, so the gallery is cached for as long as its context lives."""
    if context not in _galleries:
        assert context.arrays is not None
        _galleries[context] = GraphGallery(Graphs(context.arrays))
    return _galleries[context]
