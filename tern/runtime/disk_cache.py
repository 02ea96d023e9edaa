"""The disk cache: results that are slow to compute, saved for later commands and shared between processes.

An entry is one file, named by the SHA-256 of its key. A key is anything that JSON can hold, and must include all that
decides the result. Every result is stored with its CRC-32, and a damaged one is computed again, with a warning. A write
is all or nothing, and is followed by the eviction of the least recently used entries.

- `disk_cached` is for a value that JSON can hold.
- `cached_file`, which it builds on, is for a result so large that it will be mapped into memory.
- `CachedItems` is for many small results that are added over time, such as one for each caption.
"""

import hashlib
import json
import logging
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tern.errors import TernError
from tern.io.files import replacing_file
from tern.io.locks import has_file_locks, locked
from tern.runtime.cache_folder import cache_root, evict, mark_used

log = logging.getLogger(__name__)

T = TypeVar("T")

_CHECKSUM_BYTES = 4
_READ_BYTES = 1 << 20
_LOCK_TIMEOUT_SECONDS = 600
_CREATE_TABLE = "CREATE TABLE IF NOT EXISTS items (key BLOB PRIMARY KEY, value BLOB, checksum INTEGER)"


def disk_cached(kind: str, key: object, compute: Callable[[], T]) -> T:
    """The value of `compute()`, which JSON must be able to hold. A cache that cannot be written costs only time."""
    compute_once = cache(compute)
    try:
        file = cached_file(kind, key, ".value", lambda: [json.dumps(compute_once()).encode()])
        return json.loads(file.read_bytes()[:-_CHECKSUM_BYTES])
    except OSError:
        return compute_once()


def cached_file(kind: str, key: object, suffix: str, compute: Callable[[], Iterable[bytes | memoryview]]) -> Path:
    """A file that holds the chunks of `compute()`, followed by four bytes of checksum.

    Of several processes that need the same entry, one computes it and the others wait.
    """
    file = _entry_path(kind, key, suffix)
    mark_used(file)
    if _is_intact(file):
        return file
    with locked(file, role="computing"):
        if not _is_intact(file):  # the process that this one waited for may have written it
            if file.exists():
                _warn_of_damage(file)
            _write_with_checksum(file, compute())
            evict()
    return file


class CachedItems:
    """An entry that maps item keys to bytes. It is an SQLite database, so that processes can add to it side by side."""

    def __init__(self, kind: str, key: object) -> None:
        self.file = _entry_path(kind, key, ".sqlite")

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        """Whether each item is there, without reading it."""
        return [row is not None for row in self._select("1", keys)]

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """Each item's bytes; None for one that is absent or damaged."""
        values: list[bytes | None] = []
        for row in self._select("value, checksum", keys):
            if row is None:
                values.append(None)
            elif isinstance(row[0], bytes) and zlib.crc32(row[0]) == row[1]:
                values.append(row[0])
            else:
                _warn_of_damage(self.file)
                values.append(None)
        return values

    def put(self, keys: Sequence[bytes], values: Sequence[bytes]) -> None:
        rows = [(key, value, zlib.crc32(value)) for key, value in zip(keys, values, strict=True)]
        with self._transaction() as database:
            database.execute(_CREATE_TABLE)
            database.executemany("INSERT OR REPLACE INTO items VALUES (?, ?, ?)", rows)
        evict()

    def _select(self, columns: str, keys: Sequence[bytes]) -> list[Any]:
        """A row for each key, or None."""
        with self._transaction() as database:
            database.execute(_CREATE_TABLE)
            return [database.execute(f"SELECT {columns} FROM items WHERE key = ?", [key]).fetchone() for key in keys]
        return [None] * len(keys)  # the file was damaged

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """On a new connection, so that threads and forked workers need no care. A damaged file is deleted."""
        self.file.parent.mkdir(parents=True, exist_ok=True)
        mark_used(self.file)
        try:
            with _connection(self.file) as database, database:
                yield database
        except sqlite3.OperationalError as error:
            raise TernError(
                f"Cannot use the cache {self.file}: {error}. Free some space, delete that file, or set TERN_CACHE."
            ) from error
        except sqlite3.DatabaseError:
            _warn_of_damage(self.file)
            self.file.unlink(missing_ok=True)


@contextmanager
def _connection(file: Path) -> Iterator[sqlite3.Connection]:
    """SQLite fails on a file system without locks, so there the processes take turns under tern's own."""
    if has_file_locks(file.parent):
        with closing(sqlite3.connect(file, _LOCK_TIMEOUT_SECONDS)) as database:
            yield database
    else:
        uri = f"{file.resolve().as_uri()}?nolock=1"
        with locked(file, _LOCK_TIMEOUT_SECONDS), closing(sqlite3.connect(uri, uri=True)) as database:
            yield database


def _entry_path(kind: str, key: object, suffix: str) -> Path:
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    return cache_root() / kind / f"{digest}{suffix}"


def _write_with_checksum(file: Path, chunks: Iterable[bytes | memoryview]) -> None:
    checksum = 0
    with replacing_file(file) as draft, draft.open("wb") as stream:
        for chunk in chunks:
            stream.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
        stream.write(checksum.to_bytes(_CHECKSUM_BYTES))


def _is_intact(file: Path) -> bool:
    if not file.is_file():
        return False
    length = file.stat().st_size - _CHECKSUM_BYTES
    checksum = 0
    with file.open("rb") as stream:
        for start in range(0, length, _READ_BYTES):
            checksum = zlib.crc32(stream.read(min(_READ_BYTES, length - start)), checksum)
        return length > 0 and stream.read() == checksum.to_bytes(_CHECKSUM_BYTES)


def _warn_of_damage(file: Path) -> None:
    log.warning("%s is damaged, so it is computed again.", file)
