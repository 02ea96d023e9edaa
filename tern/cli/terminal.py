"""How every command reports: logs and errors go to standard error, and bad input is one line with no traceback."""

import io
import logging
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer import TyperException
from typer.core import TyperGroup

from tern.cli.argument_names import as_typed
from tern.errors import TernError, describe_error
from tern.io.unicode import printable, printable_line
from tern.io.urls import hide_passwords
from tern.runtime.placement import is_follower, read_placement

log = logging.getLogger("tern")


class _ConsoleHandler(logging.Handler):
    """Prints through the progress bars' console, so that a line never breaks a bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tern.runtime.progress import console

        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        # In a warning of one line, any line break has come with a name.
        is_one_line = record.levelno == logging.WARNING and "\n" not in str(record.msg)
        escape = printable_line if is_one_line else printable
        console.print(prefix + escape(as_typed(hide_passwords(record.getMessage()))))


class CommandGroup(TyperGroup):
    """Typer prints usage errors itself, and they quote a stray argument."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except TyperException as error:
            error.message = hide_passwords(error.message)
            raise


@contextmanager
def reporting() -> Iterator[None]:
    """Show the block's logs, and exit with status 1 on bad input. Ranks other than 0 show only errors."""
    if not any(isinstance(handler, _ConsoleHandler) for handler in log.handlers):
        log.addHandler(_ConsoleHandler())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does, for what its encoding lacks
    log.propagate = False
    log.setLevel(logging.ERROR if is_follower() else logging.INFO)
    warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # of EXIF tags, which do not keep a photo out
    try:
        yield
    except Exception as error:
        _report(error)
        if not isinstance(error, TernError | OSError):
            raise
        sys.exit(1)


def _report(error: Exception) -> None:
    """Print an input error, once for all ranks; and see to it that no other task waits for this one."""
    placement = read_placement()
    prefix = ""
    if placement.launcher == "torchrun":
        from tern.runtime.launch import is_first_to_fail

        if placement.rank > 0:
            prefix = f"Rank {placement.rank}, on {socket.gethostname()}: "
        if not is_first_to_fail():
            sys.exit(1)
    if isinstance(error, TernError | OSError):
        log.error("%s%s", prefix, describe_error(error))
    if placement.launcher == "srun":
        from tern.runtime.torchrun import RendezvousError, tell_tasks_of_early_failure

        if not isinstance(error, RendezvousError):
            tell_tasks_of_early_failure(placement)
