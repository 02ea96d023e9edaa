"""Runs a frozen network once for each photo or caption, and reads its output from the disk cache afterwards."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar, cast

import numpy as np
import torch
from torch import nn

from tern.runtime.batching import batches_of
from tern.runtime.cache_folder import cache_limit, format_size
from tern.runtime.disk_cache import CachedItems
from tern.runtime.distributed import rank, world_size
from tern.runtime.progress import progress
from tern.runtime.targets import describe, plain_defaults

log = logging.getLogger(__name__)

Output = TypeVar("Output")  # a batch of outputs, as the model takes it

_CHUNK = 2048  # the most items that a rank looks up and computes at once, while it fills the cache


@dataclass(frozen=True)
class CacheLookup(Generic[Output]):
    """All that is needed to read some items from the cache. It is small, and works without the network."""

    cache: CachedItems
    keys: list[bytes]
    decode: Callable[[list[bytes]], Output]

    def read(self) -> Output | None:
        """None if the cache lacks any of the items."""
        outputs = self.cache.get(self.keys)
        return None if None in outputs else self.decode(cast(list[bytes], outputs))


class CachedOutputs(Generic[Output]):
    """A network's output for each item of a list. Items are addressed by their `rows` in that list, and those with the
    same content are computed and stored once.

    A subclass provides the cache keys of the network and of each item, runs the network, and decodes the stored bytes.
    """

    kind: str  # the folder of the disk cache
    noun: str  # what the items are, for messages

    def __init__(self) -> None:
        self._has_announced = False

    def _size(self, rows: np.ndarray) -> int:
        """About how many bytes the outputs of these items take."""
        raise NotImplementedError

    def _network_key(self) -> str:
        """A key that covers everything that affects the outputs, other than the items themselves."""
        raise NotImplementedError

    def _item_keys(self, rows: np.ndarray) -> list[bytes]:
        raise NotImplementedError

    def _compute(self, rows: np.ndarray) -> Iterator[list[bytes]]:
        """The outputs of these items, in order, a batch at a time."""
        raise NotImplementedError

    def _decoder(self, rows: np.ndarray) -> Callable[[list[bytes]], Output]:
        """A function that makes a batch from these items' bytes. It must be picklable without the network."""
        raise NotImplementedError

    @cached_property
    def _cache(self) -> CachedItems:
        """The key is computed on first use, because loading a checkpoint may change the weights before then."""
        return CachedItems(self.kind, self._network_key())

    def __getitem__(self, rows: np.ndarray) -> Output:
        """The outputs of these items. Any that the cache lacks are computed and added to it."""
        keys = self._item_keys(rows)
        outputs = dict(zip(keys, self._cache.get(keys), strict=True))
        missing = self._distinct(rows[[outputs[key] is None for key in keys]])
        if len(missing) > 1 and not self._has_announced:
            self._has_announced = True
            log.info("Adding %s to the cache %s.", self.noun, self._cache.file)
        for computed in self._compute_and_store(missing):
            outputs.update(computed)
        return self._decoder(rows)([cast(bytes, outputs[key]) for key in keys])

    def lookup(self, rows: np.ndarray) -> CacheLookup[Output]:
        return CacheLookup(self._cache, self._item_keys(rows), self._decoder(rows))

    def fits(self, rows: np.ndarray) -> bool:
        """Whether the outputs of these items fit within the cache's size limit. Warns if not."""
        rows = self._distinct(rows)
        size = self._size(rows)
        if size > cache_limit():
            log.warning(
                "The activations of %s %s would take %s, more than TERN_CACHE_GB allows, so the frozen blocks run "
                "each time.",
                f"{len(rows):,}",
                self.noun,
                format_size(size),
            )
        return size <= cache_limit()

    def fill(self, rows: np.ndarray) -> None:
        """Compute and store the outputs of any of these items that are not cached yet.

        Each rank starts at a different chunk, so ranks that share a cache divide the work between them.
        """
        rows = self._distinct(rows)
        self._has_announced = True
        if not len(self._uncached(rows)):
            return
        size = format_size(self._size(rows))
        log.info("%s %s take %s in the cache %s.", f"{len(rows):,}", self.noun, size, self._cache.file)
        chunks = batches_of(rows, min(math.ceil(len(rows) / world_size()), _CHUNK))
        first = len(chunks) * rank() // world_size()
        with progress(f"Reading {self.noun}", len(rows)) as advance:
            for chunk in chunks[first:] + chunks[:first]:
                uncached = self._uncached(chunk)
                advance(len(chunk) - len(uncached))
                for outputs in self._compute_and_store(uncached):
                    advance(len(outputs))

    def _distinct(self, rows: np.ndarray) -> np.ndarray:
        """One row for each distinct item among these."""
        if not len(rows):
            return rows
        return np.array(list(dict(zip(self._item_keys(rows), rows, strict=True)).values()))

    def _uncached(self, rows: np.ndarray) -> np.ndarray:
        return rows[~np.array(self._cache.holds(self._item_keys(rows)), bool)] if len(rows) else rows

    @torch.no_grad()
    def _compute_and_store(self, rows: np.ndarray) -> Iterator[dict[bytes, bytes]]:
        """Yields each batch's outputs by their keys."""
        if not len(rows):
            return
        keys = self._item_keys(rows)
        done = 0
        for outputs in self._compute(rows):
            batch_keys = keys[done : done + len(outputs)]
            self._cache.put(batch_keys, outputs)
            done += len(outputs)
            yield dict(zip(batch_keys, outputs, strict=True))


def custom_arguments(backbone: nn.Module) -> str:
    """The part of a cache key for a custom backbone's arguments, such as the layer whose output it gives.

    It is empty for a built-in one, whose weights decide its output whichever folder they were loaded from.
    """
    if type(backbone).__module__.startswith("tern."):
        return ""
    return json.dumps(describe(plain_defaults(type(backbone))) | describe(backbone), sort_keys=True)
