"""Connects to a PostgreSQL server, and turns the client's errors into clear ones that never hold a password."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tern.errors import TernError
from tern.index.databases.errors import DatabaseDown, DatabaseError

T = TypeVar("T")
Connection = psycopg.Connection[tuple[Any, ...]]

_MAX_CONNECTIONS = 8  # of one process. Further threads wait
_CONNECT_SECONDS = 5
# A host that has gone silent is noticed within a minute, where the system's defaults take two hours.
_DEFAULTS = {"keepalives_idle": 30, "keepalives_interval": 10, "keepalives_count": 3, "tcp_user_timeout": 60_000}
_UNREADABLE_URL = (
    "Cannot read PostgreSQL's URL, which is not shown since it may hold a password. Write it as "
    "postgresql://USER@HOST:PORT/DATABASE. Put a password into PGPASSWORD, or percent-encode it, as %40 for @."
)


class Server:
    """One database on a server. Making it does not connect."""

    def __init__(self, url: str) -> None:
        given = _parse_url(url)
        port = f":{given['port']}" if "port" in given else ""
        self.url = f"postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}"  # fit to be printed
        timeout = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", _CONNECT_SECONDS)}
        settings = _DEFAULTS | timeout | given | {"client_encoding": "UTF8", "fallback_application_name": "tern"}
        self._conninfo = make_conninfo("", **settings)

    def connect(self) -> Connection:
        """Parameters are $1, $2 and so on, so that a % in a column's name means nothing.

        No statement is prepared, since the best plan for a filter depends on its values.
        """
        try:
            return psycopg.connect(
                self._conninfo, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor
            )
        except psycopg.Error as error:
            cause = _first_line(error)
            timed_out = isinstance(error, psycopg.errors.ConnectionTimeout)
        if not timed_out and psycopg.pq.PGconn.ping(self._conninfo.encode()) == psycopg.pq.Ping.OK:
            raise DatabaseError(f"PostgreSQL at {self.url} refused ({cause}). Check the user, password and database.")
        raise DatabaseDown(f"PostgreSQL at {self.url} does not answer ({cause}). Check the URL and the server.")

    @contextmanager
    def explaining_errors(self, connection: Connection, remedy: str = "") -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            cause = _first_line(error)
            if connection.closed:
                raise DatabaseDown(f"PostgreSQL at {self.url} stopped answering ({cause}). {remedy}".strip()) from error
            raise DatabaseError(f"PostgreSQL at {self.url} refused ({cause}). {remedy}".strip()) from error


class ConnectionPool:
    """Lends connections to threads that only read.

    psycopg's own pool connects in the background: a caller waits out its timeout, and never learns what went wrong.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        self._idle: list[Connection] = []
        self._lock = threading.Lock()
        self._places = threading.Semaphore(_MAX_CONNECTIONS)

    def run(self, read: Callable[[Connection], T]) -> T:
        with self._places:
            with self._lock:
                connection = self._idle.pop() if self._idle else None
            if connection is not None:
                try:
                    return self._run_on(connection, read)
                except DatabaseDown:  # the server may have restarted while the connections lay idle
                    self.close()
            return self._run_on(self._server.connect(), read)

    def close(self) -> None:
        """Close the idle connections. A later call opens another."""
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _run_on(self, connection: Connection, read: Callable[[Connection], T]) -> T:
        try:
            with self._server.explaining_errors(connection):
                return read(connection)
        finally:
            if connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE:
                with self._lock:
                    self._idle.append(connection)
            else:
                connection.close()


def _parse_url(url: str) -> dict[str, Any]:
    """Refuses a URL in which libpq would take part of a password for a host or a database, which errors name."""
    before_query, _, query = url.partition("://")[2].partition("?")
    authority, slash, path = before_query.partition("/")
    if authority.count("@") > 1 or "@" in path or ("@" in query and not slash):
        raise TernError(_UNREADABLE_URL)
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        raise TernError(_UNREADABLE_URL) from None  # libpq's message quotes the URL
    has_stray_parameter = any("=" in str(given.get(key, "")) for key in ("host", "dbname", "user"))
    if has_stray_parameter or not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
        raise TernError(_UNREADABLE_URL)
    return given


def _first_line(error: psycopg.Error) -> str:
    return error.diag.message_primary or str(error).partition("\n")[0]
