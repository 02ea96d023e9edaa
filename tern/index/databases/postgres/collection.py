"""Searches a collection in PostgreSQL."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from psycopg.sql import SQL, Composed

from tern.index.candidates import CandidateQuery
from tern.index.conditions import Condition
from tern.index.databases.errors import DatabaseError
from tern.index.databases.postgres.columns import field_columns
from tern.index.databases.postgres.filters import Where, storable_ids
from tern.index.databases.postgres.rows import ITEM_COLUMNS, to_encoding, to_item
from tern.index.databases.postgres.server import Connection, ConnectionPool, Server
from tern.index.databases.postgres.tables import Tables
from tern.index.databases.record import CollectionRecord
from tern.index.items import Entries, Item

EXACT_ROWS = 30_000  # up to here, scoring every row that passes costs about as much as a search of the graph
# Texts lie far from the images in the space, so they need a far wider search than pgvector's default of 40.
EF_SEARCH = 600
FEWEST_COLLECTED = 200  # of the rows that pass. A filter thus widens the search, the more the fewer it keeps
_MAX_EF_SEARCH = 1000  # pgvector's limit. Beyond it, the scan goes on in further rounds
_SCANNED_PER_PASSING_ROW = 400  # where a search of the graph gives up
_SPARE_ROWS = 10  # since the query is rounded to 16 bits, until these are ranked again

# All are set for one query only, so a pooler such as PgBouncer may stand in between.
# A user's own timeout stays, and so does a higher ef_search.
_SETTINGS = """
    SELECT set_config('statement_timeout', coalesce(nullif(current_setting('statement_timeout'), '0'), '30s'), true),
        set_config('jit', 'off', true),
        set_config('hnsw.ef_search',
            greatest($1::int, nullif(current_setting('hnsw.ef_search', true), '')::int)::text, true),
        set_config('hnsw.max_scan_tuples', $2, true),
        set_config('hnsw.scan_mem_multiplier', '8', true),
        set_config('hnsw.iterative_scan', 'relaxed_order', true)
"""
_COUNT_UP_TO = SQL("SELECT count(*) FROM (SELECT FROM {table} WHERE {where} LIMIT {most}) AS passing")
_BEST_IDS = SQL("""
    SELECT id, count(*) OVER () FROM (
        SELECT id, vector FROM {table} WHERE {where} ORDER BY {distance} LIMIT {breadth}
    ) AS nearest ORDER BY vector::vector <#> {query}::vector, id LIMIT {count}
""")


class PostgresCollection:
    """A `DatabaseCollection`."""

    def __init__(self, url: str, name: str) -> None:
        server = Server(url)
        self.url = server.url
        self.name = name
        self._tables = Tables(name)
        self._pool = ConnectionPool(server)
        self._last_record: CollectionRecord | None = None

    def read_record(self) -> CollectionRecord:
        record = self._pool.run(self._tables.read_record)
        if record is None:
            raise DatabaseError(f"There is no collection {self.name} at {self.url}. Check `collection`, or upload it.")
        self._last_record = record
        return record

    def best_ids(self, query: CandidateQuery, count: int, conditions: Sequence[Condition]) -> Sequence[str]:
        """Exact where few rows pass. Otherwise from the graph, unless that gives up, as where they lie far away."""
        where = Where(conditions, field_columns(self._record))
        breadth = max(FEWEST_COLLECTED, 4 * count)
        most_exact = max(EXACT_ROWS, breadth)
        passing = self._count_up_to(where, most_exact + 1) if conditions else self._record.count
        if passing > most_exact:
            ids, collected = self._nearest(query.vector, count, where, breadth, is_exact=False)
            if collected == breadth:
                return ids
        ids, _ = self._nearest(query.vector, count, where, count + _SPARE_ROWS, is_exact=True)
        return ids

    def entries(self, ids: Sequence[str], *, with_tokens: bool) -> Entries | None:
        record = self._record
        has_regions = with_tokens and record.region_width is not None
        columns = [*ITEM_COLUMNS, "vector", *(("tern_regions", "tern_boxes") if has_regions else ())]
        rows = self._fetch(self._tables.select(columns) + SQL("WHERE id = ANY($1)"), [storable_ids(ids)])
        if not rows:
            return None
        values = dict(zip(columns, zip(*rows, strict=True), strict=True))
        boxes = values.get("tern_boxes", ())
        encoding = to_encoding(
            values["vector"], values.get("tern_regions", ()), boxes if all(boxes) else (), record.region_width
        )
        return Entries([to_item(*row[: len(ITEM_COLUMNS)]) for row in rows], encoding)

    def items(self) -> Iterator[Item]:
        for rows in self._tables.pages(self._fetch, ITEM_COLUMNS):
            yield from (to_item(*row) for row in rows)

    def id_of_alias(self, alias: str) -> str | None:
        rows = self._fetch(self._tables.select(["id"]) + SQL("WHERE tern_alias = ANY($1)"), [storable_ids([alias])])
        return rows[0][0] if rows else None

    def close(self) -> None:
        self._pool.close()

    @property
    def _record(self) -> CollectionRecord:
        return self._last_record or self.read_record()

    def _count_up_to(self, where: Where, most: int) -> int:
        query = _COUNT_UP_TO.format(table=self._tables.images, where=where.sql, most=most)
        return self._fetch(query, where.parameters)[0][0]

    def _nearest(
        self, vector: np.ndarray, count: int, where: Where, breadth: int, *, is_exact: bool
    ) -> tuple[list[str], int]:
        """The ids of the `count` best among at most `breadth` rows, and how many rows those were."""
        parameter = SQL(f"${len(where.parameters) + 1}::text")
        # The graph serves only the plain distance, so adding 0 keeps the planner from using it.
        distance = SQL("(vector <#> {}::halfvec) + 0" if is_exact else "vector <#> {}::halfvec").format(parameter)
        query = _BEST_IDS.format(
            table=self._tables.images, where=where.sql, distance=distance, breadth=breadth, query=parameter, count=count
        )
        # A query of several parts may have any length, and 16 bits hold only a narrow range.
        direction = vector / (np.abs(vector).max() or 1)
        rows = self._fetch(query, [*where.parameters, str(direction.tolist())], breadth)
        return [image_id for image_id, _ in rows], (rows[0][1] if rows else 0)

    def _fetch(self, query: Composed, parameters: Sequence[Any], breadth: int = 1) -> list[tuple[Any, ...]]:
        settings = [
            str(min(max(EF_SEARCH, breadth), _MAX_EF_SEARCH)),
            str(min(breadth * _SCANNED_PER_PASSING_ROW, 2**31 - 1)),
        ]

        def read(connection: Connection) -> list[tuple[Any, ...]]:
            with connection.pipeline():  # one round trip, and one transaction
                connection.execute(_SETTINGS, settings)
                cursor = connection.execute(query, parameters, binary=True)
            return cursor.fetchall()

        return self._pool.run(read)
