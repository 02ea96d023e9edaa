"""One side of an index, its images or its captions, as memory-mapped rows. See docs/formats.md."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from tern.data.graphs import Graphs
from tern.data.ragged import Ragged
from tern.io.arrays import ArrayWriter, map_array, release_pages, spans
from tern.models.encoding import Encoding


class Item(NamedTuple):
    id: str
    file: str | None = None  # the photo, relative to the index's photo folder
    stamp: str | None = None  # changes when the photo does
    text: str | None = None  # of a caption


@dataclass(frozen=True)
class Entries:
    """Some rows of a gallery. The encoding's single vectors are the ones that FAISS shortlists by."""

    items: Sequence[Item]
    encoding: Encoding
    graphs: Graphs | None = None


class GalleryWriter:
    """Appends rows in constant memory. After a crash, the rows up to the last `commit` can still be read."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        folder.mkdir(parents=True)
        self._lines = stack.enter_context((folder / "items.jsonl").open("wb"))
        self._arrays = ArrayWriter(folder, stack)
        self._tokens = 0

    def add(self, entries: Entries) -> None:
        tokens = entries.encoding.tokens
        lines = [_line(item) for item in entries.items]
        line_ends = self._lines.tell() + np.cumsum([len(line) for line in lines])
        token_ends = self._tokens + np.cumsum(np.zeros_like(line_ends) if tokens is None else tokens.lengths)
        self._lines.writelines(lines)
        self._tokens = token_ends[-1]
        self._arrays.append("vectors", entries.encoding.vectors.half().numpy())
        if tokens is not None:
            # Each vector fills the 8-bit range. Its length gives back the scale.
            scales = 127 / tokens.values.abs().amax(1, keepdim=True).clamp(min=1e-12)
            self._arrays.append("codes", (tokens.values * scales).round_().to(torch.int8).numpy())
            self._arrays.append("lengths", tokens.values.norm(dim=1).half().numpy())
        if entries.encoding.boxes is not None:
            self._arrays.append("boxes", entries.encoding.boxes.values.half().numpy())
        for name, rows in entries.graphs.files().items() if entries.graphs else ():
            self._arrays.append(name, rows)
        self._arrays.append("hashes", np.array([_hash(item.id) for item in entries.items], dtype=np.uint64))
        self._arrays.append("ends", np.stack([line_ends, token_ends], axis=1).astype(np.int64))  # last: counts the rows

    def commit(self) -> None:
        self._lines.flush()
        os.fsync(self._lines.fileno())
        self._arrays.commit()


class Gallery:
    """Reads an index's images or captions by row. Files are memory-mapped, so it stays valid if they are removed."""

    def __init__(self, folder: Path, *, has_tokens: bool) -> None:
        self._ends, self._hashes, self.vectors = (map_array(folder / f"{n}.npy") for n in ("ends", "hashes", "vectors"))
        self._lines = np.asarray(np.memmap(folder / "items.jsonl", np.uint8, "r"))
        self._codes = map_array(folder / "codes.npy") if has_tokens else None
        self._lengths = map_array(folder / "lengths.npy") if has_tokens else None
        self._boxes = map_array(folder / "boxes.npy") if (folder / "boxes.npy").exists() else None
        self.graphs = Graphs.open(folder, len(self)) if (folder / "graph_counts.npy").exists() else None
        line_end, token_end = self._ends[-1]
        needed = [(self._lines, line_end), (self._hashes, len(self)), (self.vectors, len(self))]
        needed += [(array, token_end) for array in (self._codes, self._lengths, self._boxes) if array is not None]
        if any(len(array) < rows for array, rows in needed):
            raise ValueError(f"a file in {folder.name}/ is cut short")

    def __len__(self) -> int:
        return len(self._ends)

    @property
    def has_boxes(self) -> bool:
        return self._boxes is not None

    def find(self, item_id: str) -> int | None:
        rows = np.flatnonzero(self._hashes[: len(self)] == np.uint64(_hash(item_id)))
        return next((int(row) for row, item in zip(rows, self.items(rows), strict=True) if item.id == item_id), None)

    def items(self, rows: np.ndarray) -> list[Item]:
        starts, ends = self._bounds(rows)[:, :, 0]
        return [Item(**json.loads(self._lines[a:b].tobytes())) for a, b in zip(starts, ends, strict=True)]

    def encoding(self, rows: np.ndarray) -> Encoding:
        vectors = torch.from_numpy(self.vectors[rows]).float()
        if self._codes is None or self._lengths is None:
            return Encoding(vectors)
        starts, ends = self._bounds(rows)[:, :, 1]
        places = spans(starts, ends - starts)
        tokens = torch.from_numpy(self._codes.take(places, axis=0)).float()
        scales = torch.from_numpy(self._lengths[places]).float() / tokens.norm(dim=1).clamp(min=1)
        return Encoding(vectors, Ragged(tokens.mul_(scales[:, None]), ends - starts))

    def entries(self, rows: np.ndarray) -> Entries:
        encoding, (starts, ends) = self.encoding(rows), self._bounds(rows)[:, :, 1]
        if self._boxes is not None:
            boxes = torch.from_numpy(self._boxes[spans(starts, ends - starts)])
            encoding = replace(encoding, boxes=Ragged(boxes, ends - starts))
        return Entries(self.items(rows), encoding, self.graphs[rows] if self.graphs else None)

    def release(self) -> None:
        release_pages(self.vectors, self._codes, self._lengths, self._boxes, self._lines)

    def _bounds(self, rows: np.ndarray) -> np.ndarray:
        """[2, rows, 2]: the rows' starts and ends, each as a byte of items.jsonl and as a token."""
        return np.stack([self._ends[rows - 1] * (rows > 0)[:, None], self._ends[rows]])


def _line(item: Item) -> bytes:
    return json.dumps({key: value for key, value in item._asdict().items() if value is not None}).encode() + b"\n"


def _hash(item_id: str) -> int:
    return int.from_bytes(hashlib.blake2b(item_id.encode(errors="surrogatepass"), digest_size=8).digest())
