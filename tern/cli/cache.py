"""`tern cache`: shows the size of the disk cache, or clears it."""

from collections.abc import Iterable
from typing import Annotated

from typer import Argument, Option

from tern.errors import check_choice
from tern.io.unicode import printable
from tern.runtime.cache_folder import KINDS, CacheFile, cache_files, cache_limit, cache_root, format_size


def cache(
    kinds: Annotated[
        list[str] | None, Argument(metavar="[KIND]...", help=f"Any of {', '.join(KINDS)}; by default all.")
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Delete them. No other tern command should be running.")] = False,
) -> None:
    """Show what the cache holds, or clear it."""
    for kind in kinds or ():
        check_choice("KIND", kind, KINDS)
    chosen = [kind for kind in KINDS if not kinds or kind in kinds]
    root = printable(str(cache_root()))
    if clear:
        files = cache_files(chosen)
        for file in files:
            file.path.unlink(missing_ok=True)
        print(f"Removed {_total_size(files)} from {root}.")
        return
    print(f"{root} holds {_total_size(cache_files())}, and keeps to {format_size(cache_limit())} (TERN_CACHE_GB).")
    for kind in chosen:
        print(f"{kind:<12}{_total_size(cache_files([kind])):>9}  {KINDS[kind]}")


def _total_size(files: Iterable[CacheFile]) -> str:
    return format_size(sum(file.size for file in files))
