"""Shows the progress of long work on standard error: a bar in a terminal, or occasional lines in a log."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

log = logging.getLogger(__name__)
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_SECONDS_TO_THE_FIRST_LINE = 3
_SECONDS_BETWEEN_LINES = 30
_SECONDS_TO_ESTIMATE_SPEED = 600  # a bar shows no time left unless two pieces of work end within these


@contextmanager
def progress(
    label: str, total: int, done: int = 0, note: Callable[[], str] = lambda: ""
) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount of work done. `note` gives any more to show, such as a speed.

    A terminal gets a bar and a log file a line now and then. Both follow the log level, so by default nothing is shown
    when tern is called from Python, nor on ranks above 0.
    """
    columns = (
        TextColumn(label),
        *Progress.get_default_columns()[1:],
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
    )
    drawn = console.is_terminal and log.isEnabledFor(logging.INFO)
    last_line = time.monotonic()
    # The time and count after the first piece of work. Speed is measured from there, since that piece loads models.
    first: tuple[float, float] | None = None
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not drawn,
        redirect_stdout=False,
        speed_estimate_period=_SECONDS_TO_ESTIMATE_SPEED,
    ) as bar:
        task = bar.add_task("", total=total, completed=done)

        def advance(amount: int) -> None:
            nonlocal last_line, first
            bar.update(task, advance=amount, description=note())
            now = time.monotonic()
            completed = bar.tasks[task].completed
            if first is None:
                first = (now, completed)
            since, before = first
            if not drawn and now - last_line > _SECONDS_BETWEEN_LINES and completed > before:
                last_line = now
                left = timedelta(seconds=round((now - since) * (total - completed) / (completed - before)))
                details = ", ".join(filter(None, [f"{left} left", note()]))
                log.info("%s: %d of %d, %s.", label, completed, total, details)

        yield advance


@contextmanager
def working(label: str) -> Iterator[None]:
    """Log the elapsed time now and then, for a step that cannot tell how far it has come. A quick one logs nothing."""
    has_ended = threading.Event()
    started = time.monotonic()

    def report() -> None:
        wait = _SECONDS_TO_THE_FIRST_LINE
        while not has_ended.wait(wait):
            log.info("%s: %s so far.", label, timedelta(seconds=round(time.monotonic() - started)))
            wait = min(2 * wait, _SECONDS_BETWEEN_LINES)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
