"""Prefetching: a `map` whose threads prepare the next items, such as photos, while the caller uses this one."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
F = TypeVar("F")
R = TypeVar("R")


def map_ahead(
    fetch: Callable[[T], F], finish: Callable[[F], R], items: Iterable[T], threads: int, ahead: int
) -> Generator[Future[R], None, None]:
    """A future of `finish(fetch(item))` for each item, in order. At most `ahead` are begun before they are asked for.

    Items are fetched one after another, and finished in parallel.
    """

    def work(item: T, turn: threading.Event, next_turn: threading.Event) -> R:
        turn.wait()  # tasks start in order, so the one before is under way
        try:
            fetched = fetch(item)
        finally:
            next_turn.set()
        return finish(fetched)

    pool = ThreadPoolExecutor(threads, "photos")
    begun: deque[Future[R]] = deque()
    turn = threading.Event()  # set when the next item may be fetched
    turn.set()
    try:
        _start_single_threaded(pool, threads)
        for item in items:
            next_turn = threading.Event()
            begun.append(pool.submit(work, item, turn, next_turn))
            turn = next_turn
            if len(begun) > ahead:
                yield begun.popleft()
        while begun:
            yield begun.popleft()
    finally:
        pool.shutdown(cancel_futures=True)


def _start_single_threaded(pool: ThreadPoolExecutor, threads: int) -> None:
    """Limit PyTorch to one core in each of the pool's threads, where it would start as many as the machine has."""
    callers_threads = torch.get_num_threads()
    all_started = threading.Barrier(threads)

    def start(_: int) -> None:
        torch.get_num_threads()  # a thread's first call takes over the process's setting
        torch.set_num_threads(1)
        all_started.wait()

    try:
        list(pool.map(start, range(threads)))
    finally:
        all_started.abort()
        torch.set_num_threads(callers_threads)  # each thread has its setting, but new ones copy the latest
