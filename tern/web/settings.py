"""The settings of `tern serve` and `create_app`: who may reach the server, and what they may do there."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tern.errors import TernError

KEY_VARIABLE = "TERN_API_KEY"
READ_KEY_VARIABLE = "TERN_READ_KEY"
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")

_ORIGIN = r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d+)?"
_HOST = r"(?i)\*|(\*\.)?[a-z0-9_.-]+|\[[0-9a-f:]+\]"
_PREFIX = r"(/(?!\.+(/|$))[A-Za-z0-9_.~-]+)*"


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """`create_app` explains each field."""

    key: str | None = field(default=None, repr=False)
    read_key: str | None = field(default=None, repr=False)
    generated_key: str | None = field(default=None, repr=False)  # the full key of `tern serve`, where there is no `key`
    public_fields: Sequence[str] = ()
    writable: bool = False
    originals: bool | None = None
    allow_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    prefix: str = ""
    candidates: str = "faiss"
    trust_code: bool = False

    def __post_init__(self) -> None:
        # An empty key is most often a secret that failed to arrive, so it must not open the server.
        for variable, key in ((KEY_VARIABLE, self.key), (READ_KEY_VARIABLE, self.read_key)):
            if key is not None and not re.fullmatch(r"[!-~]+", key):
                raise TernError(
                    f"{variable} is empty, or holds a space or a character beyond ASCII. Set another, or unset it."
                )
        if self.key is not None and self.key == self.read_key:
            raise TernError(f"{READ_KEY_VARIABLE} is the same as {KEY_VARIABLE}, so it would give all. Set another.")
        if self.writable and self.key is None:
            raise TernError(f"A writable server needs a key. Set {KEY_VARIABLE}.")
        _check_each(self.public_fields, r"(?s).+", "a field's name", "brand")
        _check_each(self.allow_origins, _ORIGIN, "an origin", "https://shop.example, in lower case and without a path")
        _check_each(self.allowed_hosts, _HOST, "a host's name", "photos.example or *.example, without a port")
        _check_each([self.root], _PREFIX, "a path prefix", "/photos")

    @property
    def needs_key(self) -> bool:
        """Whether a request without a key is refused. Otherwise it gets the public view."""
        return self.key is not None or self.read_key is not None

    @property
    def secrets(self) -> list[str]:
        return [key for key in (self.key, self.read_key, self.generated_key) if key]

    @property
    def root(self) -> str:
        """The prefix, without a slash at its end."""
        return self.prefix.removesuffix("/")


def _check_each(values: Sequence[str], pattern: str, noun: str, example: str) -> None:
    if isinstance(values, str):
        raise TernError(f"Give a list, such as [{values!r}], in place of {values!r}.")
    for value in values:
        if not re.fullmatch(pattern, value):
            raise TernError(f"{value!r} is not {noun}. Write it like {example}.")
