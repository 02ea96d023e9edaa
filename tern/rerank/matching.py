"""How well candidates' graphs match a query's. Every affinity lies in [0, 1], and is 1 between equals.

`walk` is imported on first use, so that a search without graphs does not wait for Numba.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # which imports its slow parts only on first use

from tern.rerank.layout import Layout
from tern.rerank.settings import GraphSettings

# The differences in distance, angle and overlap or area at which an edge's affinity falls to 1/e.
_EDGE_SCALES = np.array([0.5, np.pi / 2, 1.0])


@dataclass(frozen=True, kw_only=True)
class Matches:
    """A photo's graph score and its three terms, [candidates] each, and the matching behind them."""

    scores: np.ndarray
    local: np.ndarray
    scene: np.ndarray
    edge: np.ndarray
    objects: np.ndarray  # [candidates, query objects]: the object that each one matches, or -1


class Problem:
    """The graph matching problem of one query against a batch of candidates."""

    def __init__(self, query: Layout, candidates: Layout, settings: GraphSettings) -> None:
        real = query.real[0]
        (weights,), others = (
            side.even_weights if "weights" in settings.without else side.weights for side in (query, candidates)
        )
        self.allowed = (query.classes[0, :, None] == candidates.classes[:, None]) & real[:, None]
        # A pair earns the smaller of its two weights, so a picture's subject is not matched by a speck in another.
        self.nodes = np.minimum(weights[:, None], others[:, None]) * node_affinities(query, candidates)
        self.scene = scene_affinities(query.scenes[0], candidates.scenes)
        self.query_edges, self.edges = query.edges()[0] / _EDGE_SCALES, candidates.edges() / _EDGE_SCALES
        edge_weights = np.outer(weights, weights)
        if "global_node" in settings.without:
            np.fill_diagonal(edge_weights, 0)
        self.edge_weights = edge_weights / max(edge_weights.sum(), 1e-300)
        # A term that the query has nothing for, such as objects, passes its share to the others.
        shares = np.array(settings.shares) * np.array([real.any(), True, edge_weights.any()])
        self.local_share, self.scene_share, self.edge_share = shares / max(shares.sum(), 1e-300)

    def soft_matches(self) -> np.ndarray:
        """[candidates, query objects, objects]: soft assignments, by Reweighted Random Walks."""
        from tern.rerank.walk import soft_matches

        return soft_matches(*self._objective())

    def solve(self) -> Matches:
        from tern.rerank.walk import improve

        soft, objects = self.soft_matches(), np.full(self.allowed.shape[:2], -1)
        for candidate in np.flatnonzero(self.allowed.any((1, 2))):
            rows, columns = scipy.optimize.linear_sum_assignment(soft[candidate], maximize=True)
            objects[candidate, rows] = np.where(self.allowed[candidate, rows, columns], columns, -1)
        improve(objects, *self._objective())
        return self.scored(objects)

    def scored(self, objects: np.ndarray) -> Matches:
        """Score a given matching. `objects`, [candidates, query objects], holds each one's match, or -1."""
        from tern.rerank.walk import edge_terms

        local = (np.take_along_axis(self.nodes, objects[..., None], axis=2)[..., 0] * (objects >= 0)).sum(1)
        edge = edge_terms(objects, self.query_edges, self.edges, self.edge_weights)
        scores = self.local_share * local + self.scene_share * self.scene + self.edge_share * edge
        return Matches(scores=scores, local=local, scene=self.scene, edge=edge, objects=objects)

    def _objective(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        nodes, edge_weights = self.local_share * self.nodes, self.edge_share * self.edge_weights
        return self.allowed, nodes, self.query_edges, self.edges, edge_weights


def node_affinities(query: Layout, candidates: Layout) -> np.ndarray:
    """[candidates, query objects, objects]: a Gaussian of the attributes' root mean square difference."""
    one, other = query.attributes[0], candidates.attributes
    squares = (one**2).sum(1)[:, None] + (other**2).sum(2)[:, None] - 2 * one @ other.mT
    return np.exp(-squares.clip(min=0) / one.shape[1] / 4)


def scene_affinities(query: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """[candidates]: Bhattacharyya's coefficient of the scene probabilities, [scenes] and [candidates, scenes]."""
    return np.sqrt(candidates) @ np.sqrt(query)
