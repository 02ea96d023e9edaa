"""A collection's two tables: one with a row for each image, and one with its record."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from psycopg import errors
from psycopg.sql import SQL, Composed, Identifier, Literal

from tern.errors import TernError
from tern.index.databases.errors import DatabaseError
from tern.index.databases.postgres.columns import MAX_NAME_BYTES, field_columns, is_valid_name
from tern.index.databases.postgres.server import Connection
from tern.index.databases.record import CollectionRecord

# Runs a query with its parameters, and returns all rows.
Fetch = Callable[[Composed, Sequence[Any]], list[tuple[Any, ...]]]

_RECORD_SUFFIX = "_tern"
_ROWS_PER_PAGE = 10_000

# The high `toast_tuple_target` keeps a vector within its row, where an exact search reads it quickly.
_CREATE = SQL("""
    CREATE TABLE {images} (
        id text COLLATE "C" PRIMARY KEY,
        file text,
        vector halfvec({width}) NOT NULL,
        tern_regions bytea,
        tern_boxes bytea,
        tern_item json NOT NULL,
        tern_alias text,
        tern_digest bytea NOT NULL
    ) WITH (toast_tuple_target = 8160);
    ALTER TABLE {images} ALTER tern_regions SET STORAGE EXTERNAL;
    CREATE TABLE IF NOT EXISTS {record} (collection regclass PRIMARY KEY, tern_record json NOT NULL);
    DELETE FROM {record}
""")


class Tables:
    """The record has a table of its own, since it quotes field values and every role may read a table's comment.

    It refers to the images' table itself, not to its name. So another table under that name is not taken for ours.
    """

    def __init__(self, name: str) -> None:
        if not name or not is_valid_name(name + _RECORD_SUFFIX):
            most_bytes = MAX_NAME_BYTES - len(_RECORD_SUFFIX)
            raise TernError(f"In PostgreSQL, `collection` is a name of 1 to {most_bytes} bytes; got {name!r:.100}.")
        self.name = name
        self.images = Identifier(name)
        self.record = Identifier(name + _RECORD_SUFFIX)

    def read_record(self, connection: Connection) -> CollectionRecord | None:
        """None if there is no such collection. Refuses a table that tern did not make."""
        query = SQL("SELECT tern_record FROM {} WHERE collection = to_regclass(quote_ident($1))").format(self.record)
        try:
            row = connection.execute(query, [self.name]).fetchone()
        except errors.UndefinedTable:
            row = None
        except (errors.UndefinedColumn, errors.UndefinedFunction, errors.WrongObjectType):
            raise _not_ours(self.name + _RECORD_SUFFIX) from None
        if row is not None:
            return CollectionRecord.from_json(row[0], self.name)
        if connection.execute("SELECT to_regclass(quote_ident($1)) IS NULL", [self.name]).fetchone() == (True,):
            return None
        raise _not_ours(self.name)

    def save_record(self, connection: Connection, earlier: CollectionRecord | None, record: CollectionRecord) -> None:
        """Also makes the tables, or gives them the columns of the record's fields. Call it in a transaction."""
        old_fields = set(field_columns(earlier).values()) if earlier else set()
        new_fields = list(field_columns(record).values())
        changes = [
            SQL("DROP COLUMN {}").format(Identifier(name))
            for field in old_fields.difference(new_fields)
            for name in field.types
        ]
        changes += [
            SQL("ADD COLUMN {} {}").format(Identifier(name), SQL(sql_type))
            for field in new_fields
            if field not in old_fields
            for name, sql_type in field.types.items()
        ]
        save = SQL("""
            INSERT INTO {} VALUES (to_regclass(quote_ident($1)), $2)
            ON CONFLICT (collection) DO UPDATE SET tern_record = excluded.tern_record
        """)
        if earlier is None:
            connection.execute(_CREATE.format(images=self.images, record=self.record, width=Literal(record.width)))
        if changes:
            connection.execute(SQL("ALTER TABLE {} {}").format(self.images, SQL(", ").join(changes)))
        connection.execute(save.format(self.record), [self.name, json.dumps(record.as_json())])

    def select(self, columns: Sequence[str]) -> Composed:
        return SQL("SELECT {} FROM {} ").format(SQL(", ").join(map(Identifier, columns)), self.images)

    def pages(self, fetch: Fetch, columns: Sequence[str]) -> Iterator[list[tuple[Any, ...]]]:
        """All rows in the order of their ids, which must be the first column. No transaction spans two pages."""
        select = self.select(columns)
        rows = fetch(select + SQL("ORDER BY id LIMIT $1"), [_ROWS_PER_PAGE])
        while rows:
            yield rows
            rows = fetch(select + SQL("WHERE id > $1 ORDER BY id LIMIT $2"), [rows[-1][0], _ROWS_PER_PAGE])


def _not_ours(table: str) -> DatabaseError:
    return DatabaseError(f"The table {table} exists, and tern did not make it. Choose another `collection`.")
