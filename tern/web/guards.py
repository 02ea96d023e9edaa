"""Middleware for every request: the host and the key, a path prefix, HEAD, security headers, and the body's size."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tern.web.keys import Key
from tern.web.problems import problem
from tern.web.settings import LOOPBACK_NAMES

_BROWSER_RULES = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-site",  # other sites may not embed the photos
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",  # ask again each time, since an update may change any answer
}


@dataclass
class Gate:
    """Refuses a foreign host's name or a missing key, before any body is read. Only what holds no data is open."""

    app: ASGIApp
    hosts: Sequence[str]  # besides loopback's; none means any
    key: Key | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(HTTPConnection(scope)) if scope["type"] == "http" else None
        await (refusal or self.app)(scope, receive, send)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        if (path := _own_path(request.scope)) == "/health":  # a probe knows neither the key nor the public name
            return None
        if self.hosts and not self._answers_to(request.headers.get("host", "")):
            return problem(400, "The server does not answer to this host's name. Start it with --allowed-host NAME.")
        if self.key is None or path == "/" or path.startswith("/page/") or self.key.is_sent_by(request):
            return None
        if not self.key.has_session(request):
            detail = "The key is missing or wrong. Send the header `Authorization: Bearer KEY`."
            return problem(401, detail, {"WWW-Authenticate": "Bearer"})
        if request.scope["method"] not in ("GET", "POST") or path == "/api/session":  # no other POST changes anything
            return problem(403, "The page's cookie allows only reading. Send the header `Authorization: Bearer KEY`.")
        return None

    def _answers_to(self, host: str) -> bool:
        name = re.sub(r":\d+$", "", host.lower())
        known = map(str.lower, (*self.hosts, *LOOPBACK_NAMES))
        return any(name.endswith(own[1:]) if own.startswith("*") else name == own for own in known)


@dataclass
class Prefix:
    """Serves below `prefix`, whether a proxy passes it on or strips it."""

    app: ASGIApp
    prefix: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        if (path := _own_path(scope)) == self.prefix:  # the page's relative links need the slash
            query = scope["query_string"].decode("latin-1")
            target = f"{self.prefix.rpartition('/')[2]}/{'?' * bool(query)}{query}"
            return await RedirectResponse(target)(scope, receive, send)
        root = scope.get("root_path", "") + self.prefix
        below = path.removeprefix(self.prefix) if path.startswith(f"{self.prefix}/") else path
        return await self.app({**scope, "root_path": root, "path": root + below}, receive, send)


@dataclass
class HeadAsGet:
    """The ASGI server, which still sees a HEAD, leaves the body out."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app({**scope, "method": "GET"} if scope.get("method") == "HEAD" else scope, receive, send)


@dataclass
class BrowserRules:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_rules(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_BROWSER_RULES)
            await send(message)

        await self.app(scope, receive, send_with_rules)


@dataclass
class BodyLimit:
    """Stops reading a body that is too long, also a chunked one. Starlette's own refusal does not name the limit."""

    app: ASGIApp
    most: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        declared, received = int(Headers(scope=scope).get("content-length", 0)), 0

        async def receive_within_limit() -> Message:
            nonlocal received
            self._check(declared)
            message = await receive()
            received += len(message.get("body", b""))
            self._check(received)
            return message

        return await self.app(scope, receive_within_limit, send)

    def _check(self, length: int) -> None:
        if length > self.most:
            raise HTTPException(413, f"The upload is over {self.most / 1e6:g} MB. Send a smaller photo.")


def _own_path(scope: Scope) -> str:
    """The path below where the app is mounted."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))
