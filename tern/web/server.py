"""`tern serve`: listens on a port, generates a key if there is none, and runs the app under uvicorn."""

import errno
import ipaddress
import logging
import os
import secrets
import socket
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from tern.errors import TernError
from tern.index.location import IndexLocation
from tern.runtime.devices import log_devices
from tern.web.access_log import AccessLog
from tern.web.app import assemble, log_public_fields
from tern.web.live import LiveIndex
from tern.web.service import Service
from tern.web.settings import KEY_VARIABLE, ServerSettings

log = logging.getLogger(__name__)


def serve(index: IndexLocation, host: str, port: int, settings: ServerSettings, *, access_log: bool) -> None:
    """Serve until interrupted. Port 0 is any free one."""
    if settings.key is None:
        settings = replace(settings, generated_key=secrets.token_hex(24))
    with listen(host, port) as listener, suppress(KeyboardInterrupt), ExitStack() as stack:
        server = create_server(index, listener, settings)
        if access_log:
            app = cast(ASGIApp, server.config.app)
            server.config.app = stack.enter_context(closing(AccessLog(app, settings.secrets)))
        server.run([listener])


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (socket.gaierror, UnicodeError):
        raise TernError(f"{host!r} is not an address. Give `host` one of this computer's.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise TernError(f"Port {port} is in use. Give another with `port`, or 0 for any free one.") from None
        raise TernError(f"Cannot listen on port {port} of {host}: {os.strerror(error.errno or 0)}.") from None
    # asyncio sets TCP_NODELAY only on sockets that it creates. Without it, each response waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_server(index: IndexLocation, listener: socket.socket, settings: ServerSettings) -> uvicorn.Server:
    live = LiveIndex(index, settings)
    address, port = listener.getsockname()[:2]
    host = f"[{address}]" if listener.family == socket.AF_INET6 else address
    on_loopback = ipaddress.ip_address(address).is_loopback
    is_private = on_loopback and not (settings.allowed_hosts or settings.root)  # either setting implies a proxy
    if on_loopback:  # check the Host header, or any site could read the responses through DNS rebinding
        settings = replace(settings, allowed_hosts=(*settings.allowed_hosts, host))
    service = Service(live, settings)
    config = uvicorn.Config(assemble(service), log_config=None, access_log=False, ws="none")
    url = f"http://{host}:{port}{settings.root}/"
    log.info("Serving %s images at %s", f"{len(live.searcher):,}", url)  # a script that asks for port 0 reads this line
    if settings.generated_key:  # in the fragment, which a browser sends to no server or proxy
        log.info("Your own link, which also shows private fields: %s#key=%s", url, settings.generated_key)
    log_devices(live.searcher.model.device)
    log_public_fields(service)
    if not is_private and not settings.needs_key:
        log.warning("Whoever reaches this server can search and see the photos without a key. Set %s.", KEY_VARIABLE)
    return uvicorn.Server(config)
