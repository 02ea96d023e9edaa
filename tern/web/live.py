"""The index as it is now, with its models warm."""

import logging
import threading
import time
from pathlib import Path
from weakref import WeakSet

from PIL import Image

from tern.errors import describe_error
from tern.index.queries import Query, Request
from tern.index.search import Searcher
from tern.models.dual_encoder import DualEncoder

log = logging.getLogger(__name__)

_PATIENCE = 1.0  # seconds that a request waits for another to open an update, as of one with a new model


class LiveIndex:
    """Follows an index's folder, and keeps the last good searcher while that cannot be read. Threads may share it."""

    def __init__(self, folder: Path, trust_code: bool) -> None:
        self.searcher = Searcher(folder.absolute(), trust_code=trust_code)
        self._opening, self._warming = threading.Lock(), threading.Lock()
        self._warm: WeakSet[DualEncoder] = WeakSet()
        self._trouble: str | None = None  # why the folder cannot be read
        self.photo_trouble: str | None = None  # why the model for photos cannot be loaded
        self._next_try = 0.0
        _warm_texts(self.searcher)

    def newest(self, *, patient: bool = False) -> Searcher:
        if self._opening.acquire(timeout=-1 if patient else _PATIENCE):
            try:
                if patient or time.monotonic() >= self._next_try:
                    self._follow()
            finally:
                self._opening.release()
        return self.searcher

    @property
    def is_warm(self) -> bool:
        return self.searcher.model in self._warm

    def warm_photos(self, searcher: Searcher) -> bool:
        """Load and run the model that reads photos, if there is one and that is still to do. False if it fails."""
        with self._warming:
            try:
                if searcher.model not in self._warm and searcher.model.reads_photos:
                    searcher.encode([Query(photo=Image.new("RGB", (224, 224), "grey"))])
            except Exception as error:  # whatever it is, texts can still be searched
                if (cause := describe_error(error)) != self.photo_trouble:
                    log.warning("The model that reads photos cannot be run: %s", cause)
                self.photo_trouble = cause
                return False
            self._warm.add(searcher.model)
            self.photo_trouble = None
            return True

    def _follow(self) -> None:
        start = time.monotonic()
        try:
            newer = self.searcher.refreshed()
            if newer.model is not self.searcher.model:
                _warm_texts(newer)
                self.warm_photos(newer)
        except Exception as error:  # a folder that is half removed or half written fails in many ways
            if (cause := describe_error(error)) != self._trouble:
                log.warning("Answering from the index as it last was. %s", cause)
            self._trouble = cause
            if (spent := time.monotonic() - start) > _PATIENCE:  # or every request would load a model in vain
                self._next_try = time.monotonic() + 10 * spent
            return
        if self._trouble:
            log.info("The index can be read again.")
        self.searcher, self._trouble, self._next_try = newer, None, 0.0


def _warm_texts(searcher: Searcher) -> None:
    """The first query sets the tokenizer up, which two threads must not do at once."""
    searcher.search([Query(text="a photo")], Request())
