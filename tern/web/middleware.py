"""ASGI middleware: checks of the host and the key, a path prefix, HEAD, security headers, and a limit on bodies."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tern.web.access import AccessPolicy
from tern.web.errors import KEY_REFUSAL, problem
from tern.web.settings import LOOPBACK_NAMES

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-site",  # other sites may not embed the photos
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",  # revalidate each time, since an update may change any answer
}


@dataclass
class AccessControl:
    """Refuses an unknown Host header or a missing key, before the body is read. The page and /health need no key."""

    app: ASGIApp
    hosts: Sequence[str]  # allowed besides the loopback names. If empty, any host is allowed
    policy: AccessPolicy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(HTTPConnection(scope)) if scope["type"] == "http" else None
        await (refusal or self.app)(scope, receive, send)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        path = _path_below_mount(request.scope)
        if path == "/health":  # a health probe knows neither the key nor the public name
            return None
        if self.hosts and not self._answers_to(request.headers.get("host", "")):
            return problem(
                400, "The server does not answer to this host's name. Start it with that as an allowed host."
            )
        if path == "/" or path.startswith("/page/") or self.policy.access_of(request):
            return None
        return problem(*KEY_REFUSAL)

    def _answers_to(self, host: str) -> bool:
        name = re.sub(r":\d+$", "", host.lower())
        for allowed in map(str.lower, (*self.hosts, *LOOPBACK_NAMES)):
            if name == allowed or (allowed.startswith("*") and name.endswith(allowed.removeprefix("*"))):
                return True
        return False


@dataclass
class PathPrefix:
    """Serves the app under `prefix`, whether the proxy forwards the prefix or strips it."""

    app: ASGIApp
    prefix: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        path = _path_below_mount(scope)
        if path == self.prefix:  # the page's relative links need the slash
            target = self.prefix.rpartition("/")[2] + "/"
            if scope["query_string"]:
                target += "?" + scope["query_string"].decode("latin-1")
            return await RedirectResponse(target)(scope, receive, send)
        root = scope.get("root_path", "") + self.prefix
        below = path.removeprefix(self.prefix) if path.startswith(f"{self.prefix}/") else path
        return await self.app({**scope, "root_path": root, "path": root + below}, receive, send)


@dataclass
class HeadAsGet:
    """Handles HEAD as GET. The ASGI server still sees the original HEAD, and so drops the response's body."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app({**scope, "method": "GET"} if scope.get("method") == "HEAD" else scope, receive, send)


@dataclass
class SecurityHeaders:
    """Adds the content security policy, and the other rules for browsers, to every response."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        await self.app(scope, receive, send_with_headers)


@dataclass
class BodyLimit:
    """Stops reading a body that is too long, even a chunked one. Starlette's own error does not name the limit."""

    app: ASGIApp
    max_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        declared = int(Headers(scope=scope).get("content-length", 0))
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            self._check(declared)
            message = await receive()
            received += len(message.get("body", b""))
            self._check(received)
            return message

        return await self.app(scope, receive_within_limit, send)

    def _check(self, length: int) -> None:
        if length > self.max_bytes:
            raise HTTPException(413, f"The upload is over {self.max_bytes / 1e6:g} MB. Send less at once.")


def _path_below_mount(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))
