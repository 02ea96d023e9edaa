"""A frozen network reads each item once. What it gives is kept on disk for every epoch, run and command."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from tern.errors import TernError
from tern.runtime.batching import batches_of
from tern.runtime.cache import cache_folder, cache_limit, in_units, mark_used, prune
from tern.runtime.distributed import rank, world_size
from tern.runtime.progress import progress

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 600


class CachedOutputs:
    """Bytes for each of some items: read from an SQLite file, or computed and added to it."""

    kind: str  # the cache's folder
    noun: str  # for the items
    batch: int  # how many are computed at once

    def __init__(self) -> None:
        self._has_added = False

    def size(self, rows: np.ndarray) -> int:
        """About how many bytes these items take."""
        raise NotImplementedError

    def _name(self) -> str:
        """Changes with whatever decides the outputs, besides the items."""
        raise NotImplementedError

    def _keys(self, rows: np.ndarray) -> list[bytes]:
        raise NotImplementedError

    def _compute(self, rows: np.ndarray) -> list[bytes]:
        raise NotImplementedError

    @cached_property
    def file(self) -> Path:
        return cache_folder(self.kind) / f"{self._name()}.sqlite"

    def fits(self, rows: np.ndarray) -> bool:
        return self.size(rows) <= cache_limit()

    def fill(self, rows: np.ndarray) -> None:
        """Compute all that is missing now. Ranks start at different places, and so share the work if they share
        the cache."""
        log.info("%s %s take %s in the cache %s.", f"{len(rows):,}", self.noun, in_units(self.size(rows)), self.file)
        self._has_added = True
        batches = batches_of(rows, self.batch)
        first = len(batches) * rank() // world_size()
        with progress(f"Reading {self.noun}", len(rows)) as advance:
            for batch in batches[first:] + batches[:first]:
                self._add(batch)
                advance(len(batch))

    def _read(self, rows: np.ndarray) -> list[bytes]:
        keys = self._add(rows)
        with self._database() as database:
            return [database.execute("SELECT states FROM states WHERE ids = ?", [key]).fetchone()[0] for key in keys]

    @torch.no_grad()
    def _add(self, rows: np.ndarray) -> list[bytes]:
        """See that the cache holds these items, and return their keys."""
        keys = self._keys(rows)
        mark_used(self.file)
        with self._database() as database:
            held = [database.execute("SELECT 1 FROM states WHERE ids = ?", [key]).fetchone() for key in keys]
        missing = np.flatnonzero([found is None for found in held])
        if len(missing) > 1 and not self._has_added:
            self._has_added = True
            log.info("Adding %s to the cache %s.", self.noun, self.file)
        for places in batches_of(missing, self.batch):
            entries = zip((keys[place] for place in places), self._compute(rows[places]), strict=True)
            with self._database() as database:
                database.executemany("INSERT OR IGNORE INTO states VALUES (?, ?)", entries)
            prune()
        return keys

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """One transaction, on a connection of its own, so that threads need no care."""
        try:
            with closing(sqlite3.connect(self.file, _PATIENCE_SECONDS)) as database, database:
                # A row's key and its bytes are called as in the first caches, which held only texts.
                database.execute("CREATE TABLE IF NOT EXISTS states (ids BLOB PRIMARY KEY, states BLOB NOT NULL)")
                yield database
        except sqlite3.DatabaseError as error:
            raise TernError(
                f"Cannot use the cache {self.file}: {error}. Free some space, delete that file, or set TERN_CACHE."
            ) from error
