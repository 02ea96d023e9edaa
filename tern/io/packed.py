"""Photos that are packed in tar or Parquet files. Each is named by a path that leads into its container.

`shard.tar/1536/dog.jpg` is the member whose header begins at byte 1536. `train.parquet/image/17` is row 17 of the
column `image`, and `17.1` the second photo of a list there.
So stores, indexes and the server name such a photo as they name any other.
"""

import io
import os
import tarfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import quote, unquote

from tern.errors import TernError

TAR_SUFFIXES, PARQUET_SUFFIXES = (".tar", ".tar.gz", ".tgz"), (".parquet", ".pq")
MAX_MEMBER_BYTES = 2**28
_ROWS_AT_ONCE = 16
_reading = threading.Lock()  # an open container has one position, and a server has many threads


def member_path(shard: str, member: tarfile.TarInfo) -> str:
    return f"{shard}/{member.offset}/{PurePosixPath(member.name).name}"


def cell_path(shard: str, column: str, row: int) -> str:
    return f"{shard}/{quote(column, safe='')}/{row}"


def holder(photo: Path) -> Path:
    """The file on disk that holds a photo: its container, or else itself."""
    container = photo.parent.parent
    is_container = container.name.lower().endswith(TAR_SUFFIXES + PARQUET_SUFFIXES) and container.is_file()
    return container if is_container else photo


def is_present(photo: Path) -> bool:
    # Unlike Path.is_file, this answers False for a name that is too long or a folder that is closed to us.
    return os.path.isfile(holder(photo))  # noqa: PTH113


def open_bytes(photo: Path) -> IO[bytes]:
    """Open a photo's file, packed or not. Reading a container's photos in their order passes over it once."""
    if (container := holder(photo)) == photo:
        return photo.open("rb")
    with _reading, reading_container(container):
        try:
            # A forked worker must not move its parent's position, so each process opens its own.
            return io.BytesIO(_opened(container, container.stat().st_mtime_ns, os.getpid()).read(*photo.parts[-2:]))
        except BaseException:
            _opened.cache_clear()
            raise


@contextmanager
def reading_container(file: Path) -> Iterator[None]:
    """Report the many errors of a torn archive or Parquet file as one."""
    try:
        yield
    except TernError:
        raise
    except (tarfile.TarError, zlib.error, EOFError, OSError, ValueError, LookupError, NotImplementedError) as error:
        cause = str(error).partition("\n")[0].rstrip(".:")
        raise TernError(f"{file} is damaged, cut short or changed ({cause:.200}). Fetch it again.") from error


def read_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    if member.size > MAX_MEMBER_BYTES or not member.isfile() or (stream := archive.extractfile(member)) is None:
        raise TernError(f"{member.name} in {archive.name!s} is no file of at most 256 MiB.")
    return stream.read()


def open_parquet(file: Path) -> Any:
    """Read page by page. By default a whole row group is fetched, and that may be the whole file."""
    from pyarrow.parquet import ParquetFile

    return ParquetFile(file, buffer_size=2**20, pre_buffer=False)


def bytes_in(cell: Any, item: int = 0) -> bytes:
    """A Parquet cell holds a photo's bytes as they are or beside its path, or a list of such photos."""
    photo = cell[item] if isinstance(cell, list) and cell else cell
    return (photo.get("bytes") if isinstance(photo, dict) else photo) or b""


@lru_cache(maxsize=1)  # each holds a page of photos
def _opened(file: Path, *_: int) -> "_Members | _Cells":
    return _Members(file) if file.name.lower().endswith(TAR_SUFFIXES) else _Cells(file)


class _Members:
    def __init__(self, file: Path) -> None:
        self.archive: Any = tarfile.open(file)  # noqa: SIM115

    def read(self, offset: str, name: str) -> bytes:
        self.archive.fileobj.seek(int(offset))
        member = tarfile.TarInfo.fromtarfile(self.archive)
        if PurePosixPath(member.name).name != name:
            raise LookupError(f"{name} is no longer at byte {offset}")
        return read_member(self.archive, member)


class _Cells:
    """Holds a few rows of one column, and goes on from them where it can."""

    def __init__(self, file: Path) -> None:
        self.table, self.column, self.first, self.end = open_parquet(file), "", 0, 0
        self.cells: list[Any] = []

    def read(self, column: str, number: str) -> bytes:
        row, _, item = number.partition(".")
        if unquote(column) != self.column or not self.first <= int(row) < self.end:
            self._begin_group(unquote(column), int(row))
        while (place := int(row) - self.first) >= len(self.cells):
            self.first, self.cells = self.first + len(self.cells), next(self.batches)[self.column].to_pylist()
        return bytes_in(self.cells[place], int(item or 0))

    def _begin_group(self, column: str, row: int) -> None:
        self.column, self.end, self.cells = column, 0, []
        for group in range(self.table.num_row_groups):
            self.first, self.end = self.end, self.end + self.table.metadata.row_group(group).num_rows
            if row < self.end:
                self.batches = self.table.iter_batches(_ROWS_AT_ONCE, [group], [column], use_threads=False)
                return
        raise LookupError(f"it has no row {row}")
