"""Reads the manifest of a format 2 index in the terms of the present format."""

from typing import Any

from tern.data.kinds.numbers import EITHER_DECIMAL_MARK


def with_conventions(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 2 took both 1.241 and 1,241 for decimal numbers, and its fields keep that meaning."""
    if stored["version"] != 2:
        return stored
    numbers = [name for name, kind in stored.get("fields", {}).items() if kind == "number"]
    return stored | {"conventions": dict.fromkeys(numbers, EITHER_DECIMAL_MARK)}
