"""When one rank fails, all stop, and the first prints why.

A rank that waits in a collective cannot notice that another has failed, and NCCL would wait until its timeout.
So each rank keeps a connection to the first, over which it says once how it ended, and a thread listens. The
system closes the connection of a rank that is killed.
"""

import logging
import os
import selectors
import socket
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from tern.errors import Interrupted, TernError, describe_error
from tern.runtime.placement import Placement
from tern.runtime.rendezvous import PATIENCE_SECONDS
from tern.runtime.signpost import listen

log = logging.getLogger(__name__)

_GRACE_SECONDS = 10  # for a rank to end by itself, and tidy up, once another has failed
_DONE = "done"


@contextmanager
def failing_together(place: Placement, store: dist.Store) -> Iterator[None]:
    """All ranks run the block, and leave it together. On the others, an error that the first reports `is_reported`."""
    lifeline = _Lifeline(place, store)
    try:
        yield
    except Interrupted:  # all ranks raise it at once
        lifeline.end(_DONE)
        raise
    except BaseException as error:
        is_input = isinstance(error, TernError | OSError)
        if not is_input:
            lifeline.listener.join(1)  # it may be no more than the echo of a rank that was killed
        heard_before = lifeline.failure
        cause = describe_error(error) if is_input else "".join(traceback.format_exception(error)).strip()
        lifeline.end(failure_of(place, cause))
        raise lifeline.marked(TernError(heard_before) if heard_before and not is_input else error)  # noqa: B904
    lifeline.end(_DONE)
    if lifeline.failure:
        raise lifeline.marked(TernError(lifeline.failure))


def failure_of(place: Placement, cause: str) -> str:
    return f"Rank {place.rank}, on {socket.gethostname()}: {cause}"


class _Lifeline:
    def __init__(self, place: Placement, store: dist.Store) -> None:
        self.is_first, self.peers = place.rank == 0, _connect(place, store)
        self.failure: str | None = None  # another rank's
        self.is_reported = False  # whether the first rank is there to print a failure
        self.has_left = threading.Event()
        self.listener = threading.Thread(target=self._listen, daemon=True)
        self.listener.start()

    def end(self, outcome: str) -> None:
        """Say how this rank ended, and wait for the job's outcome if that is still open."""
        self.has_left.set()
        if self.is_first and outcome == _DONE:
            self.listener.join()
            outcome = self.failure or _DONE
        self._tell(outcome)
        self.listener.join(None if outcome == _DONE else 2 * _GRACE_SECONDS * (not self.is_first))

    def marked(self, error: BaseException) -> BaseException:
        error.is_reported = self.is_reported  # type: ignore[attr-defined]
        return error

    def _listen(self) -> None:
        with selectors.DefaultSelector() as waiting:
            for rank, peer in self.peers.items():
                waiting.register(peer, selectors.EVENT_READ, rank)
            while waiting.get_map() and not self.failure:
                rank = waiting.select()[0][0].data
                waiting.unregister(self.peers[rank])
                if (outcome := _read(self.peers[rank])) != _DONE:
                    self.is_reported = bool(outcome) and not self.is_first
                    self.failure = outcome or f"Rank {rank} was killed, perhaps for want of memory."
        if self.failure:
            threading.Thread(target=self._stop_if_stuck, daemon=True).start()

    def _stop_if_stuck(self) -> None:
        if not self.has_left.wait(_GRACE_SECONDS):
            if not self.is_reported:
                log.error("%s", self.failure)
            self._tell(str(self.failure))
            os._exit(1)

    def _tell(self, outcome: str) -> None:
        for peer in self.peers.values():
            with suppress(OSError):  # it is gone
                peer.sendall(outcome.encode(errors="replace"))
                peer.shutdown(socket.SHUT_WR)


def _connect(place: Placement, store: dist.Store) -> dict[int, socket.socket]:
    """The first rank's connection to each other one, or another's to the first, by the rank at the far end."""
    if place.rank:
        peer = socket.create_connection((place.address, int(store.get("port"))))
        peer.sendall(place.rank.to_bytes(4))
        return {0: peer}
    with listen(place.address, 0) as server:
        server.settimeout(PATIENCE_SECONDS)
        store.set("port", str(server.getsockname()[1]))
        peers = [server.accept()[0] for _ in range(1, place.ranks)]
    return {int.from_bytes(peer.recv(4, socket.MSG_WAITALL)): peer for peer in peers}


def _read(peer: socket.socket) -> str:
    with suppress(OSError), peer.makefile(encoding="utf-8", errors="replace") as stream:
        return stream.read()
    return ""
