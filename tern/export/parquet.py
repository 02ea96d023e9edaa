"""Writes embeddings as Parquet, a file for the images and one for the captions. docs/export.md lists the columns."""

import json
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from tern.data.embeddings_parquet import METADATA_KEY, captions_file, read_metadata
from tern.data.export_record import ExportRecord
from tern.data.field_columns import arrow_array
from tern.data.ragged import Ragged
from tern.errors import TernError
from tern.index.items import Entries
from tern.io.files import replacing_file
from tern.models.encoding import Encoding
from tern.version import __version__

_ROW_GROUP_BYTES = 32 << 20
_BOXES = pa.list_(pa.list_(pa.float32(), 4))


class ParquetWriter:
    """Takes batches of either kind by `add`, and writes a row group at a time. A kind without rows gets no file.

    Args:
        metadata: stored in both files, as JSON.
        file_of: gives the path to write for "image" or "caption", when it is first needed.
        stack: closes the files after a failure.
        with_paths: add the column `path`, with each photo's absolute path.
    """

    def __init__(
        self,
        record: ExportRecord,
        metadata: Mapping[str, Any],
        file_of: Callable[[str], Path],
        stack: ExitStack,
        *,
        with_paths: bool = False,
    ) -> None:
        self.record = record
        self.counts: dict[str, int] = {}  # the rows that were added, by kind
        self._metadata = {METADATA_KEY: json.dumps({"tern": __version__, **metadata})}
        self._file_of = file_of
        self._stack = stack
        self._with_paths = with_paths
        self._writers: dict[str, Any] = {}
        self._open_files = ExitStack()
        self._waiting: dict[str, list[Entries]] = {"image": [], "caption": []}
        self._waiting_bytes = {"image": 0, "caption": 0}

    def add(self, kind: str, entries: Entries) -> None:
        """An item's `file` must be relative to the record's photo folder, or absolute."""
        encoding = entries.encoding if self.record.has_tokens else Encoding(entries.encoding.vectors)
        self._waiting[kind].append(Entries(entries.items, encoding))
        self._waiting_bytes[kind] += encoding.vectors.nbytes + (encoding.tokens.values.nbytes if encoding.tokens else 0)
        self.counts[kind] = self.counts.get(kind, 0) + len(entries.items)
        if self._waiting_bytes[kind] >= _ROW_GROUP_BYTES:
            self._flush(kind)

    def close(self) -> None:
        for kind in self._waiting:
            self._flush(kind)
        self._open_files.close()

    def _flush(self, kind: str) -> None:
        waiting = self._waiting[kind]
        if not waiting:
            return
        self._waiting[kind] = []
        self._waiting_bytes[kind] = 0
        items = [item for entries in waiting for item in entries.items]
        entries = Entries(items, Encoding.cat([entries.encoding for entries in waiting]))
        check_finite(entries)
        table = pa.table(self._columns(kind, entries), metadata=self._metadata)
        if kind not in self._writers:
            file = self._file_of(kind)
            self._stack.enter_context(self._open_files)
            stream = self._open_files.enter_context(file.open("wb"))  # Arrow would take some paths for URIs
            # A dictionary pays for a field's few values, and only costs time for vectors.
            repeating = [column.name for column in self.record.columns]
            writer = pq.ParquetWriter(stream, table.schema, use_dictionary=repeating)
            self._writers[kind] = self._open_files.enter_context(writer)
        self._writers[kind].write_table(table)

    def _columns(self, kind: str, entries: Entries) -> dict[str, Any]:
        items = entries.items
        texts: dict[str, list[str | None]] = {"id": [item.id for item in items]}
        if self._with_paths:
            folder = self.record.photo_folder
            texts["path"] = [str(folder / item.file) if folder and item.file else None for item in items]
        texts["file"] = [item.file for item in items]
        if kind == "image":
            texts["photo_hash"] = [item.sha256 for item in items]
        else:
            texts |= {"image_id": [item.image for item in items], "text": [item.text for item in items]}
        columns = {name: arrow_array(cells, pa.string()) for name, cells in texts.items()}
        fields = [item.fields for item in items]
        for column in self.record.columns:
            columns |= column.to_arrow(fields)

        encoding = entries.encoding
        columns["vector"] = _vectors(encoding.vectors)
        if encoding.tokens:
            columns["tokens"] = _lists_of_vectors(encoding.tokens)
        if encoding.tokens and kind == "image":
            has_all_boxes = encoding.boxes is not None and len(encoding.boxes) == len(items)
            boxes = encoding.boxes if has_all_boxes else None
            columns["boxes"] = _lists_of_vectors(boxes) if boxes else pa.nulls(len(items), _BOXES)
        return columns


class ParquetPair:
    """Writes FILE.parquet and FILE.captions.parquet. Closing `stack` after `finish` puts them in place.

    Both files carry one random id, so a pair from two exports is never read as one.
    """

    def __init__(self, out: Path, record: ExportRecord, stack: ExitStack) -> None:
        self._files = {"image": out, "caption": captions_file(out)}
        beside = self._files["caption"]
        if beside.exists() and not _is_export(beside):
            raise TernError(f"{beside} is where the captions go, and is no export. Move it, or choose another `out`.")
        images_draft = stack.enter_context(replacing_file(out))

        def draft_of(kind: str) -> Path:
            return images_draft if kind == "image" else stack.enter_context(replacing_file(beside))

        metadata = {"export": uuid.uuid4().hex} | record.as_json(out.parent)
        self._writer = ParquetWriter(record, metadata, draft_of, stack, with_paths=True)

    def add(self, kind: str, entries: Entries) -> None:
        self._writer.add(kind, entries)

    def finish(self) -> list[Path]:
        self._writer.close()
        if "caption" not in self._writer.counts:
            self._files["caption"].unlink(missing_ok=True)  # an earlier export's
        return [file for kind, file in self._files.items() if kind in self._writer.counts]


def check_finite(entries: Entries) -> None:
    encoding = entries.encoding
    tensors = [encoding.vectors, encoding.tokens.values] if encoding.tokens else [encoding.vectors]
    if not all(np.isfinite(tensor.numpy()).all() for tensor in tensors):
        raise TernError(f"The model gives vectors that are not finite, near {entries.items[0].id}.")


def _is_export(file: Path) -> bool:
    try:
        return "export" in read_metadata(file)
    except TernError:
        return False


def _vectors(rows: Tensor) -> Any:
    """[rows, width], as an Arrow array of lists."""
    return pa.FixedSizeListArray.from_arrays(pa.array(rows.float().numpy().ravel()), rows.shape[1])


def _lists_of_vectors(ragged: Ragged) -> Any:
    offsets = pa.array(np.append(ragged.starts, len(ragged.values)), pa.int32())
    return pa.ListArray.from_arrays(offsets, _vectors(ragged.values))
