"""Lets an image's regions and its graph share one pass through a model."""

import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from PIL import Image

T = TypeVar("T")


class LastBatch(Generic[T]):
    """Calls `compute`, one thread at a time, unless the photos equal those of the last call."""

    def __init__(self, compute: Callable[[Sequence[Image.Image]], T]) -> None:
        self._compute, self._lock = compute, threading.Lock()
        self._photos: list[Image.Image] | None = None

    def __call__(self, photos: Sequence[Image.Image]) -> T:
        with self._lock:
            if list(photos) != self._photos:
                self._result, self._photos = self._compute(photos), list(photos)
            return self._result
