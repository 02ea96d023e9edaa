"""A collection in Qdrant. docs/databases.md describes its points."""

from tern.errors import TernError

try:
    import qdrant_client  # noqa: F401
except ImportError as error:
    raise TernError("Qdrant needs its client: pip install 'tern-retrieval[qdrant]'.") from error
