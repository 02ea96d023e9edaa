"""A collection in PostgreSQL with pgvector. docs/databases.md describes its tables."""

from importlib.util import find_spec

from tern.errors import TernError

if find_spec("psycopg") is None:
    raise TernError("PostgreSQL needs its client: pip install 'tern-retrieval[postgres]'.")
