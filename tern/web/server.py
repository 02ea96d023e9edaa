"""Listens on a port and serves an index there."""

import errno
import ipaddress
import logging
import os
import socket
from contextlib import suppress
from pathlib import Path

import uvicorn

from tern.errors import TernError
from tern.index.search import Request, Searcher
from tern.runtime.devices import log_devices
from tern.web.app import create_app

log = logging.getLogger(__name__)


def serve(index: Path, host: str, port: int, trust_code: bool) -> None:
    """Serve until interrupted. Port 0 is any free one."""
    with listen(host, port) as listener, suppress(KeyboardInterrupt):
        create_server(index, listener, trust_code).run([listener])


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (socket.gaierror, UnicodeError):
        raise TernError(f"{host!r} is not an address. Give --host one of this computer's.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise TernError(f"Port {port} is in use. Give another with --port, or 0 for any free one.") from None
        raise TernError(f"Cannot listen on port {port} of {host}: {os.strerror(error.errno or 0)}.") from None
    # asyncio sets this only on sockets of its own making, and without it each answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_server(index: Path, listener: socket.socket, trust_code: bool = False) -> uvicorn.Server:
    searcher = Searcher(index, trust_code=trust_code)
    # The first query sets the tokenizer up, which two threads must not do at once.
    searcher.search(["a photo"], Request())
    address, port = listener.getsockname()[:2]
    host = f"[{address}]" if listener.family == socket.AF_INET6 else address
    if ipaddress.ip_address(address).is_loopback:
        hosts = [host, "localhost"]  # or any site could read the answers, by pointing its own name at this address
    else:
        hosts = ["*"]
        log.warning("There is no login: whoever can reach port %d can search the index and see its photos.", port)
    config = uvicorn.Config(create_app(searcher, hosts), log_config=None, access_log=False, ws="none")
    log.info("Serving %s images at http://%s:%d/", f"{len(searcher):,}", host, port)
    log_devices(searcher.model.device)  # second, since a script that gives --port 0 reads the first line
    return uvicorn.Server(config)
