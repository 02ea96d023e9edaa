"""A segment's images or captions, as memory-mapped rows. See docs/formats.md."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tern.data.digests import short_digest
from tern.data.graphs import Graphs
from tern.data.ragged import Ragged
from tern.errors import TernError
from tern.index.format import EDIT
from tern.io.arrays import ArrayWriter, map_array, release_pages, spans
from tern.models.encoding import Encoding


class Item(NamedTuple):
    id: str
    file: str | None = None  # the photo, relative to the index's photo folder
    stamp: str | None = None  # changes when the photo does
    text: str | None = None  # of a caption
    image: str | None = None  # the id of a caption's image
    fields: Mapping[str, Any] = {}  # of the image, or of a caption's image
    sha256: str | None = None  # of the photo's bytes, by which a copy is recognised
    is_added: bool = False  # by `Index.add`, so that an update from the source leaves it alone
    is_copied: bool = False  # whether `file` is the index's own, and relative to that


@dataclass(frozen=True)
class Entries:
    """Some rows of a gallery. The encoding's single vectors are the ones that FAISS shortlists by."""

    items: Sequence[Item]
    encoding: Encoding
    graphs: Graphs | None = None


class GalleryWriter:
    """Appends rows in constant memory. After a crash, the rows up to the last `commit` can still be read."""

    def __init__(self, folder: Path, stack: ExitStack, earlier: "Gallery | None" = None) -> None:
        """`earlier` holds the rows in `folder` to go on from."""
        folder.mkdir(parents=True, exist_ok=True)
        line_end, self._tokens = map(int, earlier.ends[-1] if earlier else (0, 0))
        self._lines = stack.enter_context((folder / "items.jsonl").open("rb+" if earlier else "wb"))
        self._lines.seek(self._lines.truncate(line_end))
        self._arrays = ArrayWriter(folder, stack, earlier.row_counts() if earlier else None)

    def add(self, entries: Entries) -> None:
        if not entries.encoding.vectors.isfinite().all():
            raise TernError(f"The model gives vectors that are not finite, near {entries.items[0].id}.")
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
        self._arrays.append("hashes", id_hashes([item.id for item in entries.items]))
        self._arrays.append("ends", np.stack([line_ends, token_ends], axis=1).astype(np.int64))  # last: counts the rows

    def commit(self) -> None:
        self._lines.flush()
        os.fsync(self._lines.fileno())
        self._arrays.commit()


class Gallery:
    """Reads images or captions by row. Files are memory-mapped, so it stays valid if they are removed."""

    def __init__(self, folder: Path, *, has_tokens: bool) -> None:
        self.folder, self.ends = folder, map_array(folder / "ends.npy")
        self.hashes, self.vectors = (map_array(folder / f"{name}.npy")[: len(self)] for name in ("hashes", "vectors"))
        self._lines = np.asarray(np.memmap(folder / "items.jsonl", np.uint8, "r"))
        self._codes = map_array(folder / "codes.npy") if has_tokens else None
        self._lengths = map_array(folder / "lengths.npy") if has_tokens else None
        self._boxes = map_array(folder / "boxes.npy") if (folder / "boxes.npy").exists() else None
        self.graphs = Graphs.open(folder, len(self)) if (folder / "graph_counts.npy").exists() else None
        line_end, token_end = self.ends[-1]
        needed = [(self._lines, line_end), (self.hashes, len(self)), (self.vectors, len(self))]
        needed += [(array, token_end) for array in (self._codes, self._lengths, self._boxes) if array is not None]
        if any(len(array) < rows for array, rows in needed):
            raise ValueError(f"a file in {folder.name}/ is cut short")

    def __len__(self) -> int:
        return len(self.ends)

    @property
    def has_boxes(self) -> bool:
        return self._boxes is not None

    def row_counts(self) -> dict[str, int]:
        """How many rows of each array belong to it. After a crash, some files have more."""
        of_tokens = {"codes": self._codes, "lengths": self._lengths, "boxes": self._boxes}
        counts = {name: int(self.ends[-1, 1]) for name, array in of_tokens.items() if array is not None}
        counts |= {f"graph_{own.name}": len(getattr(self.graphs, own.name)) for own in fields(Graphs) if self.graphs}
        return counts | dict.fromkeys(("ends", "hashes", "vectors"), len(self))

    def items(self, rows: np.ndarray) -> list[Item]:
        starts, ends = self._bounds(rows)[:, :, 0].tolist()
        lines = b",".join([self._lines[a:b].data for a, b in zip(starts, ends, strict=True)])
        return [Item(**own) for own in json.loads(b"[%b]" % lines)]

    def encoding(self, rows: np.ndarray, *, with_boxes: bool = False) -> Encoding:
        vectors = torch.from_numpy(self.vectors[rows]).float()
        if self._codes is None or self._lengths is None:
            return Encoding(vectors)
        starts, ends = self._bounds(rows)[:, :, 1]
        places = spans(starts, ends - starts)
        codes = torch.from_numpy(self._codes.take(places, axis=0)).float()
        scales = torch.from_numpy(self._lengths[places]).float() / codes.norm(dim=1).clamp(min=1)
        tokens = Ragged(codes.mul_(scales[:, None]), ends - starts)
        if with_boxes and self._boxes is not None:
            return Encoding(vectors, tokens, tokens.with_values(torch.from_numpy(self._boxes[places])))
        return Encoding(vectors, tokens)

    def entries(self, rows: np.ndarray) -> Entries:
        return Entries(
            self.items(rows), self.encoding(rows, with_boxes=True), self.graphs[rows] if self.graphs else None
        )

    def release(self) -> None:
        release_pages(self.vectors, self._codes, self._lengths, self._boxes, self._lines)

    def _bounds(self, rows: np.ndarray) -> np.ndarray:
        """[2, rows, 2]: the rows' starts and ends, each as a byte of items.jsonl and as a token."""
        return np.stack([self.ends[rows - 1] * (rows > 0)[:, None], self.ends[rows]])


def open_draft(folder: Path, has_tokens: bool) -> Gallery | None:
    """The rows that a writer has committed, if there are any."""
    try:
        return Gallery(folder, has_tokens=has_tokens)
    except (FileNotFoundError, ValueError, EOFError, IndexError):
        return None


@contextmanager
def fresh_edit_folder(index: Path) -> Iterator[Path]:
    """For the new rows of a change that is not worth continuing after a crash."""
    shutil.rmtree(index / EDIT, ignore_errors=True)
    try:
        yield index / EDIT
    finally:
        shutil.rmtree(index / EDIT, ignore_errors=True)


def item_digests(items: Sequence[Item]) -> np.ndarray:
    """uint64 [items, 2], as a run records them: of each photo, and of its features, which begin a store's stamp."""
    of_features = (re.match(r"[0-9a-f]{16}\b", item.stamp or "") for item in items)
    rows = [
        (short_digest(item.sha256), short_digest(found[0] if found else None))
        for item, found in zip(items, of_features, strict=True)
    ]
    return np.array(rows, np.uint64).reshape(-1, 2)


def id_hashes(ids: Sequence[str]) -> np.ndarray:
    """uint64 [ids]"""
    digests = (hashlib.blake2b(own.encode(errors="surrogatepass"), digest_size=8).digest() for own in ids)
    return np.frombuffer(b"".join(digests), ">u8").astype(np.uint64)


def _line(item: Item) -> bytes:
    return json.dumps({key: value for key, value in item._asdict().items() if value or key == "id"}).encode() + b"\n"
