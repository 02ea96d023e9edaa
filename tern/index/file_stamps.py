"""Notices that files of an open index were overwritten, as `cp` does. tern itself never changes a file in place."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path


class FileStamps:
    """The size and time of some files. One that is gone counts as unchanged, since writers remove old files."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._statuses: dict[Path, os.stat_result] = {}
        for file in files:
            with suppress(OSError):
                self._statuses[file] = file.stat()

    def has_changes(self) -> bool:
        return any(self._changes())

    def overwritten_folders(self) -> set[Path]:
        """Those with a file that was written in place. Reading a memory map of it may end the process with SIGBUS."""
        return {file.parent for file, status in self._changes() if os.path.samestat(status, self._statuses[file])}

    def _changes(self) -> Iterator[tuple[Path, os.stat_result]]:
        for file, before in self._statuses.items():
            try:
                status = file.stat()
            except OSError:
                continue
            if (status.st_size, status.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                yield file, status
