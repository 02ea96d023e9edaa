"""Uploads to a collection in PostgreSQL, by binary COPY."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from typing import Any

import psycopg
from psycopg.sql import SQL, Composed, Identifier

from tern.index.databases.postgres.columns import field_columns, text_key
from tern.index.databases.postgres.indexing import build_indexes
from tern.index.databases.postgres.pgvector import check_width, set_up_pgvector
from tern.index.databases.postgres.rows import COPY_TYPES, to_rows
from tern.index.databases.postgres.server import Server
from tern.index.databases.postgres.tables import Tables
from tern.index.databases.record import CollectionRecord
from tern.index.items import Entries

log = logging.getLogger(__name__)


class PostgresWriter:
    """A `CollectionWriter`. Each batch is one transaction, which a thread sends while the caller prepares the next."""

    def __init__(self, url: str, name: str) -> None:
        self.name = name
        self._tables = Tables(name)
        self._server = Server(url)
        self._connection = self._server.connect()
        self._record: CollectionRecord | None = None  # as it is in the database
        self._sender = ThreadPoolExecutor(1)
        self._sending: Future[None] | None = None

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
        assert self._record is not None
        fields = list(field_columns(self._record).values())
        types = COPY_TYPES | {name: sql_type for field in fields for name, sql_type in field.types.items()}
        rows = to_rows(entries, digests, fields)
        self._wait_until_sent()
        self._sending = self._sender.submit(self._send, rows, types, replaced_ids)

    def remove(self, ids: Sequence[str]) -> None:
        self._wait_until_sent()
        with self._explaining_errors():
            self._delete(ids)

    def finish(self, record: CollectionRecord) -> None:
        self._wait_until_sent()
        with self._explaining_errors():
            build_indexes(self._connection, self._tables, record)
            self._save(record)

    def close(self) -> None:
        if self._sending is not None and not self._sending.done():  # after an error, or Ctrl-C
            with suppress(psycopg.Error):
                self._connection.cancel_safe(timeout=5)
        self._sender.shutdown()
        self._connection.close()

    def _send(self, rows: Sequence[tuple[Any, ...]], types: dict[str, str], replaced_ids: Sequence[str]) -> None:
        columns = SQL(", ").join(map(Identifier, types))
        statement = SQL("COPY {} ({}) FROM STDIN (FORMAT binary)").format(self._tables.images, columns)
        with self._explaining_errors(), self._connection.transaction():
            # A batch that a crash loses is sent again by the next upload. Saving the record waits for all of them.
            self._connection.execute("SET LOCAL synchronous_commit = off")
            if replaced_ids:
                self._delete(replaced_ids)
            with self._connection.cursor().copy(statement) as copy:
                copy.set_types(list(types.values()))
                for row in rows:
                    copy.write_row(row)

    def _wait_until_sent(self) -> None:
        if self._sending is not None:
            self._sending.result()

    def _fetch(self, query: Composed, parameters: Sequence[Any]) -> list[tuple[Any, ...]]:
        self._wait_until_sent()
        with self._explaining_errors():
            return self._connection.execute(query, parameters, binary=True).fetchall()

    def _delete(self, ids: Sequence[str]) -> None:
        self._connection.execute(SQL("DELETE FROM {} WHERE id = ANY($1)").format(self._tables.images), [list(ids)])

    def _save(self, record: CollectionRecord) -> None:
        self._tables.save_record(self._connection, self._record, record)
        self._record = record

    def _explaining_errors(self) -> AbstractContextManager[None]:
        return self._server.explaining_errors(self._connection, "When that is mended, run this again: it continues.")
