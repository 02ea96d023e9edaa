"""The server's access log: ASGI middleware that writes a line for each request on standard output."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from queue import Full, Queue
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger(__name__)

_STANDARD_OUTPUT = 1
_BACKLOG = 10_000


class AccessLog:
    """Logs neither the headers nor the query string, since they may contain a key.

    A separate thread does the writing, so that a pipe which nobody reads does not stop the server.
    """

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self.app = app
        self._keys = sorted(keys, key=len, reverse=True)  # one key may contain another
        self._has_dropped = False
        self._lines: Queue[str | None] = Queue(_BACKLOG)
        self._writer = threading.Thread(target=self._write, name="access log", daemon=True)
        self._writer.start()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()

        async def record_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._record(scope, message["status"], time.perf_counter() - start)
            await send(message)

        await self.app(scope, receive, record_and_send)

    def close(self) -> None:
        with suppress(Full):
            self._lines.put_nowait(None)
        self._writer.join(timeout=1)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        path = scope["path"]
        for key in self._keys:
            path = path.replace(key, "KEY")
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        client = quote(scope["client"][0], safe=":") if scope.get("client") else "-"
        try:
            self._lines.put_nowait(f"{now} {client} {scope['method']} {quote(path)} {status} {1e3 * seconds:.0f} ms\n")
        except Full:
            if not self._has_dropped:
                log.warning("Standard output is not being read, so the access log loses lines.")
            self._has_dropped = True

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):  # the reader has gone
                os.write(_STANDARD_OUTPUT, line.encode())  # `sys.stdout` has a lock, which an exit would wait for
