"""Matrices kept on disk under a digest of everything that decides their values.

An entry is an ordinary .npy file followed by the CRC-32 of its bytes, which NumPy ignores.
"""

import hashlib
import io
import json
import logging
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import numpy as np
from filelock import FileLock

from tern import language
from tern.io.files import replacing_file
from tern.runtime.cache import cache_folder, mark_used, prune
from tern.runtime.progress import progress

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = 4
_READ_BYTES = 1 << 20


def cached_matrix(
    label: str, *, inputs: object, shape: tuple[int, int], compute: Callable[[], Iterable[np.ndarray]]
) -> np.ndarray:
    """The float32 matrix that `inputs` (anything JSON can hold) decide, mapped read-only.

    `compute` gives it as consecutive blocks of rows, and is called only if the cache has no sound copy.
    """
    key = hashlib.sha256(json.dumps([_code_digest(), inputs]).encode()).hexdigest()[:32]
    entry = cache_folder("relevance") / f"{label.lower()}-{key}.npy"
    mark_used(entry)
    if not _is_sound(entry):
        with FileLock(entry.with_name(f".{entry.name}.computing")):
            if not _is_sound(entry):  # the process that we waited for may have written it
                if entry.exists():
                    log.warning("%s is damaged, so it is computed again.", entry)
                log.info("Computing %s for %d captions and %d images; later runs reuse it.", label, *shape)
                _write(entry, label, shape, compute())
                prune()
    return np.load(entry, mmap_mode="r")


def digest(files: Iterable[Path]) -> str:
    """The SHA-256 of the files' bytes, one file after another."""
    sha256 = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: sha256)
    return sha256.hexdigest()


@cache
def _code_digest() -> str:
    """A hash of the relevance and parser code, so that editing a rule invalidates the cache without a version bump."""
    files = (*Path(__file__).parent.rglob("*"), *Path(language.__file__).parent.iterdir())
    return digest(sorted(file for file in files if file.suffix in (".py", ".xz")))


def _write(entry: Path, label: str, shape: tuple[int, int], blocks: Iterable[np.ndarray]) -> None:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    checksum = zlib.crc32(header.getvalue())
    # Plain writes: through a memory map, a full disk would kill the process instead of raising OSError.
    with replacing_file(entry) as draft, draft.open("wb") as stream, progress(label, shape[0]) as advance:
        stream.write(header.getvalue())
        for block in blocks:
            cells = np.ascontiguousarray(block, "<f4").data
            stream.write(cells)
            checksum = zlib.crc32(cells, checksum)
            advance(len(block))
        stream.write(checksum.to_bytes(_CHECKSUM_BYTES))


def _is_sound(entry: Path) -> bool:
    if not entry.is_file():
        return False
    checksum, length = 0, entry.stat().st_size - _CHECKSUM_BYTES
    with entry.open("rb") as stream:
        for start in range(0, length, _READ_BYTES):
            checksum = zlib.crc32(stream.read(min(_READ_BYTES, length - start)), checksum)
        return length > 0 and stream.read() == checksum.to_bytes(_CHECKSUM_BYTES)
