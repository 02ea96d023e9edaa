"""Hands out pieces of work to whichever rank is free, so that a slow rank holds up no other."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from tern.runtime.distributed import from_each_rank, rank, world_size
from tern.runtime.launch import shared_counter
from tern.runtime.progress import progress

T = TypeVar("T")


@contextmanager
def shared_work(
    pieces: Sequence[T], label: str, total: int, done: int = 0
) -> Iterator[tuple[Iterator[T], Callable[[int], None]]]:
    """Yield this rank's pieces, and a function to call with each amount of work done. Only counts pass between ranks.

    A piece is taken when it is asked for. Every rank must enter the block, and leaves it once all work is done.
    `label`, `total` and `done` are those of `progress`, which shows the work of all ranks.
    """
    add_taken = shared_counter()
    add_done = shared_counter()

    def local_pieces() -> Iterator[T]:
        number = rank()
        while number < len(pieces):
            yield pieces[number]
            number = world_size() + add_taken(1) - 1

    with progress(label, total, done) as show:
        shown = 0

        def advance(amount: int) -> None:
            nonlocal shown
            done_by_all = add_done(amount)
            show(done_by_all - shown)
            shown = done_by_all

        yield local_pieces(), advance
    from_each_rank(lambda: None)
