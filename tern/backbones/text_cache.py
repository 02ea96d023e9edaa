"""A frozen text backbone reads each caption once. Its states are kept on disk for every epoch, run and command."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from tern.backbones.frozen import fingerprint
from tern.backbones.text import TextBackbone
from tern.data.ragged import Ragged
from tern.errors import TernError
from tern.runtime.batching import batches_of
from tern.runtime.cache import cache_folder
from tern.runtime.devices import device_of
from tern.runtime.distributed import rank, world_size
from tern.runtime.progress import progress

_BATCH = 32
_PATIENCE_SECONDS = 600


class CachedStates:
    """The states that a frozen backbone gives for `ids`, in fp16: read from the cache, or computed and added."""

    def __init__(self, backbone: TextBackbone, ids: Ragged) -> None:
        self.backbone, self.ids = backbone, ids

    @cached_property
    def file(self) -> Path:
        """Named for the backbone's weights as they are at first use, which may be after a checkpoint was loaded."""
        return cache_folder("text") / f"{fingerprint(self.backbone, self.backbone.cache_label).hex()}.sqlite"

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: np.ndarray | slice) -> Ragged:
        """[tokens, width] of these captions."""
        ids = self.ids[rows]
        keys = self._add(ids)
        with self._database() as database:
            found = [database.execute("SELECT states FROM states WHERE ids = ?", [key]).fetchone()[0] for key in keys]
        states = torch.frombuffer(bytearray().join(found), dtype=torch.float16)
        return ids.with_values(states.view(-1, self.backbone.width))

    def fill(self) -> None:
        """Compute all that is missing now. Ranks start at different places, and so share the work if they share
        the cache."""
        batches = batches_of(self.ids, _BATCH)
        first = len(batches) * rank() // world_size()
        with progress("Reading captions", len(self)) as advance:
            for batch in batches[first:] + batches[:first]:
                self._add(batch)
                advance(len(batch))

    @torch.no_grad()
    def _add(self, ids: Ragged) -> list[bytes]:
        """See that the cache holds these captions, and return their keys."""
        keys = _split(ids.with_values(ids.values.int()))
        with self._database() as database:
            held = [database.execute("SELECT 1 FROM states WHERE ids = ?", [key]).fetchone() for key in keys]
        for rows in batches_of(np.flatnonzero([found is None for found in held]), _BATCH):
            states = self.backbone(ids[rows].to(device_of(self.backbone)))
            entries = zip((keys[row] for row in rows), _split(states.with_values(states.values.half())), strict=True)
            with self._database() as database:
                database.executemany("INSERT OR IGNORE INTO states VALUES (?, ?)", entries)
        return keys

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """One transaction, on a connection of its own, so that threads need no care."""
        try:
            with closing(sqlite3.connect(self.file, _PATIENCE_SECONDS)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS states (ids BLOB PRIMARY KEY, states BLOB NOT NULL)")
                yield database
        except sqlite3.DatabaseError as error:
            raise TernError(
                f"Cannot use the cache {self.file}: {error}. Free some space, delete that file, or set TERN_CACHE."
            ) from error


def _split(sequences: Ragged) -> list[bytes]:
    return [part.tobytes() for part in np.split(sequences.values.cpu().numpy(), sequences.starts[1:])]
