"""Keeps the password of a database's URL from Hydra, which prints and saves its arguments, and names folders by them.

Hydra gets the printable URL. The whole one waits in the environment, which a launcher's jobs inherit.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from tern.io.urls import is_url, printable_url

_VARIABLE = "TERN_WHOLE_URLS"
_KEY = re.compile(r"[\w.+~/@-]*=")


@contextmanager
def without_passwords(arguments: list[str]) -> Iterator[list[str]]:
    """The arguments with each URL in its printable form. Within the block, `with_password` reverses that."""
    whole_urls: dict[str, str] = {}
    printable_arguments = []
    for argument in arguments:
        if "://" not in argument:
            printable_arguments.append(argument)
            continue
        key = match[0] if (match := _KEY.match(argument)) else ""
        values = {printable_url(value): value for value in _swept_values(argument.removeprefix(key))}
        whole_urls |= {printable: whole for printable, whole in values.items() if is_url(whole)}
        printable_arguments.append(key + ",".join(values))
    os.environ[_VARIABLE] = json.dumps(whole_urls)
    try:
        yield printable_arguments
    finally:
        del os.environ[_VARIABLE]


def with_password(url: str) -> str:
    """The URL as the user gave it. Anything else is returned as it is."""
    return str(json.loads(os.environ.get(_VARIABLE, "{}")).get(url, url))


def _swept_values(listed: str) -> list[str]:
    """Split only at the commas before another URL or an existing path, since a password may hold commas too.

    >>> _swept_values("postgresql://ann:a,b@db/shop,'http://db:6333'")
    ['postgresql://ann:a,b@db/shop', 'http://db:6333']
    """
    values: list[str] = []
    for piece in listed.split(","):
        if not values or is_url(piece.lstrip("'\"")) or os.path.exists(piece):  # noqa: PTH110
            values.append(piece)
        else:
            values[-1] += f",{piece}"
    return [re.sub(r"""^(['"])(.*)\1$""", r"\2", value) for value in values]
