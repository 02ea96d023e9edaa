"""A [captions, images] matrix of scores that need never be held whole."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tern.data.relation import Relation
from tern.errors import TernError
from tern.io.arrays import read_cells
from tern.runtime.batching import batches_of
from tern.runtime.progress import progress

ROWS_AT_ONCE = 256

Block = tuple[np.ndarray, np.ndarray]  # rows, [rows], and their scores, [rows, images]


class RightPairs(NamedTuple):
    """The right cells of a score matrix, for each distinct text's first row. Each is [pairs]."""

    rows: np.ndarray
    images: np.ndarray
    scores: np.ndarray


class Scores:
    """A subclass sets `shape` and writes `cells`."""

    shape: tuple[int, int]
    is_costly = False  # whether asking for a row twice takes markedly longer than asking once

    def cells(self, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        """[rows, columns]; by default all columns."""
        raise NotImplementedError

    def share(self, function: Callable[[Any], Any], batches: Sequence[Any]) -> Iterator[Any]:
        """`map`. A model's scores are shared between ranks instead."""
        return map(function, batches)

    @cached_property
    def originals(self) -> np.ndarray:
        """[captions]: the first row with the same input. Only that is scored, so rounding cannot break their tie."""
        return np.arange(self.shape[0])

    @cached_property
    def batches(self) -> list[np.ndarray]:
        return batches_of(np.unique(self.originals), ROWS_AT_ONCE)

    @cached_property
    def order(self) -> np.ndarray:
        """[captions]: the rows in the order in which `blocks` gives them, each copy after its original."""
        return np.argsort(self.originals, kind="stable")

    def copies(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All rows that one of the `batches` stands for, and the place of each one's original in it."""
        start, end = np.searchsorted(self.originals, [batch[0], batch[-1] + 1], sorter=self.order)
        rows = self.order[start:end]
        return rows, np.searchsorted(batch, self.originals[rows])

    def held(self) -> "Matrix":
        """The whole matrix, in memory."""
        matrix = np.empty(0)
        for rows, block in self.blocks():
            matrix = matrix if matrix.size else np.empty(self.shape, block.dtype)
            matrix[rows] = block
        return Matrix(matrix)

    def right_pairs_and_blocks(self, relation: Relation) -> tuple[RightPairs, Iterator[Block]]:
        """The scores of the right pairs, and then all rows, a block at a time.

        An image's rank counts the texts that beat its right ones, so those scores are needed first. Each batch is
        scored against its right images, and these very numbers then stand in its block: another product may round
        otherwise.
        """

        def right_tile(batch: np.ndarray) -> tuple[RightPairs, np.ndarray, np.ndarray]:
            rows, originals = self.copies(batch)
            rows, originals = rows[relation.is_first[rows]], originals[relation.is_first[rows]]
            places, images = relation.right_pairs(rows)
            columns = np.unique(images)
            tile = self.cells(batch, columns) if len(columns) else np.empty((len(batch), 0))
            _check_scores(tile, batch, columns)
            scores = tile[originals[places], np.searchsorted(columns, images)]
            return RightPairs(rows[places], images, scores), columns, tile

        parts, tiles = [], {}
        with progress("Scoring right pairs", len(self.batches)) as advance:
            for batch, (part, columns, tile) in zip(self.batches, self.share(right_tile, self.batches), strict=True):
                parts.append(part)
                tiles[batch[0]] = columns, tile
                advance(1)
        return RightPairs(*map(np.concatenate, zip(*parts, strict=True))), self.blocks(tiles)

    def blocks(self, tiles: dict[int, tuple[np.ndarray, np.ndarray]] | None = None) -> Iterator[Block]:
        """All rows. `tiles` holds, by each batch's first row, some columns and the scores that stand in them."""
        with progress("Scoring", self.shape[0]) as advance:
            for batch, block in zip(self.batches, self.share(self.cells, self.batches), strict=True):
                if tiles:
                    columns, block[:, columns] = tiles.pop(batch[0])
                _check_scores(block, batch, range(self.shape[1]))
                rows, places = self.copies(batch)
                for own, part in zip(batches_of(rows, ROWS_AT_ONCE), batches_of(places, ROWS_AT_ONCE), strict=True):
                    yield own, block if len(rows) == len(batch) else block[part]
                advance(len(rows))


def _check_scores(block: np.ndarray, rows: np.ndarray, columns: np.ndarray | range) -> None:
    if not block.max(initial=0) < np.inf:  # -inf marks a masked pair
        row, column = np.argwhere(~(block < np.inf))[0]
        raise TernError(f"The score of caption {rows[row]} and image {columns[column]} is {block[row, column]}.")


class Matrix(Scores):
    """Scores that exist already, in memory or in a mapped file. `rows` chooses the captions among them."""

    def __init__(self, values: np.ndarray, rows: np.ndarray | None = None) -> None:
        self.values, self.rows = values, np.arange(len(values)) if rows is None else rows
        self.shape = len(self.rows), values.shape[1]

    def cells(self, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        cells = read_cells(self.values, self.rows[rows], columns)
        return cells.astype(np.promote_types(cells.dtype, np.float32), copy=False)


class Ensemble(Scores):
    """The mean of several models' scores."""

    def __init__(self, members: Sequence[Scores]) -> None:
        self.members, self.shape = members, members[0].shape
        self.is_costly = any(member.is_costly for member in members)
        inputs = np.stack([member.originals for member in members], axis=1)
        _, firsts, groups = np.unique(inputs, axis=0, return_index=True, return_inverse=True)
        self.originals = firsts[groups]

    def cells(self, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        return np.mean([member.cells(rows, columns) for member in self.members], axis=0)

    def share(self, function: Callable[[Any], Any], batches: Sequence[Any]) -> Iterator[Any]:
        return self.members[0].share(function, batches)


class ChosenRows(Scores):
    """Some rows of other scores, in this order."""

    def __init__(self, scores: Scores, rows: np.ndarray) -> None:
        self.scores, self.rows, self.shape = scores, rows, (len(rows), scores.shape[1])

    def cells(self, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        return self.scores.cells(self.rows[rows], columns)
