"""Progress bars, on standard error."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

log = logging.getLogger(__name__)
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount of work done.

    A terminal gets a bar and a log file a line now and then. Both follow the log level, so the library and
    all ranks but the first are silent.
    """
    columns = (TextColumn(label), *Progress.get_default_columns()[1:], MofNCompleteColumn())
    drawn = console.is_terminal and log.isEnabledFor(logging.INFO)
    last_line = time.monotonic()
    with Progress(*columns, console=console, transient=True, disable=not drawn, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total, completed=done)

        def advance(amount: int) -> None:
            nonlocal last_line
            bar.advance(task, amount)
            if not drawn and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                log.info("%s: %d of %d", label, bar.tasks[task].completed, total)

        yield advance
