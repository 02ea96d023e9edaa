"""Writes and reads a segment's items and vectors, as append-only files that are memory-mapped. See docs/formats.md."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tern.data.ragged import Ragged
from tern.data.reranker_data import RerankerData
from tern.errors import TernError
from tern.index.items import Entries, Item
from tern.index.quantization import dequantize, quantize
from tern.io.arrays import ArrayWriter, map_array, release_pages, spans
from tern.models.encoding import Encoding

# The columns of ends.npy: each row's end as a byte offset in items.jsonl, and as an offset in the token arrays.
_LINE, _TOKEN = 0, 1
_ID_AT_LINE_START = re.compile(rb'\{"id": ("[^"\\]*(?:\\.[^"\\]*)*")')  # the group is a JSON string


class SegmentFiles:
    """Reads one segment's images or captions by row. It stays valid if an update removes the files."""

    def __init__(self, folder: Path, *, has_tokens: bool) -> None:
        self.folder = folder
        self._ends = map_array(folder / "ends.npy")  # [rows, 2]
        self.byte_count = int(self._ends[-1, _LINE])
        self.token_count = int(self._ends[-1, _TOKEN])
        self.hashes = self._map("hashes", len(self))  # uint64 [rows], of the ids
        self.vectors = self._map("vectors", len(self))  # fp16 [rows, width]
        self._lines = np.asarray(np.memmap(folder / "items.jsonl", np.uint8, "r"))
        if len(self._lines) < self.byte_count:
            raise ValueError(f"a file in {folder.name}/ is cut short")
        self._codes = self._map("codes", self.token_count) if has_tokens else None
        self._lengths = self._map("lengths", self.token_count) if has_tokens else None
        self._boxes = self._map("boxes", self.token_count) if (folder / "boxes.npy").exists() else None
        self.reranker_data = RerankerData.open(folder, len(self))

    def __len__(self) -> int:
        return len(self._ends)

    @property
    def has_boxes(self) -> bool:
        return self._boxes is not None

    def array_lengths(self) -> dict[str, int]:
        """How many rows of each `.npy` file belong to the segment. After a crash, some files have more."""
        arrays = {
            "ends": self._ends,
            "hashes": self.hashes,
            "vectors": self.vectors,
            "codes": self._codes,
            "lengths": self._lengths,
            "boxes": self._boxes,
            **self.reranker_data.files(),
        }
        return {name: len(array) for name, array in arrays.items() if array is not None}

    def ids(self, rows: np.ndarray) -> list[str]:
        """Much quicker than `items`, since it parses only the start of each line."""
        starts, _ = self._bounds(rows, _LINE)
        text = self._lines.data
        return _parse_all([_ID_AT_LINE_START.match(text, start)[1] for start in starts.tolist()])  # type: ignore[index]

    def items(self, rows: np.ndarray) -> list[Item]:
        starts, ends = self._bounds(rows, _LINE)
        text = self._lines.data
        lines = [text[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        return [Item(**values) for values in _parse_all(lines)]

    def encoding(self, rows: np.ndarray, *, with_boxes: bool = False) -> Encoding:
        vectors = torch.from_numpy(self.vectors.take(rows, axis=0)).float()
        if self._codes is None or self._lengths is None:
            return Encoding(vectors)
        starts, ends = self._bounds(rows, _TOKEN)
        token_rows = spans(starts, ends - starts)
        tokens = Ragged(dequantize(self._codes.take(token_rows, axis=0), self._lengths.take(token_rows)), ends - starts)
        if with_boxes and self._boxes is not None:
            return Encoding(vectors, tokens, tokens.with_values(torch.from_numpy(self._boxes[token_rows])))
        return Encoding(vectors, tokens)

    def entries(self, rows: np.ndarray) -> Entries:
        return Entries(self.items(rows), self.encoding(rows, with_boxes=True), self.reranker_data[rows])

    def release_pages(self) -> None:
        """Free the memory of what has been read, during a pass over all rows."""
        release_pages(self.vectors, self._codes, self._lengths, self._boxes, self._lines)

    def _map(self, name: str, length: int) -> np.ndarray:
        array = map_array(self.folder / f"{name}.npy")
        if len(array) < length:
            raise ValueError(f"a file in {self.folder.name}/ is cut short")
        return array[:length]

    def _bounds(self, rows: np.ndarray, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Where the rows' lines, or their tokens, start and end: [rows] each."""
        return np.where(rows > 0, self._ends[rows - 1, column], 0), self._ends[rows, column]


class SegmentWriter:
    """Appends rows in constant memory. After a crash, the rows up to the last `commit` can still be read."""

    def __init__(self, folder: Path, stack: ExitStack, resumed: SegmentFiles | None = None) -> None:
        """`stack` closes the files. `resumed` holds the rows in `folder` to resume after."""
        folder.mkdir(parents=True, exist_ok=True)
        self._token_count = resumed.token_count if resumed else 0
        self._lines = stack.enter_context((folder / "items.jsonl").open("rb+" if resumed else "wb"))
        if resumed:
            self._lines.truncate(resumed.byte_count)
            self._lines.seek(resumed.byte_count)
        self._arrays = ArrayWriter(folder, stack, resumed.array_lengths() if resumed else None)

    def add(self, entries: Entries) -> None:
        encoding = entries.encoding
        if not encoding.vectors.isfinite().all():
            raise TernError(f"The model gives vectors that are not finite, near {entries.items[0].id}.")
        lines = [_json_line(item) for item in entries.items]
        token_counts = np.zeros(len(lines), np.int64) if encoding.tokens is None else encoding.tokens.lengths
        ends = np.empty((len(lines), 2), np.int64)
        ends[:, _LINE] = self._lines.tell() + np.cumsum([len(line) for line in lines])
        ends[:, _TOKEN] = self._token_count + np.cumsum(token_counts)
        self._token_count = int(ends[-1, _TOKEN])

        self._lines.writelines(lines)
        self._arrays.append("vectors", encoding.vectors.half().numpy())
        if encoding.tokens is not None:
            codes, lengths = quantize(encoding.tokens.values)
            self._arrays.append("codes", codes)
            self._arrays.append("lengths", lengths)
        if encoding.boxes is not None:
            self._arrays.append("boxes", encoding.boxes.values.half().numpy())
        for name, array in entries.reranker_data.files().items():
            self._arrays.append(name, array)
        self._arrays.append("hashes", id_hashes([item.id for item in entries.items]))
        self._arrays.append("ends", ends)  # written last, since its length is the number of complete rows

    def commit(self) -> None:
        self._lines.flush()
        os.fsync(self._lines.fileno())
        self._arrays.commit()


def open_draft(folder: Path, has_tokens: bool) -> SegmentFiles | None:
    """The rows that a `SegmentWriter` has committed in `folder`, if there are any."""
    try:
        return SegmentFiles(folder, has_tokens=has_tokens)
    except (FileNotFoundError, ValueError, EOFError, IndexError):
        return None


def id_hashes(ids: Sequence[str]) -> np.ndarray:
    """uint64 [ids]: BLAKE2b hashes, with which an id can be looked up without parsing any item."""
    digests = (hashlib.blake2b(item_id.encode(errors="surrogatepass"), digest_size=8).digest() for item_id in ids)
    return np.frombuffer(b"".join(digests), ">u8").astype(np.uint64)


def _parse_all(json_values: Sequence[bytes | memoryview]) -> list[Any]:
    """Parsing the values as one JSON array is several times quicker than parsing each separately."""
    return json.loads(b"[" + b",".join(json_values) + b"]")


def _json_line(item: Item) -> bytes:
    """The id comes first, where `SegmentFiles.ids` looks for it."""
    values = {key: value for key, value in item._asdict().items() if value or key == "id"}
    return json.dumps(values).encode() + b"\n"
