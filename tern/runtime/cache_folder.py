"""The folder of tern's disk cache: where it is, what it holds, and how it is kept within its size limit."""

import logging
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from tern.errors import TernError

log = logging.getLogger(__name__)

# Each kind of cached result has a subfolder.
KINDS = {
    "activations": "what frozen blocks gave for photos and captions",
    "text": "what frozen text encoders gave for captions",
    "relevance": "the matrices behind nDCG",
    "models": "the settings, tokenizers and hashes of pretrained models, ready to open",
    "parses": "the parsed captions from which wrong ones are made",
    "photos": "which photos have been found undamaged",
    "shards": "the captions, digests and places of the photos in tar and Parquet files",
}
_DEFAULT_GB = 20
_IN_USE_SECONDS = 3600  # a file that was used so lately may belong to a running command
# TERN_CACHE may name a folder that also holds the user's files. tern's have a long hash in their name.
_TERNS_FILE = re.compile(r"([\w-]+-)?[0-9a-f]{32,}\.[a-z-]+")


class CacheFile(NamedTuple):
    last_used: float  # as a Unix time
    size: int  # in bytes
    path: Path


def cache_root() -> Path:
    """`TERN_CACHE`, or else `tern` in the system's folder for a user's caches."""
    return Path(os.environ.get("TERN_CACHE") or user_cache_path("tern", appauthor=False))


def cache_limit() -> int:
    """`TERN_CACHE_GB`, in bytes."""
    setting = os.environ.get("TERN_CACHE_GB") or str(_DEFAULT_GB)
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", setting):
        raise TernError(f"TERN_CACHE_GB must be a number of gigabytes, such as {_DEFAULT_GB}; got {setting!r}.")
    return round(float(setting) * 1e9)


def cache_files(kinds: Iterable[str] = KINDS) -> list[CacheFile]:
    """The cache's files of these kinds, least recently used first."""
    files = []
    for kind in kinds:
        for path in (cache_root() / kind).glob("*"):
            if _TERNS_FILE.fullmatch(path.name):
                with suppress(FileNotFoundError):  # another command has just removed it
                    status = path.stat()
                    files.append(CacheFile(status.st_mtime, status.st_size, path))
    return sorted(files)


def mark_used(path: Path) -> None:
    """Put a file last in line for eviction."""
    with suppress(OSError):  # it is yet to be written, or the cache is read-only
        os.utime(path)


def evict() -> None:
    """Remove the least recently used files until the cache is within its limit, but none that may be in use."""
    files = cache_files()
    excess = sum(file.size for file in files) - cache_limit()
    for file in files:
        if excess <= 0 or file.last_used > time.time() - _IN_USE_SECONDS:
            return
        with suppress(OSError):  # gone already, or another user's
            file.path.unlink()
            excess -= file.size
            log.info("Removed %s (%s) from the cache, which keeps to TERN_CACHE_GB.", file.path, format_size(file.size))


def format_size(size: int) -> str:
    """A number of bytes, for a message.

    >>> format_size(0), format_size(21_400), format_size(1_806_336_000)
    ('0 kB', '21 kB', '1.8 GB')
    """
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    if size >= 1e6:
        return f"{size / 1e6:.0f} MB"
    return f"{size / 1e3:.0f} kB"
