"""SPICE's F-score of every candidate graph against every reference graph."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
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
    matched_by = _count_matrix(_matching_graphs(numbers, references), len(references))

    candidate_sizes = np.array([len(graph) for graph in candidates], np.float32)
    reference_sizes = np.array([len(graph) for graph in references], np.float32)
    step = max(_CELLS_PER_BLOCK // len(references), 1)
    for start in range(0, len(candidates), step):
        rows = slice(start, start + step)
        true_positives = (holds[rows] @ matched_by).toarray()
        yield 2 * true_positives / np.maximum(candidate_sizes[rows, None] + reference_sizes, 1)


@dataclass(slots=True)
class _Branch:
    """A node of a prefix tree of tuples, with one concept on each edge."""

    children: dict[Concept, "_Branch"] = field(default_factory=lambda: defaultdict(_Branch))
    graphs: list[int] = field(default_factory=list)  # those with a tuple that ends here


def _matching_graphs(tuples: Iterable[tuple[Concept, ...]], graphs: Sequence[Graph]) -> list[list[int]]:
    """For each tuple, the positions of the graphs that hold an equally long one with a synonym at every place."""
    root = _Branch()
    for number, graph in enumerate(graphs):
        for concepts in graph:
            branch = root
            for concept in concepts:
                branch = branch.children[concept]
            branch.graphs.append(number)
    by_meaning: dict[str | int, set[Concept]] = defaultdict(set)
    for concept in {concept for graph in graphs for concepts in graph for concept in concepts}:
        for meaning in meanings(concept):
            by_meaning[meaning].add(concept)

    @cache
    def synonyms(concept: Concept) -> set[Concept]:
        return set().union(*(by_meaning[meaning] for meaning in meanings(concept)))

    @cache
    def branches(prefix: tuple[Concept, ...]) -> list[_Branch]:
        if not prefix:
            return [root]
        alike = synonyms(prefix[-1])
        return [branch.children[key] for branch in branches(prefix[:-1]) for key in branch.children.keys() & alike]

    return [list({graph for branch in branches(concepts) for graph in branch.graphs}) for concepts in tuples]


def _count_matrix(rows: Sequence[list[int]], width: int) -> "csr_array":
    """Sparse float32 [rows, width]: how often each row lists each column."""
    from scipy.sparse import csr_array  # slow to import, and a cached matrix does not need it

    columns = np.fromiter(chain.from_iterable(rows), np.int32)
    bounds = np.cumsum([0, *map(len, rows)])
    return csr_array((np.ones(len(columns), np.float32), columns, bounds), shape=(len(rows), width))
