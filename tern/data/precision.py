"""The precision in which photos are encoded, as stores and indexes record it."""

from pathlib import Path

from tern.errors import check_choice
from tern.io.manifest import FolderFormat

PRECISIONS = ("fp32", "fp16", "bf16", "int8")  # from the most exact to the least


def check_precision(asked: str | None) -> None:
    if asked is not None:
        check_choice("The precision", asked, ("auto", *PRECISIONS))


def recorded_precision(kind: FolderFormat, folder: Path) -> str | None:
    """That of the store or index in `folder`, if there is one. tern 0.1 noted none, and knew only fp32."""
    if not kind.holds(folder):
        return None
    with kind.opening(folder) as manifest:
        return manifest.get("precision", "fp32")


def is_finer(precision: str | None, other: str | None) -> bool:
    """
    >>> is_finer("fp32", "int8"), is_finer("int8", "bf16"), is_finer("fp32", None)
    (True, False, False)
    """
    return precision is not None and other is not None and PRECISIONS.index(precision) < PRECISIONS.index(other)
