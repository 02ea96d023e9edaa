"""Picks the database by its URL."""

from tern.errors import TernError
from tern.index.databases.base import DatabaseCollection
from tern.io.urls import printable_url


def open_collection(url: str, name: str) -> DatabaseCollection:
    """A database's module is imported only here, since its client is an extra."""
    if url.startswith(("postgresql://", "postgres://")):
        from tern.index.databases.postgres.collection import PostgresCollection

        return PostgresCollection(url, name)
    if url.startswith(("http://", "https://")):
        from tern.index.databases.qdrant.collection import QdrantCollection

        return QdrantCollection(url, name)
    raise TernError(
        f"{printable_url(url)} is no database's URL. Give postgresql://HOST/DATABASE, or http://HOST:6333 for Qdrant."
    )
