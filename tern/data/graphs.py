"""Images' Attribute-Graphs, as stores and indexes hold them. See docs/formats.md.

Edges and weights follow from the boxes, so only nodes are kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tern.errors import TernError
from tern.io.arrays import map_array, spans
from tern.io.manifest import FolderFormat

CLASS_BYTES = 48
_PER_OBJECT = ("classes", "boxes", "attributes")
_STORED_AS = {"counts": "uint8", "aspects": "float32", "classes": f"S{CLASS_BYTES}"}  # the rest as fp16


@dataclass(frozen=True, eq=False, kw_only=True)
class Graphs:
    counts: np.ndarray  # [images]: objects in each, which may be none
    aspects: np.ndarray  # [images]: width over height
    scenes: np.ndarray  # [images, scenes]: cosines with the scenes' prompts
    classes: np.ndarray  # [objects]: names, in UTF-8
    boxes: np.ndarray  # [objects, 4]: x1, y1, x2, y2 as fractions of the image
    attributes: np.ndarray  # [objects, attributes]: cosines with the attributes' prompts

    @staticmethod
    def cat(parts: Sequence["Graphs"]) -> "Graphs":
        return Graphs(**{f.name: np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(Graphs)})

    @staticmethod
    def open(folder: Path, images: int) -> "Graphs":
        """The first `images` graphs in a folder, memory-mapped."""
        arrays = {field.name: map_array(folder / f"graph_{field.name}.npy") for field in fields(Graphs)}
        objects = int(arrays["counts"][:images].sum())
        rows = {name: objects if name in _PER_OBJECT else images for name in arrays}
        if short := [name for name, array in arrays.items() if len(array) < rows[name]]:
            raise ValueError(f"graph_{short[0]}.npy is cut short")
        return Graphs(**{name: array[: rows[name]] for name, array in arrays.items()})

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: np.ndarray) -> "Graphs":
        objects = spans(self._starts[rows], self.counts[rows].astype(np.int64))
        return Graphs(**{name: array[objects if name in _PER_OBJECT else rows] for name, array in self._items()})

    def files(self) -> dict[str, np.ndarray]:
        """The arrays as they are saved, by the stems of their files."""
        return {f"graph_{name}": array.astype(_STORED_AS.get(name, "float16")) for name, array in self._items()}

    def as_stored(self) -> "Graphs":
        """Rounded as saving rounds them, so that a photo's fresh graph equals its stored one."""
        return Graphs(**{stem.removeprefix("graph_"): array for stem, array in self.files().items()})

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.counts, dtype=np.int64) - self.counts

    def _items(self) -> list[tuple[str, np.ndarray]]:
        return [(field.name, getattr(self, field.name)) for field in fields(self)]


def graph_origin(kind: FolderFormat, folder: Path) -> dict[str, Any] | None:
    """What made the graphs of the store or index in `folder`, if there is one and it has any."""
    if not kind.holds(folder):
        return None
    with kind.opening(folder) as manifest:
        return manifest.get("graphs")


def had_graphs(kind: FolderFormat, out: Path) -> bool:
    """Whether the store or index at `out` has graphs, so that its replacement needs them too."""
    origin = graph_origin(kind, out)
    if origin and origin["boxes"]:
        raise TernError(f"{out} has graphs from {origin['boxes']}. Give --boxes again, or --graphs for the detector.")
    return origin is not None
