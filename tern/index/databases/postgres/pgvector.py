"""Checks that a database can hold a collection, and creates the extension pgvector where it lacks only that."""

import re

from psycopg import errors

from tern.errors import TernError
from tern.index.databases.errors import DatabaseError
from tern.index.databases.postgres.server import Connection

_OLDEST_VERSION = (0, 8)  # the first whose index scan goes on until enough rows pass a filter
_MAX_WIDTH = 4000  # of the halfvecs in an HNSW index


def check_width(width: int) -> None:
    if width > _MAX_WIDTH:
        raise TernError(
            f"The vectors have {width:,} dimensions, and pgvector indexes at most {_MAX_WIDTH:,}. "
            "Encode them again with fewer `dimensions`, or upload them to Qdrant."
        )


def set_up_pgvector(connection: Connection, url: str) -> None:
    """`url` is for messages."""
    encoding = connection.info.parameter_status("server_encoding")
    if encoding != "UTF8":
        raise DatabaseError(f"The database at {url} keeps text as {encoding}. Use one made with ENCODING 'UTF8'.")
    versions = connection.execute(
        "SELECT installed_version, default_version FROM pg_available_extensions WHERE name = 'vector'"
    ).fetchone()
    if versions is None:
        raise DatabaseError(f"The server at {url} lacks the extension pgvector. Install pgvector 0.8 or later there.")
    installed, available = versions
    if _is_too_old(installed or available):
        remedy = "Install a later one on the server, and run" if _is_too_old(available) else "Run"
        raise DatabaseError(
            f"The database at {url} has pgvector {installed or available}, and tern needs 0.8 or later. "
            f"{remedy} ALTER EXTENSION vector UPDATE wherever it is in use."
        )
    if installed is None:
        _create_extension(connection, url)
    if connection.execute("SELECT to_regtype('halfvec') IS NULL").fetchone() == (True,):
        raise DatabaseError(f"At {url}, pgvector's schema is not on this user's search_path. Add it with ALTER ROLE.")


def _is_too_old(version: str) -> bool:
    """
    >>> _is_too_old("0.7.4"), _is_too_old("0.8.0"), _is_too_old("0.10.1")
    (True, False, False)
    """
    return tuple(map(int, re.findall(r"\d+", version))) < _OLDEST_VERSION


def _create_extension(connection: Connection, url: str) -> None:
    try:
        connection.execute("CREATE EXTENSION IF NOT EXISTS vector")
    except errors.InsufficientPrivilege:
        raise DatabaseError(
            f"This user may not create the extension pgvector at {url}. "
            "Have a superuser run CREATE EXTENSION vector in that database."
        ) from None
    except errors.UniqueViolation:
        pass  # an upload to another collection has just created it
