"""Where results that can be computed again are kept, and how much of them."""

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

KINDS = {
    "activations": "what frozen blocks gave for the photos and captions of a fine-tuning",
    "text": "what frozen text encoders gave for captions",
    "relevance": "the matrices behind nDCG",
    "models": "the settings, tokenizers and hashes of pretrained models, ready to open",
}
_DEFAULT_GB = 20
_IN_USE_SECONDS = 3600  # a file that was used so lately may belong to a running command
_OWN_FILE = re.compile(r"([\w-]+-)?[0-9a-f]{32,}\.(sqlite|sqlite-journal|npy|npz)")  # TERN_CACHE may hold others


class Entry(NamedTuple):
    used: float  # when last
    size: int
    file: Path


def cache_root() -> Path:
    """`TERN_CACHE`, or the user's cache."""
    # Where tern 0.1 put it on every system. It differs from the usual place on macOS and Windows.
    earlier = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tern")
    root = os.environ.get("TERN_CACHE") or (earlier if earlier.is_dir() else user_cache_path("tern", appauthor=False))
    return Path(root)


def cache_folder(name: str) -> Path:
    """The folder for one kind of cached result."""
    folder = cache_root() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cache_limit() -> int:
    """In bytes."""
    setting = os.environ.get("TERN_CACHE_GB") or str(_DEFAULT_GB)
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", setting):
        raise TernError(f"TERN_CACHE_GB must be a number of gigabytes, such as {_DEFAULT_GB}; got {setting!r}.")
    return round(float(setting) * 1e9)


def entries(kinds: Iterable[str] = KINDS) -> list[Entry]:
    """tern's own files, from the longest unused."""
    found = []
    for file in (file for kind in kinds for file in (cache_root() / kind).glob("*") if _OWN_FILE.fullmatch(file.name)):
        with suppress(FileNotFoundError):  # another command has just removed it
            facts = file.stat()
            found.append(Entry(facts.st_mtime, facts.st_size, file))
    return sorted(found)


def mark_used(file: Path) -> None:
    with suppress(OSError):  # it is yet to be written, or the cache is read-only
        os.utime(file)


def prune() -> None:
    """Remove the files that have lain unused longest until the cache is within its limit, but none that is in use."""
    held = entries()
    excess = sum(entry.size for entry in held) - cache_limit()
    for used, size, file in held:
        if excess <= 0 or used > time.time() - _IN_USE_SECONDS:
            return
        with suppress(OSError):  # gone already, or another user's
            file.unlink()
            excess -= size
            log.info("Removed %s (%s) from the cache, which keeps to TERN_CACHE_GB.", file, in_units(size))


def in_units(size: int) -> str:
    """
    >>> in_units(0), in_units(21_400), in_units(1_806_336_000)
    ('0 kB', '21 kB', '1.8 GB')
    """
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
