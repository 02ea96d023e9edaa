"""Reads batches ahead of the model, in `DataLoader` workers. Any failure of one reaches the training process."""

import multiprocessing
import pickle
import sys
import traceback
from collections.abc import Callable, Generator, Iterable
from functools import cached_property
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from tern.errors import TernError
from tern.runtime.signals import ignore_signals_in_worker

Plan = TypeVar("Plan")
Result = TypeVar("Result")

_WORKERS_FOR_A_GPU = 2
_ADVICE = "Lower data.workers or data.batch_size, or give data.workers=0 to read in the training process."


def prefetched(
    read: Callable[[Plan], Result], plans: Iterable[Plan], workers: int | None, device: torch.device
) -> Generator[Result, None, None]:
    """`map(read, plans)`, computed ahead in `workers` processes. The default is two for a GPU, and none for a CPU.

    `read` and the plans must be picklable. The plans are made in this process, a few ahead of the results. Close the
    generator to stop the workers.
    """
    on_gpu = device.type == "cuda"
    if workers is None:
        workers = _WORKERS_FOR_A_GPU if on_gpu else 0
    if not workers:
        yield from DataLoader(_Reader(read), batch_size=None, sampler=plans, collate_fn=_unchanged, pin_memory=on_gpu)
        return
    loader = DataLoader(
        _WorkerReader(read),
        batch_size=None,
        sampler=map(pickle.dumps, plans),  # here, for the reason that `_Pickled` gives
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=on_gpu,
        worker_init_fn=ignore_signals_in_worker,
        multiprocessing_context=_start_method(),
    )
    try:
        for result in loader:
            if isinstance(result, TernError):
                raise result
            yield result
    except BaseException as error:
        # The workers end when the loader's iterator is freed, and the frames of a traceback would keep it alive.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, RuntimeError):
            check_workers(error)
        raise


def check_workers(error: RuntimeError) -> None:
    """Raise a `TernError` if `error` is torch's report that a worker died, or that a batch could not arrive.

    torch reports a death from a signal handler, so that error can come from anywhere in the training process.
    """
    message = str(error).strip().partition("\n")[0].rstrip(". ")
    if message.startswith("DataLoader worker"):
        hint = "It may have run out of memory."
        if _start_method() != "fork":
            hint += ' A script that calls tern.train must do so under `if __name__ == "__main__":`.'
        raise TernError(f"A process that reads batches has died: {message.partition('. ')[0]}. {hint} {_ADVICE}")
    if message.startswith(("Too many open files", "received 0 items of ancdata")):
        raise TernError(f"The training process has too many open files to take a batch. Raise ulimit -n. {_ADVICE}")


def _start_method() -> str:
    """The one that the program has set. Otherwise Linux forks, which is quickest and does not run a script again."""
    return multiprocessing.get_start_method(allow_none=True) or ("fork" if sys.platform == "linux" else "spawn")


def _unchanged(result: Any) -> Any:
    return result


class _Reader(Dataset):
    def __init__(self, read: Callable[[Any], Any]) -> None:
        self.read = read

    def __getitem__(self, plan: Any) -> Any:
        return self.read(plan)


class _WorkerReader(_Reader):
    """Returns a `TernError` instead of raising it, since a worker would wrap its message in a traceback."""

    def __getitem__(self, plan: bytes) -> Any:
        try:
            result = self.read(pickle.loads(plan))
        except TernError as error:
            return error
        try:
            return _Pickled(result)
        except (OSError, RuntimeError) as error:
            cause = str(error).partition("\n")[0].rstrip(". ")
            return TernError(f"A worker cannot hand over its batch: {cause}. Enlarge /dev/shm or ulimit -n. {_ADVICE}")

    def __reduce__(self) -> tuple[Any, ...]:
        """`spawn` sends a worker its data through a pipe, and waits for ever if the worker dies before reading more
        than the pipe holds. So `read` travels in shared memory."""
        return _restore_reader, (self._pickled_read,)

    @cached_property
    def _pickled_read(self) -> Tensor:
        try:
            return torch.frombuffer(bytearray(pickle.dumps(self.read)), dtype=torch.uint8)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TernError(
                f"The data or the backbone's preprocessing cannot be sent to a worker: {error}. Give data.workers=0."
            ) from error


def _restore_reader(pickled_read: Tensor) -> _WorkerReader:
    return _WorkerReader(pickle.loads(pickled_read.numpy().tobytes()))


class _Pickled:
    """A value that has been pickled already, with its tensors in shared memory. Unpickling gives the value itself.

    A queue pickles in a background thread, which only prints a failure, and the receiver then waits for ever.
    """

    def __init__(self, value: Any) -> None:
        self.content = bytes(ForkingPickler.dumps(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.content,)
