"""The lines in which a command says what it understood of a source. Each has a heading and a text."""

import logging
from collections.abc import Iterable, Mapping

from tern.errors import abridge
from tern.io.unicode import printable_line

log = logging.getLogger(__name__)


def format_summary(lines: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{heading:<9}{printable_line(text)}" for heading, text in lines)


def describe_skipped(skipped: Mapping[str, list[str]]) -> list[tuple[str, str]]:
    return [("skipped", f"{reason} ({len(names):,}): {abridge(names)}") for reason, names in skipped.items()]


def warn_of_skipped(skipped: Mapping[str, list[str]]) -> None:
    for reason, names in skipped.items():
        log.warning("Skipped %s (%s): %s.", reason, f"{len(names):,}", abridge(names))
