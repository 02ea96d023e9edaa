"""`tern cache`."""

from typing import Annotated

from typer import Argument, Option

from tern.cli.terminal import printable
from tern.errors import check_choice
from tern.runtime.cache import KINDS, cache_limit, cache_root, entries, in_units


def cache(
    kinds: Annotated[
        list[str] | None, Argument(metavar="[KIND]...", help=f"Any of {', '.join(KINDS)}; by default all.")
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Delete them, which is safe while no command runs.")] = False,
) -> None:
    """Show what the cache holds, or clear it."""
    for kind in kinds or ():
        check_choice("KIND", kind, KINDS)
    chosen, root = [kind for kind in KINDS if not kinds or kind in kinds], printable(str(cache_root()))
    if clear:
        held = entries(chosen)
        for entry in held:
            entry.file.unlink(missing_ok=True)
        print(f"Removed {in_units(sum(entry.size for entry in held))} from {root}.")
        return
    total = in_units(sum(entry.size for entry in entries()))
    print(f"{root} holds {total}, and keeps to {in_units(cache_limit())} (TERN_CACHE_GB).")
    for kind in chosen:
        print(f"{kind:<12}{in_units(sum(entry.size for entry in entries([kind]))):>9}  {KINDS[kind]}")
