"""Where results that can be computed again are kept."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(name: str) -> Path:
    """The folder for one kind of cached result, under `TERN_CACHE` or the user's cache."""
    # Where tern 0.1 put it on every system. It differs from the usual place on macOS and Windows.
    earlier = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tern")
    root = os.environ.get("TERN_CACHE") or (earlier if earlier.is_dir() else user_cache_path("tern", appauthor=False))
    folder = Path(root, name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
