"""`Layout`, the description of a source that detection gives, and `read`, which follows it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from tern.data.kinds.field_type import FieldType, describe_fields
from tern.data.layout.containers import Container
from tern.data.layout.overrides import Contents, Overrides
from tern.data.layout.photo_root import PhotoRoot
from tern.data.layout.records import Record, Skipped, drain
from tern.data.summary import format_summary
from tern.errors import TernError, abridge


@dataclass(frozen=True)
class Layout:
    """Everything that was detected about a source. Print it to check it; change it through `detect`'s overrides."""

    source: Path
    overrides: Overrides
    containers: tuple[Container, ...]  # usually one; several where each split has a file
    photos: PhotoRoot
    field_types: Mapping[str, FieldType]  # of the fields without a role
    # The records that detection had to parse. The first `read` takes them, so that no file is parsed twice.
    # `dataclasses.replace` does not copy them.
    read_ahead: list[Record | Skipped] = field(default_factory=list, init=False, repr=False, compare=False)

    def summary(self) -> list[tuple[str, str]]:
        """Headings with their texts, as a dry run begins. `describe_fields` gives those of the field types."""
        texts = defaultdict[str, list[str]](list)
        for container in self.containers:
            texts["source"] += map(str, container.paths)
            texts["layout"].append(container.name)
            for heading, text in container.details().items():
                texts[heading].append(text)
            if fields := container.roles.describe(names_ids=self.overrides.contents is Contents.PAIRS_BY_ID):
                texts["fields"].append(fields)
        if self.photos.folder:
            texts["photos"].append(str(self.photos.folder))
        return [(heading, abridge(list(dict.fromkeys(texts[heading])), 3)) for heading in texts]

    def each_file(self) -> list["Layout"]:
        """A layout for each file or shard, which reads that one alone."""
        return [replace(self, containers=(one,)) for container in self.containers for one in container.each_file()]

    def __str__(self) -> str:
        return format_summary([*self.summary(), *describe_fields(self.field_types)])


def read(layout: Layout, skipped: dict[str, list[str]] | None = None) -> Iterator[Record]:
    """Yield the source's records in order, lazily: a file or shard is opened when its first record is asked for.

    The names of skipped items are added to `skipped`, under the reason for skipping them.
    """
    with reporting_os_errors(layout.source):
        for item in _records_and_skips(layout):
            if isinstance(item, Record):
                yield item
            elif skipped is not None:
                skipped.setdefault(item.reason, []).append(item.name)


def _records_and_skips(layout: Layout) -> Iterator[Record | Skipped]:
    if layout.read_ahead:
        items = layout.read_ahead.copy()
        layout.read_ahead.clear()
        yield from drain(items)
    else:
        for container in layout.containers:
            yield from container.records()


@contextmanager
def reporting_os_errors(source: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TernError(f"Cannot read {error.filename or source}: {error.strerror}.") from error
