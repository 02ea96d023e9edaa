"""An indexed image or caption, and a batch of them with their vectors: what sources yield and segments store."""

import itertools
import pickle
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np

from tern.data.digests import short_digest
from tern.data.reranker_data import RerankerData
from tern.index.stamps import FeatureStamp
from tern.models.encoding import Encoding

SHA256_DIGITS = 32  # an item records only this prefix of the hexadecimal hash


class Item(NamedTuple):
    """All that an index knows of an image or a caption, except its vectors."""

    id: str
    file: str | None = None  # the photo, relative to the index's photo folder
    stamp: str | None = None  # changes when the photo does: the text of a `PhotoStamp` or a `FeatureStamp`
    text: str | None = None  # of a caption
    image: str | None = None  # the id of a caption's image
    fields: Mapping[str, Any] = {}  # of the image, or of a caption's image
    sha256: str | None = None  # a prefix of the hash of the photo's bytes, by which a copy is recognised
    is_added: bool = False  # whether it came from `Index.add`; an update from the source then leaves it alone
    is_copied: bool = False  # whether `file` lies in the index's folder, and is relative to that
    overridden: Sequence[str] = ()  # the sorted names of the fields that `Index.update` has set or removed


class PackedItems(Sequence[Item]):
    """Millions of items in one buffer in memory, which takes a quarter of what their Python objects would.

    >>> items = PackedItems(Item(str(number), fields={"price": number}) for number in range(3))
    >>> items[-1].fields, [item.id for item in items[:2]]
    ({'price': 2}, ['0', '1'])
    """

    def __init__(self, items: Iterable[Item]) -> None:
        self._buffer = bytearray()
        self._offsets = array("q", [0])
        for item in items:
            self._buffer += pickle.dumps(tuple(item))
            self._offsets.append(len(self._buffer))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __iter__(self) -> Iterator[Item]:
        return itertools.starmap(self._unpack, itertools.pairwise(self._offsets))

    @overload
    def __getitem__(self, key: int) -> Item: ...

    @overload
    def __getitem__(self, key: slice) -> list[Item]: ...

    def __getitem__(self, key: int | slice) -> Item | list[Item]:
        chosen = range(len(self))[key]
        if isinstance(chosen, range):
            return [self._unpack(self._offsets[position], self._offsets[position + 1]) for position in chosen]
        return self._unpack(self._offsets[chosen], self._offsets[chosen + 1])

    def _unpack(self, start: int, end: int) -> Item:
        return Item._make(pickle.loads(self._buffer[start:end]))


@dataclass(frozen=True)
class Entries:
    """A batch of items with their encodings."""

    items: Sequence[Item]
    encoding: Encoding
    reranker_data: RerankerData = field(default_factory=RerankerData)


def photo_of(item: Item, index: Path, photo_folder: Path | None) -> Path | None:
    """The photo of an image or of a caption, where the index knows it."""
    if item.is_copied or (item.is_added and photo_folder is None):
        return index.resolve() / str(item.file)
    return photo_folder / item.file if photo_folder and item.file else None


def item_digests(items: Sequence[Item]) -> np.ndarray:
    """uint64 [items, 2]: the digests of each photo and of its stored features, as a run records them for its data."""
    digests = np.empty((len(items), 2), np.uint64)
    for position, item in enumerate(items):
        stamp = FeatureStamp.parse(item.stamp)
        digests[position, 0] = short_digest(item.sha256)
        digests[position, 1] = short_digest(stamp.features_digest if stamp else None)
    return digests
