"""The file formats that hold records, one per module, and their base class.

Each module has a frozen dataclass that is a `Container`, and a `detect_…` function that fills one in by looking at
the file. To add a format, write those two, and call the function from layout/detection.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tern.data.layout.records import Record, Skipped
from tern.data.layout.roles import Roles


class Container(ABC):
    """A file, or a set of shards, with all that is needed to read it."""

    name: str  # the format, in words for the user
    roles: Roles  # which field holds what; NO_ROLES for a format with fixed fields, such as COCO's

    @property
    @abstractmethod
    def paths(self) -> Sequence[Path]:
        """The files or folders that it reads."""

    def details(self) -> dict[str, str]:
        """What else was detected, such as a table's dialect, by the heading to print it under."""
        return {}

    def each_file(self) -> Sequence["Container"]:
        """A container for each of `paths`, which reads that file alone."""
        return [self]

    @abstractmethod
    def records(self) -> Iterator[Record | Skipped]:
        """Read the container's records from the start."""


class Detected(NamedTuple):
    """A container, and the records that were parsed in order to detect it."""

    container: Container
    records: list[Record | Skipped]
    is_sample: bool = False  # whether `Overrides.sample_size` applies to it, so that there may be more records
