"""Sharing work between the ranks of a torch.distributed group. Without a group, one rank does it all."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from tern.errors import TernError
from tern.runtime.batching import batches_of

T = TypeVar("T")
R = TypeVar("R")


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def is_leader() -> bool:
    """Whether this is the rank that writes files and prints."""
    return rank() == 0


def sharded_map(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`map`, with the ranks taking turns. Every rank gets every result, in order.

    Each item is computed once and as it would be on one rank, so the number of ranks changes no result.
    """
    for turn in batches_of(items, world_size()):
        yield from _exchange(partial(function, turn[rank()]) if rank() < len(turn) else None)


def own_share(items: Sequence[T]) -> Sequence[T]:
    """The items that `sharded_map` gives to this rank."""
    return items[rank() :: world_size()]


def from_leader(function: Callable[[], R]) -> R:
    """Call `function` on rank 0 alone. Every rank waits for it and gets its result."""
    return _exchange(function if is_leader() else None)[0]


def from_each_rank(function: Callable[[], R]) -> list[R]:
    """Call `function` on every rank. Each waits for all, and gets their results in order."""
    return _exchange(function)


def _exchange(work: Callable[[], R] | None) -> list[R]:
    """Run this rank's `work`, if any, and gather all ranks' results. An input error on one is raised on all."""
    if world_size() == 1:
        return [work()] if work else []
    own: list[R] | Exception
    try:
        own = [work()] if work else []
    except (TernError, OSError) as error:
        own = error
    outcomes: list[Any] = [None] * world_size()
    dist.all_gather_object(outcomes, own)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return [result for outcome in outcomes for result in outcome]
