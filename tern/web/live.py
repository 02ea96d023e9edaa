"""Keeps a server on the newest state of an index, and warms up its models before they are needed."""

import logging
import threading
import time
from weakref import WeakSet

from fastapi import HTTPException
from PIL import Image

from tern.errors import describe_error
from tern.index.databases.errors import DatabaseError
from tern.index.location import EDITING, IndexLocation
from tern.index.opening import open_snapshot, require_local
from tern.index.queries import Query, SearchOptions
from tern.index.search import Searcher
from tern.models.dual_encoder import DualEncoder
from tern.web.settings import ServerSettings

log = logging.getLogger(__name__)

_MAX_WAIT_SECONDS = 1.0  # how long a request waits while another thread reloads the index, perhaps with a new model


class LiveIndex:
    """Follows an index, and keeps the last good searcher while a newer one cannot be opened. Thread-safe."""

    def __init__(self, location: IndexLocation, settings: ServerSettings) -> None:
        snapshot = open_snapshot(location, trust_code=settings.trust_code, for_server=True)
        if settings.writable:
            require_local(snapshot, EDITING)
        self.searcher = Searcher(
            snapshot.location, candidates=settings.candidates, trust_code=settings.trust_code, earlier=snapshot
        )
        self._opening_lock = threading.Lock()
        self._warming_lock = threading.Lock()
        self._warm_models: WeakSet[DualEncoder] = WeakSet()
        self._opening_error: str | None = None  # why the index cannot be read
        self.photo_model_error: str | None = None  # why the model for photos cannot be loaded
        self._last_check = 0.0  # when it began
        self._next_try = 0.0
        _warm_texts(self.searcher)

    def newest(self, *, wait: bool = False) -> Searcher:
        """The current searcher. Without `wait`, it may be the old one if another thread is slow to open the new one."""
        arrival = time.monotonic()
        if self._opening_lock.acquire(timeout=-1 if wait else _MAX_WAIT_SECONDS):
            try:
                # Requests that queued up share one check, which for a database is a round trip.
                if wait or (self._last_check <= arrival and time.monotonic() >= self._next_try):
                    self._refresh()
            finally:
                self._opening_lock.release()
        searcher = self.searcher
        if (reason := searcher.snapshot.why_unreadable()) is not None:
            raise HTTPException(503, reason)
        return searcher

    @property
    def is_warm(self) -> bool:
        return self.searcher.model in self._warm_models

    def warm_photos(self, searcher: Searcher) -> bool:
        """Load the image tower and run it once, unless it is warm or cannot read photos. Returns False on failure."""
        with self._warming_lock:
            try:
                if searcher.model not in self._warm_models and searcher.model.reads_photos:
                    searcher.encode([Query(photo=Image.new("RGB", (224, 224), "grey"))])
            except Exception as error:  # whatever it is, texts can still be searched
                cause = describe_error(error)
                if cause != self.photo_model_error:
                    log.warning("The model that reads photos cannot be run: %s", cause)
                self.photo_model_error = cause
                return False
            self._warm_models.add(searcher.model)
            self.photo_model_error = None
            return True

    def _refresh(self) -> None:
        start = self._last_check = time.monotonic()
        try:
            newer = self.searcher.refreshed()
            if newer.model is not self.searcher.model:
                _warm_texts(newer)
                self.warm_photos(newer)
        except Exception as error:  # a folder that is half removed or half written fails in many ways
            cause = describe_error(error)
            if cause != self._opening_error:
                is_readable = self.searcher.snapshot.why_unreadable() is None
                outcome = "Answering from the index as it last was." if is_readable else "Requests get a 503 for now."
                log.warning("%s %s", outcome, cause)
            self._opening_error = cause
            spent = time.monotonic() - start
            # Back off, or every request would load a model in vain. A database is asked at once, to see it return.
            if spent > _MAX_WAIT_SECONDS and not isinstance(error, DatabaseError):
                self._next_try = time.monotonic() + 10 * spent
            return
        if self._opening_error:
            log.info("The index can be read again.")
        self.searcher = newer
        self._opening_error = None
        self._next_try = 0.0


def _warm_texts(searcher: Searcher) -> None:
    """The first query sets the tokenizer up, which two threads must not do at once."""
    searcher.search([Query(text="a photo")], SearchOptions())
