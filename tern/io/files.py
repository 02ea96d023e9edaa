"""Atomic writes: every file or folder is made as a draft beside its target, under a lock, and renamed into place.

It also records paths so that they survive a move.
"""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tern.errors import TernError
from tern.io.locks import check_leases, locked


def check_suffix(target: Path, suffix: str) -> None:
    """Refuse an output file with another suffix, since it might replace a file of another kind."""
    if target.suffix != suffix:
        raise TernError(f"`out` takes the name of a {suffix} file; got {target}.")


def relative_path(path: Path, base: Path) -> str:
    """`path` relative to the folder `base`, with forward slashes; between drives, the absolute path."""
    path = path.resolve()
    base = base.resolve()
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
def sole_writer(target: Path, patience_seconds: float = 0) -> Iterator[None]:
    """Lock `target` for the block. Raises TernError if another process is writing it."""
    with locked(target.resolve(), patience_seconds):
        _restore(target.resolve())
        yield


@contextmanager
def replacing_folder(target: Path, *, resumable: bool = False) -> Iterator[Path]:
    """Yield a folder to fill. It becomes `target` if the block succeeds. Call it as the `sole_writer`.

    A `resumable` draft outlives a failure, and the next call yields it as it was left.
    """
    target = target.resolve()
    draft = _beside(target, "partial")
    previous = _beside(target, "previous")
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
    shutil.rmtree(previous, ignore_errors=True)
    if target.exists():
        target.rename(previous)
    draft.rename(target)
    shutil.rmtree(previous, ignore_errors=True)


def restore_folder(target: Path) -> None:
    """Put back a folder whose writer was killed between the two renames that replace it."""
    target = target.resolve()
    if not target.exists() and _beside(target, "previous").is_dir():
        with locked(target):  # the writer may only be slow
            _restore(target)


def _restore(target: Path) -> None:
    if not target.exists() and _beside(target, "previous").is_dir():
        _beside(target, "previous").rename(target)


def _beside(target: Path, role: str) -> Path:
    return target.with_name(f".{target.name}.{role}")
