"""Reads the manifest of a format 1 index in the terms of the present format."""

from pathlib import Path
from typing import Any


def upgrade_manifest(stored: dict[str, Any], file: Path) -> dict[str, Any]:
    """Format 1 has one generation, which is a valid segment as it stands. Its `state` is `file`'s inode and mtime."""
    if stored["version"] != 1:
        return stored
    status = file.stat()
    state = f"{status.st_ino:x}-{status.st_mtime_ns:x}"
    upgraded = stored | {"state": state}
    for gallery in stored.keys() & {"images", "captions"}:
        segment = {"generation": stored["generation"], "id": state, "rows": stored[gallery]["count"]}
        upgraded[gallery] = stored[gallery] | {"segments": [segment]}
    return upgraded
