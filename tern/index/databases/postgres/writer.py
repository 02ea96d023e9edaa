"""Uploads to a collection in PostgreSQL, by binary COPY."""

import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from typing import Any

import psycopg
from psycopg.sql import SQL, Composed, Identifier
from psycopg.types.string import BytesBinaryDumper

from tern.index.databases.postgres.columns import FieldColumns, field_columns, text_key
from tern.index.databases.postgres.indexing import build_indexes
from tern.index.databases.postgres.pgvector import check_width, set_up_pgvector
from tern.index.databases.postgres.rows import COPY_TYPES, to_rows
from tern.index.databases.postgres.server import Server
from tern.index.databases.postgres.tables import Tables
from tern.index.databases.record import CollectionRecord
from tern.index.items import Entries
from tern.runtime.threads import one_torch_thread

log = logging.getLogger(__name__)

_NUMBERS_PER_TRANSACTION = 1 << 24  # of vectors and regions: about a second of work, which a kill would lose
_LOCK_SECONDS = 2  # more than the one second after which an autovacuum gives way


class PostgresWriter:
    """A `CollectionWriter`. Its COPY stays open after a batch, so the server works while the caller reads the next."""

    def __init__(self, url: str, name: str) -> None:
        self.name = name
        self._tables = Tables(name)
        self._server = Server(url)
        self._connection = self._server.connect()
        # COPY takes the dumper that was registered last for a type. For bytea, that is a slow one in Python.
        self._connection.adapters.register_dumper(bytes, BytesBinaryDumper)
        self._record: CollectionRecord | None = None  # as it is in the database
        self._transaction = ExitStack()
        self._copy: psycopg.Copy | None = None
        self._copied_numbers = 0

    def read_record(self) -> CollectionRecord | None:
        """Waits for any other upload to this collection. The lock is the connection's, so a kill frees it."""
        key = [text_key(f"tern {self.name}")]
        with self._explaining_errors():
            # Limits that a role has for its queries would end the wait, or the building of an index.
            self._connection.execute("SET statement_timeout = 0; SET lock_timeout = 0")
            if self._connection.execute("SELECT pg_try_advisory_lock($1::int8)", key).fetchone() != (True,):
                log.warning("Another upload to the collection %s is running. Waiting for it to end.", self.name)
                self._connection.execute("SELECT pg_advisory_lock($1::int8)", key)
            self._record = self._tables.read_record(self._connection)
        return self._record

    def digests(self) -> Iterator[Sequence[tuple[str, bytes]]]:
        return self._tables.pages(self._fetch, ("id", "tern_digest"))

    def prepare(self, record: CollectionRecord) -> None:
        check_width(record.width)
        with self._explaining_errors():
            set_up_pgvector(self._connection, self._server.url)
            self._save(record)

    def write(self, entries: Entries, digests: Sequence[bytes], replaced_ids: Sequence[str]) -> None:
        with one_torch_thread():  # the server may need the other cores
            rows = to_rows(entries, digests, self._fields)
        if replaced_ids or self._copied_numbers >= _NUMBERS_PER_TRANSACTION:
            self._commit()
        with self._explaining_errors():
            self._copy = self._copy or self._start_copy(replaced_ids)
            for row in rows:
                self._copy.write_row(row)
        encoding = entries.encoding
        self._copied_numbers += encoding.vectors.numel() + (encoding.tokens.values.numel() if encoding.tokens else 0)

    def remove(self, ids: Sequence[str]) -> None:
        self._commit()
        with self._explaining_errors():
            self._delete(ids)

    def finish(self, record: CollectionRecord) -> None:
        self._commit()
        with self._explaining_errors():
            build_indexes(self._connection, self._tables, record)
            self._save(record)

    def close(self) -> None:
        """A transaction is still open only after an error or Ctrl-C, and is rolled back."""
        with closing(self._connection), suppress(psycopg.Rollback, psycopg.Error), self._transaction:
            raise psycopg.Rollback

    @property
    def _fields(self) -> list[FieldColumns]:
        return list(field_columns(self._record).values()) if self._record else []

    def _start_copy(self, replaced_ids: Sequence[str]) -> psycopg.Copy:
        """The old rows go in the same transaction, so a search finds either them or the new ones."""
        types = COPY_TYPES | {name: sql_type for field in self._fields for name, sql_type in field.types.items()}
        columns = SQL(", ").join(map(Identifier, types))
        statement = SQL("COPY {} ({}) FROM STDIN (FORMAT binary)").format(self._tables.images, columns)
        self._transaction.enter_context(self._connection.transaction())
        # Rows that a crash loses are sent again by the next upload. Saving the record waits for all of them.
        self._connection.execute("SET LOCAL synchronous_commit = off")
        if replaced_ids:
            self._delete(replaced_ids)
        copy = self._transaction.enter_context(self._connection.cursor().copy(statement))
        copy.set_types(list(types.values()))
        return copy

    def _commit(self) -> None:
        self._copy = None
        self._copied_numbers = 0
        with self._explaining_errors():
            self._transaction.close()

    def _fetch(self, query: Composed, parameters: Sequence[Any]) -> list[tuple[Any, ...]]:
        self._commit()
        with self._explaining_errors():
            return self._connection.execute(query, parameters, binary=True).fetchall()

    def _delete(self, ids: Sequence[str]) -> None:
        self._connection.execute(SQL("DELETE FROM {} WHERE id = ANY($1)").format(self._tables.images), [list(ids)])

    def _save(self, record: CollectionRecord) -> None:
        """A change of columns waits for every reader, and searches queue behind it. So it waits in short turns."""
        for attempt in itertools.count():
            with suppress(psycopg.errors.LockNotAvailable), self._connection.transaction():
                self._connection.execute("SELECT set_config('lock_timeout', $1, true)", [f"{_LOCK_SECONDS}s"])
                self._tables.save_record(self._connection, self._record, record)
                self._record = record
                return
            if attempt == 0:
                log.warning("Waiting for another session's transaction on the table %s, such as a backup.", self.name)
            time.sleep(5 * _LOCK_SECONDS)

    def _explaining_errors(self) -> AbstractContextManager[None]:
        return self._server.explaining_errors(self._connection, "When that is mended, run this again: it continues.")
