"""Locks between processes, on any file system. Every wait is bounded, and names the lock and its holder.

Where the file system has locks, the system frees that of a process that dies. Elsewhere, as on many Lustre and NFS
mounts, a lock is a lease: a file that its holder keeps touching, and that another process takes over once that stops.
A holder that had only been suspended then ends itself, so that two never write side by side.
"""

import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import NoReturn

import filelock

from tern.errors import TernError

log = logging.getLogger(__name__)

_LEASE_SECONDS = 30.0
_QUIET_SECONDS = 1.0  # a shorter wait is not announced
_LONG_WAIT_SECONDS = 3600.0

# Each with the id of the process that holds it, since a forked one inherits this.
_held_leases: dict[filelock.SoftFileLease, int] = {}


class LockTimeout(TernError):
    """Another process has held a lock for longer than this one would wait."""


def locked(target: Path, patience_seconds: float | None = None, *, role: str = "lock") -> AbstractContextManager[None]:
    """Hold the lock file `.NAME.ROLE` beside `target`. Raise a LockTimeout if another process keeps it too long.

    By default that is an hour, which is enough for the other to compute a large entry of the cache.
    """
    return _holding(target.with_name(f".{target.name}.{role}"), target, patience_seconds)


def locked_inside(folder: Path, role: str, patience_seconds: float | None = None) -> AbstractContextManager[None]:
    """Like `locked`, with the file `.ROLE.lock` in `folder`. It is the same lock wherever the folder is mounted."""
    return _holding(inner_lock_file(folder, role), folder, patience_seconds)


def inner_lock_file(folder: Path, role: str) -> Path:
    return folder / f".{role}.lock"


@lru_cache
def has_file_locks(folder: Path) -> bool:
    """Whether the folder's file system can lock a file."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as probe:  # a read-only folder needs no lease
        try:
            filelock.lock_descriptor(probe.fileno())
        except OSError:  # Lustre says ENOSYS, NFS says ENOLCK, and others ENOTSUP
            return False
        filelock.unlock_descriptor(probe.fileno())
    return True


def check_leases() -> None:
    """End this process if it has lost a lease. Call it before publishing a write: the heartbeat may notice later."""
    for lease in _held_leases.copy():
        # In this order, since another thread may be releasing it.
        if not lease.is_lock_held_by_us and _held_leases.get(lease) == os.getpid():
            _end_process(lease.lock_file)


@contextmanager
def _holding(file: Path, target: Path, patience_seconds: float | None) -> Iterator[None]:
    file.parent.mkdir(parents=True, exist_ok=True)
    hold = _system_lock if has_file_locks(file.parent) else _lease
    with hold(file, target, _LONG_WAIT_SECONDS if patience_seconds is None else patience_seconds):
        yield


@contextmanager
def _system_lock(file: Path, target: Path, patience_seconds: float) -> Iterator[None]:
    lock = filelock.FileLock(file)
    _acquire(lock, target, patience_seconds, "Wait for it, stop it, or write elsewhere.")
    try:
        with suppress(OSError):  # the disk may be full, and Windows lets nobody write to a locked file
            file.write_text(_process_name(os.getpid(), socket.gethostname()), encoding="utf-8")
        yield
    finally:
        with suppress(OSError):  # Windows cannot remove an open file
            file.unlink()
        lock.release()


@contextmanager
def _lease(file: Path, target: Path, patience_seconds: float) -> Iterator[None]:
    lease = filelock.SoftFileLease(
        file, lease_duration=_LEASE_SECONDS, on_compromise=lambda loss: _end_process(loss.lock_file)
    )
    # A holder on another machine is known to be dead only after a whole lease without a touch.
    seconds = max(patience_seconds, 1.5 * _LEASE_SECONDS)
    _acquire(lease, target, seconds, "Wait for it, or write elsewhere. If no such process runs, delete that lock.")
    _held_leases[lease] = os.getpid()
    try:
        yield
    finally:
        del _held_leases[lease]
        lease.release()


def _acquire(lock: filelock.BaseFileLock, target: Path, seconds: float, advice: str) -> None:
    try:
        try:
            lock.acquire(min(seconds, _QUIET_SECONDS))
        except filelock.Timeout:
            if seconds <= _QUIET_SECONDS:
                raise
            log.info("Waiting up to %.0f seconds, since %s holds the lock %s.", seconds, _holder(lock), lock.lock_file)
            lock.acquire(seconds - _QUIET_SECONDS)
    except filelock.Timeout:
        raise LockTimeout(
            f"Another process is writing {target}: {_holder(lock)} holds the lock {lock.lock_file}. {advice}"
        ) from None


def _holder(lock: filelock.BaseFileLock) -> str:
    name = ""
    if not isinstance(lock, filelock.SoftFileLease):
        with suppress(OSError, ValueError):
            name = Path(lock.lock_file).read_text(encoding="utf-8")
    elif owner := lock.owner:
        name = _process_name(owner.pid, owner.hostname)
    return name or "an unknown process"


def _process_name(pid: int, host: str) -> str:
    return f"process {pid} on {host}"


def _end_process(lock_file: str) -> NoReturn:
    """End at once, since the clean-up after an exception would remove what the lock's new holder is writing."""
    log.error("This process has lost the lock %s, so it stops. Another may have taken over its work.", lock_file)
    os._exit(1)
