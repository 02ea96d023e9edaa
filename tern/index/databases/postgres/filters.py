"""Writes a search's conditions as SQL, which holds for exactly the rows whose items they accept."""

from collections.abc import Mapping, Sequence
from typing import Any

from psycopg.sql import SQL, Composable, Identifier

from tern.index.conditions import Condition, FieldCondition, IdCondition
from tern.index.databases.errors import NotInDatabase
from tern.index.databases.moments import first_moment_from
from tern.index.databases.postgres.columns import UNSTORABLE, FieldColumns, storable_text, text_key
from tern.index.fields import SortKey


class Where:
    """A WHERE clause, as `sql`, with the `parameters` that it numbers from $1."""

    def __init__(self, conditions: Sequence[Condition], fields: Mapping[str, FieldColumns]) -> None:
        self.parameters: list[Any] = []
        clauses = [self._clause(condition, fields) for condition in conditions]
        self.sql = SQL(" AND ").join(clauses or [SQL("true")])

    def _clause(self, condition: Condition, fields: Mapping[str, FieldColumns]) -> Composable:
        if isinstance(condition, IdCondition):
            return self._has_any_of("id", storable_ids(condition.ids), "text", is_list=False)
        field = fields.get(condition.field)
        matches = SQL("false") if field is None or not condition.values else self._matches(condition, field)
        # A missing field gives NULL, and passes `!=`.
        return SQL("({}) IS NOT TRUE" if condition.operator == "!=" else "({})").format(matches)

    def _matches(self, condition: FieldCondition, field: FieldColumns) -> Composable:
        """Whether the field has a value that the condition names, be it to accept or to reject it."""
        values = condition.values
        if condition.kind == "date":
            return SQL(" OR ").join(self._between(field, low, high) for low, high in condition.key_ranges())
        if condition.operator not in ("=", "!="):
            return self._compares(field, condition.operator, values[0])
        if condition.kind != "text":
            convert = float if field.kind == "number" else bool
            return self._has_any_of(field.name, list(map(convert, values)), field.value_type, field.is_list)
        texts = list(map(str, values))
        has_key = self._has_any_of(str(field.key_name), list(map(text_key, texts)), "int8", field.is_list)
        if condition.ignore_case or field.kind == "date":
            return has_key
        has_text = self._has_any_of(field.name, list(map(storable_text, texts)), "text", field.is_list)
        return SQL("{} AND {}").format(has_key, has_text)

    def _has_any_of(self, column: str, values: list[Any], sql_type: str, is_list: bool) -> Composable:
        array = self._parameter(values, f"{sql_type}[]")
        return SQL("{} && {}" if is_list else "{} = ANY({})").format(Identifier(column), array)

    def _compares(self, field: FieldColumns, operator: str, value: Any) -> Composable:
        if field.kind == "text" and UNSTORABLE.search(value):
            raise NotInDatabase(f"PostgreSQL cannot compare {field.field} by {operator} with {value!a:.80}.")
        bound = self._parameter(bool(value) if field.kind == "boolean" else value, field.value_type)
        by_bytes = SQL(' COLLATE "C"' if field.kind == "text" else "")
        return _for_any_value(field, SQL("{} {} {}{}").format(_value(field), SQL(operator), bound, by_bytes))

    def _between(self, field: FieldColumns, low: SortKey, high: SortKey) -> Composable:
        """For dates, whose range is one of ISO texts."""
        start, end = first_moment_from(low), first_moment_from(high)
        if start is None:
            return SQL("false")
        test = SQL("{} >= {}").format(_value(field), self._parameter(start, "timestamp"))
        if end is not None:
            test += SQL(" AND {} < {}").format(_value(field), self._parameter(end, "timestamp"))
        return _for_any_value(field, test)

    def _parameter(self, value: Any, sql_type: str) -> Composable:
        self.parameters.append(value)
        return SQL(f"${len(self.parameters)}::{sql_type}")


def storable_ids(ids: Sequence[str] | frozenset[str]) -> list[str]:
    """No row has any of the others, and the client refuses to send them."""
    return [image_id for image_id in ids if not UNSTORABLE.search(image_id)]


def _value(field: FieldColumns) -> Identifier:
    return Identifier("tern_value" if field.is_list else field.name)


def _for_any_value(field: FieldColumns, test: Composable) -> Composable:
    if not field.is_list:
        return test
    return SQL("EXISTS (SELECT FROM unnest({}) AS tern_value WHERE {})").format(Identifier(field.name), test)
