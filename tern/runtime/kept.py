"""Keeps what is slow to find out about some files, for later commands, until one of those files changes."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from tern import __version__
from tern.io.files import replacing_file
from tern.runtime.cache import cache_folder, mark_used

Facts = dict[str, Any]  # each is an array, or else JSON
_Stamps = dict[str, list[int]]


def kept(label: str, files: Callable[[], Iterable[Path]], find_out: Callable[[], Facts]) -> Facts:
    """What `find_out` gives, from the cache if it has run on the same `files`. These lie in one folder, and
    `find_out` may download them. A cache that cannot be read or written costs only time."""
    if before := _stamps(files()):
        with suppress(OSError, ValueError, LookupError, EOFError, BadZipFile), np.load(_entry(label, before)) as entry:
            stamps, versions, plain = json.loads(entry["json"].tobytes())
            if (stamps, versions) == (before, _versions()):
                mark_used(_entry(label, before))
                return dict(plain) | {name: entry[name] for name in entry if name != "json"}
    facts = find_out()
    if (after := _stamps(files())) and before.items() <= after.items():
        arrays: Facts = {name: fact for name, fact in facts.items() if isinstance(fact, np.ndarray)}
        text = json.dumps([after, _versions(), {name: facts[name] for name in facts if name not in arrays}])
        with suppress(OSError), replacing_file(_entry(label, after)) as draft:
            np.savez(draft, json=np.frombuffer(text.encode(), np.uint8), **arrays)
    return facts


def _stamps(files: Iterable[Path]) -> _Stamps:
    """Unlike the time of modification, that of the last change cannot be set back."""
    found = {str(file.absolute()): file.stat() for file in files if file.is_file()}
    return {name: [own.st_size, own.st_mtime_ns, own.st_ctime_ns] for name, own in found.items()}


def _entry(label: str, stamps: _Stamps) -> Path:
    """Named for the folder, so that new facts replace stale ones."""
    name = hashlib.sha256(os.fsencode(Path(min(stamps)).parent / label)).hexdigest()
    return cache_folder("models") / f"{name}.npz"


@cache
def _versions() -> list[str]:
    return [__version__, version("transformers"), version("tokenizers")]
