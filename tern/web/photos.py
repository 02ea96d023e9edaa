"""Decodes uploaded photos within limits, and makes and caches JPEG thumbnails of indexed ones."""

import hashlib
import io
import os
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from cachetools import LRUCache
from fastapi import HTTPException
from PIL import Image

from tern.errors import TernError
from tern.io.packed import file_on_disk
from tern.io.photos import DECODER_VERSION, DECODING_ERRORS, PHOTO_FORMATS, decode_photo, load_photo
from tern.web.schema import MAX_UPLOAD_PIXELS

_CACHE_BYTES = 64_000_000
_PREVIEW_SIDE = 1024
_NICENESS = 10  # not the lowest priority: on a busy machine such a thread would starve while it holds the GIL


def read_upload(file: BinaryIO, side: int | None = None) -> Image.Image:
    """Decode an uploaded photo, unless its header shows that it is too large."""
    try:
        return decode_photo(file, MAX_UPLOAD_PIXELS, side)
    except Image.DecompressionBombError:
        raise HTTPException(413, f"The photo has over {MAX_UPLOAD_PIXELS:,} pixels. Scale it down.") from None
    except TernError as error:
        raise HTTPException(413, f"{error}. Crop it.") from None
    except DECODING_ERRORS:
        raise HTTPException(415, f"The file is not a readable photo ({', '.join(PHOTO_FORMATS)}).") from None


def version_of(path: Path) -> str:
    """A hash of a photo's path, size and timestamps, for its ETag and as a key of the thumbnail cache."""
    status = file_on_disk(path).stat()
    stamp = f"{path!a} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {DECODER_VERSION}"
    return hashlib.sha256(stamp.encode()).hexdigest()


class Thumbnails:
    """Makes JPEG thumbnails on a few low-priority threads, so that searches come first, and keeps an LRU cache."""

    def __init__(self, max_bytes: int = _CACHE_BYTES) -> None:
        half_the_cores = (os.cpu_count() or 1) // 2
        self._workers = ThreadPoolExecutor(max(1, min(4, half_the_cores)), "thumbnail", _lower_thread_priority)
        self._cache: LRUCache[tuple[str, int], bytes] = LRUCache(max_bytes, len)
        self._lock = threading.Lock()

    def cached(self, version: str, side: int) -> bytes | None:
        with self._lock:
            return self._cache.get((version, side))

    def make(self, path: Path, version: str, side: int) -> Future[bytes]:
        """The photo as the model saw it, at most `side` pixels wide and high, and without its metadata."""
        return self._workers.submit(self._make, path, version, side)

    def preview(self, upload: BinaryIO) -> Future[bytes]:
        return self._workers.submit(lambda: _as_jpeg(read_upload(upload, _PREVIEW_SIDE), _PREVIEW_SIDE))

    def _make(self, path: Path, version: str, side: int) -> bytes:
        # Another request may have made the same thumbnail while this one was queued.
        jpeg = self.cached(version, side) or _as_jpeg(load_photo(path, side), side)
        with self._lock:
            self._cache[version, side] = jpeg
        return jpeg


def _as_jpeg(photo: Image.Image, side: int) -> bytes:
    photo.thumbnail((side, side))
    encoded = io.BytesIO()
    photo.save(encoded, "JPEG", quality=85)
    return encoded.getvalue()


def _lower_thread_priority() -> None:
    if sys.platform == "linux":  # on other systems, `nice` affects the whole process
        with suppress(OSError):
            os.nice(_NICENESS)
