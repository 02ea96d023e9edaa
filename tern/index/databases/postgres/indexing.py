"""Builds those indexes of a collection's table that it lacks: of the fields, and pgvector's HNSW graph."""

import logging

from psycopg import errors
from psycopg.sql import SQL, Identifier, Literal

from tern.index.databases.postgres.columns import field_columns
from tern.index.databases.postgres.server import Connection
from tern.index.databases.postgres.tables import Tables
from tern.index.databases.record import CollectionRecord
from tern.runtime.progress import working

log = logging.getLogger(__name__)

# HNSW's m and ef_construction. `benchmarks/postgres.py` measures the recall that follows from them.
NEIGHBOURS = 16
BUILD_BREADTH = 64
_GRAPH_BYTES_PER_NEIGHBOUR = 64  # while the graph is built, besides the vector itself

_INDEXED_COLUMNS = """
    SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[0]
    WHERE indrelid = to_regclass(quote_ident($1)) AND indisvalid AND (indpred IS NULL OR attname = 'tern_alias')
"""
# A graph that outgrows maintenance_work_mem is finished on disk, many times more slowly, and the default is 64 MB.
# The server's memory is unknown, but effective_cache_size is meant to be about half of it or more.
_RAISE_MEMORY = """
    SELECT set_config('maintenance_work_mem', greatest(
        pg_size_bytes(current_setting('maintenance_work_mem')),
        least($1::int8, pg_size_bytes(current_setting('effective_cache_size')) / 4)
    ) / 1024 || 'kB', false)
"""


def build_indexes(connection: Connection, tables: Tables, record: CollectionRecord) -> None:
    """Searches can go on meanwhile. An index that a user has put in the place of one of these stays."""
    indexed = {name for (name,) in connection.execute(_INDEXED_COLUMNS, [tables.name])}
    with working("Building PostgreSQL's indexes"):
        for field in field_columns(record).values():
            if field.indexed_name not in indexed:
                method = SQL("gin" if field.is_list else "btree")
                create = SQL("CREATE INDEX ON {} USING {} ({})")
                connection.execute(create.format(tables.images, method, Identifier(field.indexed_name)))
        if "tern_alias" not in indexed:
            connection.execute(
                SQL("CREATE INDEX ON {} (tern_alias) WHERE tern_alias IS NOT NULL").format(tables.images)
            )
        if "vector" not in indexed:
            _build_graph(connection, tables, record)
        connection.execute(SQL("ANALYZE {}").format(tables.images))


def _build_graph(connection: Connection, tables: Tables, record: CollectionRecord) -> None:
    graph_bytes = record.count * (2 * record.width + NEIGHBOURS * _GRAPH_BYTES_PER_NEIGHBOUR)
    connection.execute(_RAISE_MEMORY, [graph_bytes])

    def warn_if_on_disk(notice: errors.Diagnostic) -> None:
        if "maintenance_work_mem" in (notice.message_primary or ""):
            log.warning(
                "PostgreSQL builds the rest of the graph on disk, which is much slower. If the server has the memory, "
                "stop this, set its maintenance_work_mem to %d MB, and run this again.",
                (graph_bytes >> 20) + 1,
            )

    connection.add_notice_handler(warn_if_on_disk)
    create = SQL("CREATE INDEX ON {} USING hnsw (vector halfvec_ip_ops) WITH (m = {}, ef_construction = {})")
    statement = create.format(tables.images, Literal(NEIGHBOURS), Literal(BUILD_BREADTH))
    try:
        connection.execute(statement)
    except errors.DiskFull as error:
        # Parallel workers share the graph through /dev/shm, of which a Docker container has 64 MB by default.
        if "shared memory" not in str(error):
            raise
        log.warning("The server's /dev/shm is too small for the graph, so one process builds it.")
        connection.execute("SET max_parallel_maintenance_workers = 0")
        connection.execute(statement)
