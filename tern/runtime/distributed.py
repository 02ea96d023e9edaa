"""Divides work between the ranks of a torch.distributed process group. Without a group, one rank does it all."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar, cast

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
    """Whether this is rank 0, which writes files and prints."""
    return rank() == 0


def sharded_map(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`map`, with each rank computing its `local_shard` of the items. Every rank gets every result, in order.

    Each item is computed once and as it would be on one rank, so the number of ranks changes no result.
    """
    for one_per_rank in batches_of(items, world_size()):
        if rank() < len(one_per_rank):
            yield from _run_and_gather(partial(function, one_per_rank[rank()]))
        else:
            yield from _run_and_gather(None)


def local_shard(items: Sequence[T]) -> Sequence[T]:
    """This rank's part of the items: every `world_size()`-th, starting at its rank."""
    return items[rank() :: world_size()]


def from_leader(function: Callable[[], R]) -> R:
    """Call `function` on rank 0 alone. Every rank waits for it and gets its result."""
    if world_size() == 1:
        return function()
    result: list[Any] = [None]

    def keep_result() -> None:
        result[0] = function()

    _run_and_gather(keep_result if is_leader() else None)
    # Gathering the result would make room for it once for each rank, on every rank's GPU.
    dist.broadcast_object_list(result, src=0)
    return cast(R, result[0])


def from_each_rank(function: Callable[[], R]) -> list[R]:
    """Call `function` on every rank. Each waits for all, and gets their results in order."""
    return _run_and_gather(function)


def _run_and_gather(work: Callable[[], R] | None) -> list[R]:
    """Run this rank's `work`, if any, and gather all ranks' results. An input error on one is raised on all."""
    if world_size() == 1:
        return [work()] if work else []
    local_outcome: list[R] | Exception
    try:
        local_outcome = [work()] if work else []
    except (TernError, OSError) as error:
        local_outcome = error
    outcomes: list[Any] = [None] * world_size()
    dist.all_gather_object(outcomes, local_outcome)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return [result for outcome in outcomes for result in outcome]
