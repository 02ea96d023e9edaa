"""What an upload needs of a database. `tern/export/upload.py` decides what to write and to remove."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from tern.index.databases.record import CollectionRecord
from tern.index.items import Entries

DIGEST_BYTES = 8  # only ever compared with the digest of the same id


class CollectionWriter(Protocol):
    """Changes one collection. An upload calls the methods in this order, and may be killed between or within any."""

    name: str

    def read_record(self) -> CollectionRecord | None:
        """None if there is no such collection. One that tern did not make is refused. This changes nothing."""
        ...

    def digests(self) -> Iterator[Sequence[tuple[str, bytes]]]:
        """Each stored image's id and digest, in batches. Between two, the caller may `remove` ids that it has seen."""
        ...

    def prepare(self, record: CollectionRecord) -> None:
        """Make the collection, or make room for new and retyped fields, and save the record."""
        ...

    def write(self, entries: Entries, digests: Sequence[bytes], replaced_ids: Sequence[str]) -> None:
        """Store each image together with its digest. `replaced_ids` are those that the collection has already."""
        ...

    def remove(self, ids: Sequence[str]) -> None: ...

    def finish(self, record: CollectionRecord) -> None:
        """Make all that was written durable and searchable, and then save the record. It may have fewer fields."""
        ...

    def close(self) -> None: ...
