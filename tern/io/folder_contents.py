"""Replaces what a folder holds, and not the folder, which may be a mount point and holds its writer's lock.

The new contents enter it under a hidden name, in one rename. From then on, whoever opens the folder completes the swap.
"""

import shutil
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from tern.io.locks import locked_inside

INNER_DRAFT = ".tern-draft"  # for new contents that cannot be written beside the folder
_WAITING = ".tern-waiting"  # the new contents, while old ones may remain
_MOVING_IN = ".tern-moving-in"  # the new contents, once the old ones are gone
_DISCARDED = ".tern-discarded-"

# Of tern's writers, of desktops and of file systems. A folder with nothing else counts as empty.
_SYSTEM_FILES = (
    *(".*.lock", ".*.partial-*", ".tern-*"),
    *(".DS_Store", "._*", "Thumbs.db", "desktop.ini"),
    *("lost+found", ".Trash*", ".nfs*", ".snapshot", ".zfs", ".fseventsd", ".Spotlight-*"),
)


def contents_of(folder: Path) -> list[Path]:
    """Its files and folders in order, without those of the system."""
    paths = sorted(folder.iterdir())
    return [path for path in paths if not any(fnmatch(path.name, pattern) for pattern in _SYSTEM_FILES)]


def replace_contents(folder: Path, draft: Path) -> None:
    draft.rename(folder / _WAITING)
    complete_swap(folder)


def complete_swap(folder: Path) -> None:
    """Finish a `replace_contents` that was killed, or wait for one that is under way."""
    waiting = folder / _WAITING
    moving_in = folder / _MOVING_IN
    if not (waiting.exists() or moving_in.exists()):
        return
    with locked_inside(folder, "swap"):
        if waiting.exists():
            remove_contents(folder)
            waiting.rename(moving_in)
        if moving_in.exists():
            for path in _manifests_last(list(moving_in.iterdir())):
                path.rename(folder / path.name)
            moving_in.rmdir()


def remove_contents(folder: Path) -> None:
    """They are moved aside first, since NFS and Windows cannot remove a file that is open."""
    discarded = Path(tempfile.mkdtemp(prefix=_DISCARDED, dir=folder))
    for path in reversed(_manifests_last(contents_of(folder))):
        path.rename(discarded / path.name)
    for leftover in folder.glob(f"{_DISCARDED}*"):
        shutil.rmtree(leftover, ignore_errors=True)


def _manifests_last(paths: list[Path]) -> list[Path]:
    """So that other programs never see a manifest without its files."""
    return sorted(paths, key=lambda path: path.suffix == ".json")
