"""The locks of `tern index`, which keep other updates out throughout, and changes by id only part of the time."""

import time
from contextlib import ExitStack
from pathlib import Path

from tern.io.files import sole_writer
from tern.io.locks import locked_inside


class UpdateLock:
    """The lock on an index's draft, together with its write lock (`sole_writer`)."""

    def __init__(self, index: Path, patience_seconds: float) -> None:
        self._index = index
        self._patience_seconds = patience_seconds
        self._write_lock = ExitStack()
        self._is_writer = False

    def acquire(self, stack: ExitStack) -> None:
        """Hold both until `stack` closes."""
        deadline = time.monotonic() + self._patience_seconds
        # The draft's lock comes first, since its holder needs the write lock in order to finish.
        is_new = not self._index.is_dir()
        if not is_new:
            stack.enter_context(locked_inside(self._index, "draft", self._patience_seconds))
        stack.enter_context(self._write_lock)
        self._write_lock.enter_context(sole_writer(self._index, max(deadline - time.monotonic(), 0)))
        if is_new:
            stack.enter_context(locked_inside(self._index, "draft", 0))
        self._is_writer = True

    def admit_writers(self) -> None:
        """Release the write lock, for work that writes only to the draft."""
        self._write_lock.close()
        self._is_writer = False

    def exclude_writers(self) -> None:
        if not self._is_writer:
            self._write_lock.enter_context(sole_writer(self._index, self._patience_seconds, creates=False))
            self._is_writer = True
