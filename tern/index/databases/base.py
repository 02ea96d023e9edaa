"""The interface through which a search reads a collection in a database."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Protocol

from tern.index.candidates import CandidateQuery, Candidates
from tern.index.conditions import Condition
from tern.index.databases.record import CollectionRecord
from tern.index.items import Entries, Item


class DatabaseCollection(Candidates, Protocol):
    """The images of one collection in a database. Several threads may call an instance at once.

    Making one does not connect. A call takes one round trip where it can, and does not wait for a database that is
    down: it raises `DatabaseDown`, and the next call connects again. Any other failure is a `DatabaseError`.
    """

    url: str  # from `printable_url`
    name: str

    @abstractmethod
    def read_record(self) -> CollectionRecord:
        """The record as it is now. A server asks before each request. Refuses a collection that tern did not make."""
        ...

    @abstractmethod
    def best_ids(self, query: CandidateQuery, count: int, conditions: Sequence[Condition]) -> Sequence[str]:
        """As `Candidates.best_ids`. An item passes a condition exactly if `condition.accepts(item)`.

        Grouping compares a field of dates by its ISO text, with a `!=` whose `kind` is "text". A condition that the
        database cannot apply raises `NotInDatabase`.
        """
        ...

    @abstractmethod
    def entries(self, ids: Sequence[str], *, with_tokens: bool) -> Entries | None:
        """The items that have these ids, in any order, with their encodings in float32. None if there are none.

        An item has its `id`, `file`, `fields` and `sha256`, as a local index gives them. `with_tokens` asks for its
        regions too, and for their boxes if the record `has_boxes`.
        """
        ...

    @abstractmethod
    def items(self) -> Iterator[Item]:
        """All items, in any order, read a page at a time."""
        ...

    @abstractmethod
    def id_of_alias(self, alias: str) -> str | None:
        """The id whose `public_id` is this alias. Only ids that are absolute paths have one."""
        ...

    @abstractmethod
    def close(self) -> None:
        """Close the connections."""
        ...
