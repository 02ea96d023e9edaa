"""An API key, and the cookie that stands in for it where a browser cannot send a header, as for an `<img>`."""

import hmac
import time
from dataclasses import dataclass, field

from starlette.requests import HTTPConnection
from starlette.responses import Response

SESSION_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class ApiKey:
    """Checks a request's bearer token or session cookie.

    The cookie is an expiry time, signed with the key. So every worker accepts it, and changing the key revokes it.
    """

    secret: str = field(repr=False)

    def is_sent_by(self, request: HTTPConnection) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        # The comparison takes constant time. Comparing fixed-length signatures also hides the key's length.
        return scheme.lower() == "bearer" and hmac.compare_digest(self._sign(given.strip()), self._sign(self.secret))

    def has_session(self, request: HTTPConnection) -> bool:
        until, _, signature = request.cookies.get(self._cookie_name, "").partition(".")
        is_ours = hmac.compare_digest(signature.encode(), self._sign(f"read until {until}").encode())
        return is_ours and time.time() < int(until)

    def start_session(self, request: HTTPConnection, response: Response) -> None:
        until = int(time.time()) + SESSION_SECONDS
        signature = self._sign(f"read until {until}")
        value = f"{until}.{signature}"
        is_https = request.url.scheme == "https"
        # Without a path, the browser scopes the cookie to the directory of the public URL, so any proxy prefix works.
        response.set_cookie(self._cookie_name, value, path=None, secure=is_https, httponly=True, samesite="strict")

    def end_session(self, response: Response) -> None:
        response.set_cookie(self._cookie_name, max_age=0, path=None, httponly=True, samesite="strict")

    @property
    def _cookie_name(self) -> str:
        return f"tern-{self._sign('cookie name')[:8]}"  # per key, as browsers share cookies between a host's ports

    def _sign(self, message: str) -> str:
        return hmac.new(self.secret.encode(), message.encode(), "sha256").hexdigest()
