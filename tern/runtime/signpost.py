"""How the tasks of `srun` find the first one's port. Slurm gives a step none, and any that they agree on may be taken.

So the first task takes whichever of a few ports is free, and there tells each caller its step and the port to meet
at. The others try all of them and send nothing, which neither troubles another program nor joins another job.
"""

import socket
import threading
import time
from contextlib import suppress
from functools import cache

from tern.runtime.placement import LOOPBACK

_SECONDS_FOR_AN_ANSWER = 2.0
_SECONDS_AMONG_STRANGERS = 20.0  # so long, since they may be an earlier step that is ending


def listen(address: str, port: int) -> socket.socket:
    """A server for those who know this node as `address`. Port 0 is any free one."""
    host = LOOPBACK if address == LOOPBACK else ""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)


@cache  # it stands until the program ends, for all jobs of a sweep
def put_up(address: str, ports: tuple[int, ...], step: str, meeting_port: int) -> None:
    for port in ports:
        with suppress(OSError):
            server = listen(address, port)
            threading.Thread(target=_answer, args=(server, f"tern {step} {meeting_port}\n"), daemon=True).start()
            return
    raise ConnectionError("Another program is listening.")


def look_up(address: str, ports: tuple[int, ...], step: str, seconds: float) -> int:
    """Wait for the first task to say at which port the ranks of `step` meet."""
    start = last_vacant = time.monotonic()
    while time.monotonic() - start < seconds:
        for port in ports:
            if (said := _hear(address, port)) is None:
                last_vacant = time.monotonic()
                continue
            name, _, meeting_port = said.rpartition(" ")
            if name == f"tern {step}":
                return int(meeting_port)
        if time.monotonic() - last_vacant > _SECONDS_AMONG_STRANGERS:
            raise ConnectionError("Another program is listening.")
        time.sleep(0.2)
    raise ConnectionError(f"The first rank did not answer in {seconds} seconds.")


def _answer(server: socket.socket, line: str) -> None:
    while True:
        with suppress(OSError), server.accept()[0] as caller:
            caller.sendall(line.encode())


def _hear(address: str, port: int) -> str | None:
    """What the program at a port says unasked, which may be nothing; None if no program is there."""
    said = None
    with suppress(OSError), socket.create_connection((address, port), _SECONDS_FOR_AN_ANSWER) as peer:
        said = ""
        with peer.makefile(encoding="ascii", errors="replace") as stream:
            said = stream.readline(100)
    return said
