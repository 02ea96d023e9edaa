"""The columns that hold a field, and its values as PostgreSQL keeps them."""

import hashlib
import re
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from tern.index.databases.record import CollectionRecord
from tern.index.fields import fold_case

MAX_NAME_BYTES = 63  # PostgreSQL cuts a longer name without an error
UNSTORABLE = re.compile("[\0\ud800-\udfff]")  # characters that PostgreSQL's text cannot hold

_SQL_TYPES = {"text": "text", "number": "float8", "date": "timestamp", "boolean": "bool"}
# tern's own columns, and those that every table has.
_TAKEN_NAMES = ("id", "file", "vector", "tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")


@dataclass(frozen=True)
class FieldColumns:
    """A field has a column of its values. One of texts or dates has a second, of their `text_key`s.

    A key is equal where tern's texts are equal but for letter case, whatever the server's version and locale. It also
    fits an index, as a long text does not, and tells apart two ways to write one time.
    """

    field: str
    kind: str
    is_list: bool

    @cached_property
    def name(self) -> str:
        """The field's own, where a column can have it.

        >>> [FieldColumns(name, "text", False).name for name in ("Price (%)", "id")]
        ['Price (%)', 'tern_field_id_ee19384b32f2fdd9']
        """
        is_taken = self.field in _TAKEN_NAMES or self.field.startswith("tern_")
        if is_taken or not is_valid_name(self.field):
            return self._made_up_name("field")
        return self.field

    @cached_property
    def key_name(self) -> str | None:
        return self._made_up_name("key") if self.kind in ("text", "date") else None

    @property
    def value_type(self) -> str:
        return _SQL_TYPES[self.kind]

    @property
    def types(self) -> dict[str, str]:
        """The SQL type of each of the columns, by name."""
        brackets = "[]" if self.is_list else ""
        key_column = {self.key_name: f"int8{brackets}"} if self.key_name else {}
        return {self.name: self.value_type + brackets} | key_column

    @property
    def indexed_name(self) -> str:
        """The column by which a filter finds rows."""
        return str(self.key_name) if self.kind == "text" else self.name

    def _made_up_name(self, role: str) -> str:
        """It depends on the field's name alone, so other fields can come and go."""
        readable = re.sub(r"[^a-z0-9]+", "_", self.field.lower())[:30]
        return f"tern_{role}_{readable}_{_hash(self.field).hex()}"


def field_columns(record: CollectionRecord) -> dict[str, FieldColumns]:
    return {name: FieldColumns(name, kind, name in record.list_fields) for name, kind in record.fields.items()}


def is_valid_name(name: str) -> bool:
    return not UNSTORABLE.search(name) and 0 < len(name.encode()) <= MAX_NAME_BYTES


def storable_text(text: str) -> str:
    return UNSTORABLE.sub("\N{REPLACEMENT CHARACTER}", text)


def wall_clock(iso_date: str) -> datetime:
    """Without its zone, which a filter does not convert."""
    moment = datetime.fromisoformat(iso_date)
    return moment.replace(tzinfo=None) if moment.tzinfo else moment


def text_key(text: str) -> int:
    """A 64-bit hash of the text's caseless form."""
    return int.from_bytes(_hash(fold_case(text)), signed=True)


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
