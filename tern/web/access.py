"""Decides by its key what a request may see and do. Only the full key gets all fields and the originals."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import HTTPConnection

from tern.web.keys import ApiKey
from tern.web.settings import ServerSettings

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Access:
    """What one request may see and do."""

    fields: frozenset[str] | None  # the names of the fields that it may see, or None for all
    originals: bool
    writing: bool = False  # whether it may change a writable index

    @property
    def is_full(self) -> bool:
        return self.fields is None

    def sees(self, field: str) -> bool:
        return self.fields is None or field in self.fields

    def visible(self, by_field: Mapping[str, T]) -> dict[str, T]:
        """The entries of the fields that it may see."""
        return {field: value for field, value in by_field.items() if self.sees(field)}

    def hidden(self, fields: Mapping[str, Any]) -> list[Any]:
        """The values of the fields that it may not see."""
        return [value for field, value in fields.items() if not self.sees(field)]


class AccessPolicy:
    """A server's keys, and what each gives."""

    def __init__(self, settings: ServerSettings) -> None:
        full_secret = settings.key or settings.generated_key
        self._full_key = ApiKey(full_secret) if full_secret else None
        read_key = ApiKey(settings.read_key) if settings.read_key else None
        self.keys = [key for key in (self._full_key, read_key) if key]
        self._settings = settings

    def key_sent_by(self, request: HTTPConnection) -> ApiKey | None:
        """The key in the request's header, if it is one of the server's."""
        return next((key for key in self.keys if key.is_sent_by(request)), None)

    def access_of(self, request: HTTPConnection) -> Access | None:
        """None if the server needs a key, and the request has none. A key in the header goes before any cookie."""
        settings = self._settings
        key = self.key_sent_by(request)
        has_header = key is not None
        if key is None:
            key = next((key for key in self.keys if key.has_session(request)), None)
        if key is None and settings.needs_key:
            return None
        if key is not None and key is self._full_key:
            return Access(fields=None, originals=settings.originals is not False, writing=has_header)
        return Access(fields=frozenset(settings.public_fields), originals=bool(settings.originals))
