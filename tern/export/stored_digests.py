"""Tells which images a collection lacks, has in another form, or should no longer have, in 25 bytes an image."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import xxhash

from tern.index.databases.writer import DIGEST_BYTES
from tern.index.items import Entries
from tern.io.quick_json import to_json

_HASH_BYTES = 16  # of an id: among a billion, two hashes of 8 bytes would often be equal
_ROW_BYTES = _HASH_BYTES + DIGEST_BYTES


def image_digests(entries: Entries, retypings: Mapping[str, int]) -> list[bytes]:
    """A hash of all that a collection stores of each image.

    It covers how often the image's fields were retyped, since a database then needs the same values again.
    """
    encoding = entries.encoding
    # Each hash is the seed of the next, which is quicker than a hash object for each image.
    hashes = list(map(xxhash.xxh3_64_intdigest, np.ascontiguousarray(encoding.vectors.numpy())))
    for ragged in (encoding.tokens, encoding.boxes):
        if ragged is not None:
            pairs = zip(ragged.to_bytes(), hashes, strict=True)
            hashes = [xxhash.xxh3_64_intdigest(values, seed) for values, seed in pairs]
    for name, count in sorted(retypings.items()):  # a database may give the record's keys back in another order
        for row, item in enumerate(entries.items):
            if name in item.fields:
                hashes[row] = xxhash.xxh3_64_intdigest(to_json([name, count]), hashes[row])
    return list(map(xxhash.xxh3_64_digest, map(to_json, map(tuple, entries.items)), hashes))


class StoredDigests:
    """The digests that a collection held when an upload began, and a mark on those whose ids the source has."""

    def __init__(self, batches: Iterable[Sequence[tuple[str, bytes]]]) -> None:
        rows = bytearray()
        for batch in batches:
            for image_id, digest in batch:  # an earlier release wrote longer digests
                rows += _id_hash(image_id) + digest[:DIGEST_BYTES].ljust(DIGEST_BYTES, b"\0")
        self._sorted = np.frombuffer(rows, f"S{_ROW_BYTES}")
        self._sorted.sort()
        self._bytes = self._sorted.view(np.uint8).reshape(-1, _ROW_BYTES)
        self._is_marked = np.zeros(len(self._sorted), bool)

    def __len__(self) -> int:
        return len(self._sorted)

    @property
    def unmarked_count(self) -> int:
        return len(self) - int(np.count_nonzero(self._is_marked))

    def mark(self, ids: Sequence[str]) -> list[bytes | None]:
        """Note that the source has these ids. Returns each one's stored digest, or None for a new id."""
        positions = self._positions(ids)
        self._is_marked[positions[positions >= 0]] = True
        return [self._bytes[row, _HASH_BYTES:].tobytes() if row >= 0 else None for row in positions.tolist()]

    def unmarked(self, ids: Sequence[str]) -> list[str]:
        """Those of `ids` that were stored, and that the source lacks."""
        rows = self._positions(ids).tolist()
        return [image_id for image_id, row in zip(ids, rows, strict=True) if row >= 0 and not self._is_marked[row]]

    def _positions(self, ids: Sequence[str]) -> np.ndarray:
        """[ids]: each one's row, or -1."""
        if not len(self):
            return np.full(len(ids), -1)
        hashes = np.frombuffer(b"".join(map(_id_hash, ids)), f"S{_HASH_BYTES}")
        positions = self._sorted.searchsorted(hashes.astype(self._sorted.dtype)).clip(max=len(self) - 1)
        is_found = (self._bytes[positions, :_HASH_BYTES] == hashes.view(np.uint8).reshape(-1, _HASH_BYTES)).all(1)
        return np.where(is_found, positions, -1)


def _id_hash(image_id: str) -> bytes:
    return xxhash.xxh3_128_digest(image_id.encode(errors="surrogatepass"))
