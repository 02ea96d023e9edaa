"""Keeps the encodings of recent query texts. Encoding is most of a search's time, and users repeat their queries.

An encoding depends on nothing but the model and the text. So the cache outlasts changes to the index without going
stale, serves every page and filter of a query, and holds nothing of one caller's results that another could get.
"""

import threading
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from cachetools import LRUCache

from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.retriever import Retriever

_MAX_BYTES = 32_000_000  # for each model
_OVERHEAD_BYTES = 1000  # of an entry's Python objects

_caches: WeakKeyDictionary[DualEncoder, LRUCache[str, Encoding]] = WeakKeyDictionary()
_lock = threading.Lock()


def encode_query_texts(model: DualEncoder, texts: Sequence[str]) -> dict[str, Encoding]:
    """The encoding of each distinct text. Those that are not cached go through the model together."""
    with _lock:
        cache = _caches.setdefault(model, LRUCache(_MAX_BYTES, _size_in_bytes))
        encodings = {text: cache[text] for text in texts if text in cache}
    new_texts = [text for text in dict.fromkeys(texts) if text not in encodings]
    if not new_texts:
        return encodings
    batch = model.for_search(Retriever(model).encode_texts(new_texts))
    # A copy, since a slice would keep its whole batch in memory.
    new_encodings = {text: batch[row : row + 1].map(torch.clone) for row, text in enumerate(new_texts)}
    with _lock:
        cache.update(new_encodings)
    return encodings | new_encodings


def _size_in_bytes(encoding: Encoding) -> int:
    return _OVERHEAD_BYTES + encoding.vectors.nbytes + (encoding.tokens.values.nbytes if encoding.tokens else 0)
