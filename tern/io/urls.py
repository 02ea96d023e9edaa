"""Tells a URL from a path, and gives the form of a URL that may be printed or recorded."""

import re
from pathlib import PurePath

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# One that has a password, or that was made into a path. The punctuation after it belongs to the message.
_URL_TO_HIDE = re.compile(r"\b(postgres[\w+]*):/(?=[^/\s]|\S*:\S*@|\S*password=)\S*[^\s'\").]")
_FROM_SECRET_PARAMETER = re.compile(r"[?&][\w%-]*(pass|key|token|secret|%)[\w%-]*=.*", re.IGNORECASE | re.DOTALL)
# Up to the last @, unless the first lies in a parameter, as in ?user=ann@example.com.
_USER_AND_PASSWORD = re.compile(r"(?<=://)(?![^@:/]*(:\d*)?/[^@]*\?\w+=).*@", re.DOTALL)
# What follows a colon, and is no port, is a password whose @ and host were left out.
_FROM_BAD_PORT = re.compile(r"^(\w[^:]*://[^/:\[]*):(?!\d+([/,?]|$)).*", re.DOTALL)


def is_url(location: object) -> bool:
    """Ask this before making a `Path`, which turns `://` into `:/`.

    >>> is_url("postgresql:///shop"), is_url("indexes/shop"), is_url("C://indexes")
    (True, False, False)
    """
    return isinstance(location, str) and _SCHEME.match(location) is not None


def was_url(path: PurePath) -> bool:
    """Whether a path was made of a database's URL.

    >>> was_url(PurePath("postgresql://db/shop")), was_url(PurePath("postgresql/shop"))
    (True, False)
    """
    return path.parts[:1] in [("postgresql:",), ("postgres:",), ("http:",), ("https:",)]


def hide_passwords(message: str) -> str:
    """A message quotes a wrong argument whole. This cuts short one that is a PostgreSQL URL and may hold a password.

    >>> hide_passwords("postgresql:/ann:secret@db/shop does not exist.")
    'postgresql://... does not exist.'
    >>> hide_passwords("Give postgresql://USER@HOST:PORT/DATABASE; got (postgres://ann:secret@db).")
    'Give postgresql://USER@HOST:PORT/DATABASE; got (postgres://...).'
    """
    return _URL_TO_HIDE.sub(r"\1://...", message)


def printable_url(url: str) -> str:
    """The URL without its user and password, and without the parameters from the first secret one on.

    It is not parsed, so that a password is dropped whole even if it holds a `/`, `@` or `&` that should be escaped.

    >>> printable_url("postgresql://ann:p@ss/word@db:5432/shop?sslmode=require")
    'postgresql://db:5432/shop?sslmode=require'
    >>> printable_url("postgresql://db/shop?user=ann@example.com&password=p@ss&word")
    'postgresql://db/shop?user=ann@example.com'
    >>> printable_url("postgresql://ann:p?user=x@db"), printable_url("postgresql://ann:secret/shop")
    ('postgresql://db', 'postgresql://ann')
    """
    url = _FROM_SECRET_PARAMETER.sub("", url)
    url = _USER_AND_PASSWORD.sub("", url, count=1)
    return _FROM_BAD_PORT.sub(r"\1", url)
