"""Picks the database by its URL. A database's modules are imported only here, since its client is an extra."""

from tern.errors import TernError
from tern.index.databases.base import DatabaseCollection
from tern.index.databases.writer import CollectionWriter


def database_of(url: str) -> str:
    """postgres or qdrant."""
    if url.startswith(("postgresql://", "postgres://")):
        return "postgres"
    if url.startswith(("http://", "https://")):
        return "qdrant"
    # It is not quoted: in a form that tern does not know, any part may be a password.
    raise TernError("That is no database's URL. Give postgresql://HOST/DATABASE, or http://HOST:6333 for Qdrant.")


def open_collection(url: str, name: str) -> DatabaseCollection:
    if database_of(url) == "postgres":
        from tern.index.databases.postgres.collection import PostgresCollection

        return PostgresCollection(url, name)
    from tern.index.databases.qdrant.collection import QdrantCollection

    return QdrantCollection(url, name)


def open_writer(url: str, name: str) -> CollectionWriter:
    if database_of(url) == "postgres":
        from tern.index.databases.postgres.writer import PostgresWriter

        return PostgresWriter(url, name)
    from tern.index.databases.qdrant.writer import QdrantWriter

    return QdrantWriter(url, name)
