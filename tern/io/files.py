"""Atomic writes: every file or folder is made as a draft beside its target, under a lock, and renamed into place.

It also records paths so that they survive a move.
"""

import glob
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tern.errors import TernError
from tern.io.folder_contents import INNER_DRAFT, complete_swap, replace_contents
from tern.io.locks import LockTimeout, check_leases, inner_lock_file, locked, locked_inside

_BRIEF_PREFIX = "tern-brief-"
_BRIEF_SECONDS = 600

_locked_folders: set[Path] = set()  # those of which this process is the `sole_writer`


def check_suffix(target: Path, suffix: str) -> None:
    """Refuse an output file with another suffix, since it might replace a file of another kind."""
    if target.suffix != suffix:
        raise TernError(f"`out` takes the name of a {suffix} file; got {target}.")


def relative_path(path: Path, base: Path) -> str:
    """`path` relative to the folder `base`, with forward slashes; between drives, the absolute path."""
    path = path.resolve()
    base = Path(*(part for part in base.resolve().parts if part != INNER_DRAFT))  # where the draft's files will lie
    return Path(os.path.relpath(path, base) if path.anchor == base.anchor else path).as_posix()


def record_path(path: Path | None, base: Path) -> dict[str, str] | None:
    """`path` as absolute and relative, for a manifest in `base`: it is found whether the two move together or apart."""
    if path is None:
        return None
    return {"absolute": str(path.resolve()), "relative": relative_path(path, base)}


def locate_path(record: dict[str, str] | None, base: Path) -> Path | None:
    """The path that `record_path` recorded, where it is now."""
    if record is None:
        return None
    absolute = Path(record["absolute"])
    relative = (base / record["relative"]).resolve()
    return relative if relative.exists() and not absolute.exists() else absolute


def flush_to_disk(file: Path) -> None:
    """Wait until the file's bytes would survive a power cut."""
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())


@contextmanager
def replacing_file(target: Path) -> Iterator[Path]:
    """Yield a path to write, with `target`'s suffix. It becomes `target` if the block succeeds."""
    if target.is_dir():
        raise TernError(f"{target} is a folder; name a file to write.")
    _check_not_moved(target.parent)
    prefix = f".{target.name}.partial-"
    with locked(target):
        for abandoned in target.parent.glob(f"{glob.escape(prefix)}*"):
            abandoned.unlink(missing_ok=True)
        draft = target.with_name(f"{prefix}{os.getpid()}{target.suffix}")
        try:
            yield draft
            flush_to_disk(draft)
            check_leases()
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def sole_writer(target: Path, patience_seconds: float = 0, *, creates: bool = True) -> Iterator[None]:
    """Lock the folder `target` for the block. Raises LockTimeout if another process is writing it for too long.

    The lock lies inside the folder, so that it holds through a bind mount. With `creates`, a missing folder is made for
    that, and removed again if it stays empty.
    """
    target = target.resolve()
    deadline = time.monotonic() + patience_seconds

    def seconds_left() -> float:
        return max(deadline - time.monotonic(), 0)

    with ExitStack() as locks:
        with ExitStack() as next_in_line:
            # A waiter holds this turnstile, so that a busy writer cannot take the lock back ahead of it.
            if patience_seconds > 0 and target.is_dir():
                with suppress(LockTimeout):  # the attempt below then fails too, and names the writer
                    next_in_line.enter_context(locked_inside(target, "next", patience_seconds))
            # The lock beside the folder guards its creation, and is the only one that tern 0.2 takes.
            if not target.is_dir() or os.access(target.parent, os.W_OK):
                locks.enter_context(locked(target, seconds_left()))
            _restore(target)
            if creates and not target.exists():
                target.mkdir()
                locks.callback(_remove_if_empty, target)
            if target.is_dir():
                locks.enter_context(locked_inside(target, "writer", seconds_left()))
                _locked_folders.add(target)
                locks.callback(_locked_folders.discard, target)
                complete_swap(target)
        yield


@contextmanager
def replacing_folder(target: Path, *, resumable: bool = False) -> Iterator[Path]:
    """Yield a folder to fill, whose contents become `target`'s if the block succeeds. Call it as the `sole_writer`.

    A `resumable` draft outlives a failure, and the next call yields it as it was left.
    """
    target = target.resolve()
    draft = _beside(target, "partial")
    if target.is_dir() and not _can_rename_into(target):
        draft = target / INNER_DRAFT
    if not resumable:
        shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(exist_ok=True)
    try:
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            flush_to_disk(file)
    except BaseException:
        if not resumable:
            shutil.rmtree(draft, ignore_errors=True)
        raise
    check_leases()
    if target.is_dir():
        replace_contents(target, draft)
    else:
        draft.rename(target)
    for leftover in (target / INNER_DRAFT, _beside(target, "previous")):
        shutil.rmtree(leftover, ignore_errors=True)


def restore_folder(target: Path) -> None:
    """Make a folder whole whose writer was killed while it replaced the contents."""
    target = target.resolve()
    if not target.exists() and _beside(target, "previous").is_dir():
        with locked(target):  # the writer may only be slow
            _restore(target)
    if os.access(target, os.X_OK) and target.is_dir():
        complete_swap(target)


@contextmanager
def brief_temporary_folder() -> Iterator[Path]:
    """A folder for seconds of work. Those that killed processes have left are removed, since they may be large."""
    for other in Path(tempfile.gettempdir()).glob(f"{_BRIEF_PREFIX}*"):
        with suppress(OSError):  # it may be another user's, or have just been removed
            if time.time() - other.stat().st_mtime > _BRIEF_SECONDS:
                shutil.rmtree(other)
    with tempfile.TemporaryDirectory(prefix=_BRIEF_PREFIX, ignore_cleanup_errors=True) as name:
        yield Path(name)


def _check_not_moved(folder: Path) -> None:
    """A backup that is renamed into a locked folder's place must not get a manifest that names the other's files."""
    if folder.resolve() in _locked_folders and not inner_lock_file(folder, "writer").exists():
        raise TernError(f"{folder} was moved or replaced while it was being written, so this change was not made.")


def _restore(target: Path) -> None:
    """tern 0.2 moved a folder aside to replace it, and may have been killed just then."""
    if not target.exists() and _beside(target, "previous").is_dir():
        _beside(target, "previous").rename(target)


def _can_rename_into(folder: Path) -> bool:
    """From its parent. Only trying tells, since a bind mount may have its parent's device."""
    probe = _beside(folder, "probe")
    try:
        probe.mkdir(exist_ok=True)
        probe.rename(folder / ".tern-probe").rmdir()
    except OSError:
        _remove_if_empty(probe)
        return False
    return True


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _beside(target: Path, role: str) -> Path:
    return target.with_name(f".{target.name}.{role}")
