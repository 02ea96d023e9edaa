"""Reads photos that are packed in tar, Parquet or Arrow files. Each is named by a path that leads into its container.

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
from tern.io.arrow_files import open_arrow

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
PARQUET_SUFFIXES = (".parquet", ".pq")
ARROW_SUFFIXES = (".arrow", ".feather")
SHARD_SUFFIXES = TAR_SUFFIXES + PARQUET_SUFFIXES + ARROW_SUFFIXES
MAX_MEMBER_BYTES = 2**28
_ROWS_AT_ONCE = 16
_MOST_ARROW_BYTES = 10**9
_reading = threading.Lock()  # an open container has one position, and a server has many threads


def member_path(shard: str, member: tarfile.TarInfo) -> str:
    """The path that names a photo in a tar file."""
    return f"{shard}/{member.offset}/{PurePosixPath(member.name).name}"


def cell_path(shard: str, column: str, row: int) -> str:
    """The path that names a photo in a Parquet or Arrow file."""
    return f"{shard}/{quote(column, safe='')}/{row}"


def container_of(photo: Path) -> Path:
    """The shard of a packed photo."""
    return photo.parent.parent


def file_on_disk(photo: Path) -> Path:
    """The file on disk that holds a photo: its container, or else itself."""
    container = container_of(photo)
    is_container = container.name.lower().endswith(SHARD_SUFFIXES) and container.is_file()
    return container if is_container else photo


def is_present(photo: Path) -> bool:
    # Unlike Path.is_file, this answers False for a name that is too long or a folder that is closed to us.
    return os.path.isfile(file_on_disk(photo))  # noqa: PTH113


def open_bytes(photo: Path) -> IO[bytes]:
    """Open a photo's file, packed or not. Reading a container's photos in their order passes over it once."""
    container = file_on_disk(photo)
    if container == photo:
        return photo.open("rb")
    with _reading:
        return io.BytesIO(_reader_of_process(os.getpid()).read(photo))


class PackedReader:
    """Reads packed photos, for one thread. It keeps its place in the latest container, to read on from there."""

    def __init__(self) -> None:
        self._open: _TarReader | _ParquetReader | _ArrowReader | None = None
        self._version: tuple[Path, int] | None = None  # the open container, and its time of modification

    def read(self, photo: Path) -> bytes:
        container = container_of(photo)
        try:
            with reading_container(container):
                version = (container, container.stat().st_mtime_ns)
                if self._open is None or version != self._version:
                    self.close()
                    self._open = _open_reader(container)
                    self._version = version
                return self._open.read(photo.parent.name, photo.name)
        except BaseException:
            self.close()  # its place is no longer known
            raise

    def close(self) -> None:
        if self._open is not None:
            self._open.close()
        self._open = None


class ReaderPool:
    """Reads several sequences of packed photos in turn, for one thread. Each has its own reader, to keep its place.

    A Parquet reader holds a few pages, which in a large row group have a thousand photos each. So once Arrow's memory
    is at its limit, further sequences share the latest reader, and find their place from the start of the row group.
    """

    def __init__(self) -> None:
        self._readers: dict[int, PackedReader] = {}

    def read(self, sequence: int, photo: Path) -> bytes:
        if sequence not in self._readers:
            is_parquet = container_of(photo).name.lower().endswith(PARQUET_SUFFIXES)
            is_full = is_parquet and self._readers and _arrow_bytes() > _MOST_ARROW_BYTES
            self._readers[sequence] = list(self._readers.values())[-1] if is_full else PackedReader()
        return self._readers[sequence].read(photo)

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()


def _arrow_bytes() -> int:
    import pyarrow  # which tar files do not need

    return pyarrow.total_allocated_bytes()


@contextmanager
def reading_container(file: Path) -> Iterator[None]:
    """Report the many errors of a torn shard as one."""
    try:
        yield
    except TernError:
        raise
    except (tarfile.TarError, zlib.error, EOFError, OSError, ValueError, LookupError, NotImplementedError) as error:
        cause = str(error).partition("\n")[0].rstrip(".:")
        raise TernError(f"{file} is damaged, cut short or changed ({cause:.200}). Fetch it again.") from error


def read_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    stream = archive.extractfile(member) if member.isfile() and member.size <= MAX_MEMBER_BYTES else None
    if stream is None:
        raise TernError(f"{member.name} in {archive.name!s} is no file of at most 256 MiB.")
    return stream.read()


def open_parquet(file: Path) -> Any:
    """A `ParquetFile` that reads page by page, where the default is a row group, which may be the whole file."""
    from pyarrow.parquet import ParquetFile

    return ParquetFile(file, buffer_size=2**20, pre_buffer=False)


def photo_bytes_in(cell: Any, item: int = 0) -> bytes:
    """A Parquet cell holds a photo's bytes as they are or beside its path, or a list of such photos."""
    photo = cell[item] if isinstance(cell, list) and cell else cell
    if isinstance(photo, dict):
        photo = photo.get("bytes")
    return photo or b""


