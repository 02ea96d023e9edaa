"""What every command does with logs and errors: both go to standard error, and bad input has no traceback."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tern.errors import TernError

log = logging.getLogger("tern")


class _Lines(logging.Handler):
    """Prints through the progress bars' console, so that a line never breaks a bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tern.runtime.progress import console

        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        console.print(prefix + printable(record.getMessage()))


def printable(text: str) -> str:
    """The text with control characters escaped: captions and file names may hold some, and a terminal obeys them."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def is_follower() -> bool:
    """Whether a launcher started this process as a rank other than 0. It works without a process group."""
    return any(int(os.environ.get(name) or 0) for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


@contextmanager
def reporting() -> Iterator[None]:
    if not any(isinstance(handler, _Lines) for handler in log.handlers):
        log.addHandler(_Lines())
    log.propagate = False
    warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # of EXIF tags, which do not keep a photo out
    log.setLevel(logging.ERROR if is_follower() else logging.INFO)
    try:
        yield
    except (TernError, OSError) as error:
        if is_follower() and getattr(error, "on_all_ranks", False):
            # The first rank reports it, and Lightning would kill that rank if this one failed before it had.
            sys.exit(0)
        log.error("%s", _describe(error))
        sys.exit(1)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else f"{error.strerror}."
    return str(error)
