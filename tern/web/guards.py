"""Middleware for every request: security headers, and a limit on the body's size."""

from dataclasses import dataclass

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_BROWSER_RULES = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-site",  # other sites may not embed the photos
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # ask again each time, since an update may change any answer
}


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