@lru_cache(maxsize=1)
def _reader_of_process(_process: int) -> PackedReader:
    """A forked worker must not move its parent's place in a file, so each process has a reader of its own."""
    return PackedReader()


class _TarReader:
    def __init__(self, file: Path) -> None:
        self.archive: Any = tarfile.open(file)  # noqa: SIM115

    def read(self, offset: str, name: str) -> bytes:
        self.archive.fileobj.seek(int(offset))
        member = tarfile.TarInfo.fromtarfile(self.archive)
        if PurePosixPath(member.name).name != name:
            raise LookupError(f"{name} is no longer at byte {offset}")
        return read_member(self.archive, member)

    def close(self) -> None:
        self.archive.close()


class _ParquetReader:
    """Holds a few rows of one column, and reads on from them if the next photo is further down the same row group."""

    def __init__(self, file: Path) -> None:
        self.table = open_parquet(file)
        self.column = ""
        self.cells: Any = []  # an Arrow array
        self.first_row = 0  # that of `cells[0]`
        self.group_end = 0  # the row after the row group's last

    def read(self, quoted_column: str, position: str) -> bytes:
        column = unquote(quoted_column)
        row_text, _, item = position.partition(".")
        row = int(row_text)
        if column != self.column or not self.first_row <= row < self.group_end:
            self._begin_group(column, row)
        while row >= self.first_row + len(self.cells):
            self.first_row += len(self.cells)
            self.cells = next(self.batches)[column]
        return photo_bytes_in(self.cells[row - self.first_row].as_py(), int(item or 0))

    def close(self) -> None:
        self.table.close()

    def _begin_group(self, column: str, row: int) -> None:
        self.column = column
        self.cells = []
        self.group_end = 0
        for group in range(self.table.num_row_groups):
            self.first_row = self.group_end
            self.group_end += self.table.metadata.row_group(group).num_rows
            if row < self.group_end:
                self.batches = self.table.iter_batches(_ROWS_AT_ONCE, [group], [column], use_threads=False)
                return
        raise LookupError(f"it has no row {row}")


class _ArrowReader:
    def __init__(self, file: Path) -> None:
        self.table = open_arrow(file)

    def read(self, quoted_column: str, position: str) -> bytes:
        row, _, item = position.partition(".")
        return photo_bytes_in(self.table[unquote(quoted_column)][int(row)].as_py(), int(item or 0))

    def close(self) -> None:
        """The file is unmapped once nothing refers to the table."""


def _open_reader(container: Path) -> _TarReader | _ParquetReader | _ArrowReader:
    name = container.name.lower()
    if name.endswith(TAR_SUFFIXES):
        return _TarReader(container)
    return _ArrowReader(container) if name.endswith(ARROW_SUFFIXES) else _ParquetReader(container)
