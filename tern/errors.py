"""The one error that users are meant to see, and the one other way that a command ends early."""

from collections.abc import Iterable, Sequence
from pathlib import Path


class TernError(ValueError):
    """Bad input. The message names the cause and the remedy; commands print it without a traceback.

    Name a Python argument in backticks, as `image_field` or `replace=True`: a command prints its flag in that place.
    """


class Interrupted(SystemExit):
    """A signal stopped training, after a checkpoint. Uncaught, it ends the program with that signal's status."""

    def __init__(self, signal: int) -> None:
        super().__init__(128 + signal)
        self.signal = signal


def describe_error(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else f"{error.strerror}."
    return str(error)


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Refuse a setting that is none of `choices`, listing them."""
    choices = list(choices)
    if value not in choices:
        raise TernError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}.")


def abridge(names: Sequence[object], most: int = 5, total: int | None = None) -> str:
    """List the first few names for a message, and count the rest. `total` is needed if `names` lacks some."""
    total = len(names) if total is None else total
    shown = ", ".join(map(str, names[:most]))
    return shown if total <= most else f"{shown} and {total - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def check_at_least(name: str, value: float, least: float) -> None:
    """Refuse a setting that is below `least`, or is not whole where `least` is."""
    if isinstance(least, int):
        kind, has_right_type = "whole number", isinstance(value, int)
    else:
        kind, has_right_type = "number", isinstance(value, int | float)
    if isinstance(value, bool) or not has_right_type or not value >= least:  # so written, NaN is refused too
        raise TernError(f"{name} must be a {kind} of at least {least}; got {value!r}.")


def check_exists(name: str, path: str | Path | None) -> None:
    if path is not None and not Path(path).exists():
        raise TernError(f"{name}: {path} does not exist.")
