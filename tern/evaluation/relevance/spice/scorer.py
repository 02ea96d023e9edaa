"""SPICE's F-score of every candidate graph against every reference graph."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from tern.evaluation.relevance.spice.graph import Concept, Graph, meanings

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_CELLS_PER_BLOCK = 1 << 20


def spice_rows(candidates: Sequence[Graph], references: Sequence[Graph]) -> Iterator[np.ndarray]:
    """Yield the float32 [candidates, references] matrix in blocks of rows.

    Captions repeat one another's tuples, so each distinct tuple is looked up once. The true positives of all
    pairs are then the product of [candidates, distinct tuples] and [distinct tuples, matching references].
    """
    numbers = {concepts: n for n, concepts in enumerate(dict.fromkeys(chain.from_iterable(candidates)))}
    holds = _count_matrix([[numbers[concepts] for concepts in graph] for graph in candidates], len(numbers))
    index = _TupleIndex(references)
    matched_by = _count_matrix([index.graphs_matching(concepts) for concepts in numbers], len(references))

    candidate_sizes = np.array([len(graph) for graph in candidates], np.float32)
    reference_sizes = np.array([len(graph) for graph in references], np.float32)
    step = max(_CELLS_PER_BLOCK // len(references), 1)
    for start in range(0, len(candidates), step):
        rows = slice(start, start + step)
        true_positives = (holds[rows] @ matched_by).toarray()
        yield 2 * true_positives / np.maximum(candidate_sizes[rows, None] + reference_sizes, 1)


@dataclass(slots=True)
class _Branch:
    """The tuples that begin with the concepts on the way here."""

    children: dict[Concept, "_Branch"] = field(default_factory=lambda: defaultdict(_Branch))
    graphs: list[int] = field(default_factory=list)  # those with a tuple that ends here


class _TupleIndex:
    """The tuples of many graphs, as a prefix tree that is searched by likeness."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        root = _Branch()
        self._concepts_meaning: dict[str | int, set[Concept]] = defaultdict(set)
        for number, graph in enumerate(graphs):
            for concepts in graph:
                branch = root
                for concept in concepts:
                    branch = branch.children[concept]
                branch.graphs.append(number)
        for concept in {concept for graph in graphs for concepts in graph for concept in concepts}:
            for meaning in meanings(concept):
                self._concepts_meaning[meaning].add(concept)
        self._known_branches: dict[tuple[Concept, ...], list[_Branch]] = {(): [root]}
        self._known_alike: dict[Concept, set[Concept]] = {}

    def graphs_matching(self, concepts: tuple[Concept, ...]) -> list[int]:
        """The graphs that have an equally long tuple, alike at every place."""
        return list({graph for branch in self._branches(concepts) for graph in branch.graphs})

    def _branches(self, prefix: tuple[Concept, ...]) -> list[_Branch]:
        if prefix not in self._known_branches:
            alike = self._alike(prefix[-1])
            self._known_branches[prefix] = [
                branch.children[concept]
                for branch in self._branches(prefix[:-1])
                for concept in branch.children.keys() & alike
            ]
        return self._known_branches[prefix]

    def _alike(self, concept: Concept) -> set[Concept]:
        if concept not in self._known_alike:
            sharing = (self._concepts_meaning[meaning] for meaning in meanings(concept))
            self._known_alike[concept] = set().union(*sharing)
        return self._known_alike[concept]


def _count_matrix(rows: Sequence[list[int]], width: int) -> "csr_array":
    """Sparse float32 [rows, width]: how often each row lists each column."""
    from scipy.sparse import csr_array  # slow to import, and a cached matrix does not need it

    columns = np.fromiter(chain.from_iterable(rows), np.int32)
    bounds = np.cumsum([0, *map(len, rows)])
    return csr_array((np.ones(len(columns), np.float32), columns, bounds), shape=(len(rows), width))
