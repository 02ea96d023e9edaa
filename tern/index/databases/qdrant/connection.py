"""Sends requests for one collection to a Qdrant server, and turns the client's errors into clear ones."""

import logging
import os
import re
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from qdrant_client import QdrantClient, models
from qdrant_client.common.client_exceptions import QdrantException
from qdrant_client.http.exceptions import ResponseHandlingException, UnexpectedResponse

from tern.errors import TernError
from tern.index.databases.errors import DatabaseDown, DatabaseError, NotInDatabase

log = logging.getLogger(__name__)

T = TypeVar("T")

_POINTS_AT_ONCE = 1000
_LONGEST_PAUSE = 60  # seconds
_CLIENT_ERRORS = (UnexpectedResponse, ResponseHandlingException, QdrantException, ValueError, AssertionError)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_INSUFFICIENT_STORAGE = 507  # a node's quota of disk or memory, from Qdrant 1.19
# Strict mode's quotas come with the status 400, and a full disk with 500, so only their words tell them apart.
_NO_ROOM = re.compile(r"Max [\w ]+ limit of \S+ reached|usage is at \d+%|No space left on device")
_REFUSED_FILTER = re.compile(r"Index required but not found|(Filter condition|Condition size) limit reached")


class RequestTooLarge(DatabaseError):
    """A request of more bytes than the server, or a proxy before it, takes."""


class QdrantConnection:
    """Threads may share it. The key comes from QDRANT_API_KEY."""

    def __init__(self, url: str, name: str, timeout: int, pauses: Sequence[int] = ()) -> None:
        """`timeout`, and the `pauses` before each further try of a request, are in seconds."""
        if not re.fullmatch(r"https?://[^\s@/?#]+(/[^\s@?#]*)?", url):
            raise TernError("Qdrant's URL is one such as http://localhost:6333. A key goes into QDRANT_API_KEY.")
        if name in ("", ".", ".."):
            raise TernError(f"Qdrant cannot call a collection {name!r}. Choose another name.")
        self.url = url
        self.name = name
        self.limits = models.StrictModeConfigOutput()  # those of strict mode, as `read_info` last found them
        self.client = _make_client(url, timeout)
        self._pauses = pauses

    @property
    def points_per_read(self) -> int:
        return min(_POINTS_AT_ONCE, self.limits.max_query_limit or _POINTS_AT_ONCE)

    @property
    def points_per_write(self) -> int:
        # A write of more points than a minute's allowance is refused however long one waits.
        limits = (self.limits.upsert_max_batchsize, self.limits.write_rate_limit)
        return min(limit or _POINTS_AT_ONCE for limit in (_POINTS_AT_ONCE, *limits))

    def read_info(self) -> models.CollectionInfo:
        info = self.send(partial(self.client.get_collection, self.name))
        strict_mode = info.config.strict_mode_config
        self.limits = strict_mode if strict_mode and strict_mode.enabled else models.StrictModeConfigOutput()
        return info

    def pages(self, keys: list[str], selection: models.Filter | None = None) -> Iterator[list[models.Record]]:
        """All points that pass `selection`, with these keys of their payloads."""
        scroll = partial(self.client.scroll, self.name, selection, limit=self.points_per_read, with_payload=keys)
        offset = None
        while True:
            points, offset = self.send(partial(scroll, offset=offset))
            yield points
            if offset is None:
                return

    def send(self, request: Callable[[], T]) -> T:
        """Make a call of `client`, and again after each of the pauses while its failure is transient."""
        for pause in (*self._pauses, None):
            try:
                return request()
            except _CLIENT_ERRORS as error:
                cause = self._transient_cause(error)
                retry_after = getattr(error, "retry_after_s", 0)
            if pause is not None:
                seconds = min(max(pause, retry_after), _LONGEST_PAUSE)
                log.warning("Qdrant failed (%s). Trying again in %d s.", cause, seconds)
                time.sleep(seconds)
        if not self._pauses:
            raise DatabaseDown(f"Qdrant at {self.url} does not answer ({cause}). Check the address and the server.")
        raise DatabaseDown(
            f"Qdrant at {self.url} failed {len(self._pauses) + 1} times ({cause}). "
            "Check the address and the server, and run this again: it continues."
        )

    def _transient_cause(self, error: Exception) -> str:
        """What went wrong, if another try may cure it. Otherwise raises a `TernError`."""
        if isinstance(error, ResponseHandlingException):
            error = error.source
        if isinstance(error, ValueError | AssertionError):  # how the client reports an answer that it cannot read
            raise DatabaseError(f"{self.url} does not answer as Qdrant does. Check the URL.") from error
        if not isinstance(error, UnexpectedResponse):
            return str(error) or type(error).__name__
        try:
            cause = f"{error.status_code}: {error.structured()['status']['error']:.300}"
        except (ValueError, LookupError, TypeError):
            cause = f"{error.status_code} {error.reason_phrase}"
        if error.status_code in _TRANSIENT_STATUSES and not _NO_ROOM.search(cause):
            return cause
        raise self._refusal(error.status_code, cause) from error

    def _refusal(self, status: int | None, cause: str) -> TernError:
        if status == _INSUFFICIENT_STORAGE or _NO_ROOM.search(cause):
            return DatabaseError(
                f"Qdrant at {self.url} has reached a quota, or is full ({cause}). "
                "Raise the quota or make room, and run this again: it continues."
            )
        if status == 413 or "larger than allowed" in cause:
            return RequestTooLarge(f"One image is more than {self.url} takes in a request ({cause}). Raise that limit.")
        if _REFUSED_FILTER.search(cause):
            return NotInDatabase(f"Qdrant's strict mode refuses this filter or grouping ({cause}).")
        remedy = "Check the URL and `collection`."
        if status in (401, 403):
            remedy = "Set QDRANT_API_KEY to a key that may do this."
        return DatabaseError(f"Qdrant at {self.url} refused ({cause}). {remedy}")


def _make_client(url: str, timeout: int) -> QdrantClient:
    key = os.environ.get("QDRANT_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):  # the client's own error would show the key
        raise TernError("QDRANT_API_KEY holds characters that no key has. Set it again.")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:  # without `port=None`, an address that names no port would mean 6333
            client = QdrantClient(url=url, port=None, api_key=key or None, timeout=timeout, check_compatibility=False)
        except ValueError as error:
            raise TernError(f"{url} is no address: {error}") from error
    for warning in caught:
        log.warning("%s", warning.message)
    return client
