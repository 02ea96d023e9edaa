"""Writes embeddings as two Parquet files, of images and of captions. docs/export.md lists their columns."""

import json
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from tern.data.embeddings_parquet import METADATA_KEY, captions_file, read_metadata
from tern.errors import TernError
from tern.export.sources import ExportSource
from tern.index.items import Entries
from tern.io.files import replacing_file
from tern.models.formulas import FORMULAS
from tern.version import __version__

_ROW_GROUP_BYTES = 32 << 20
_FLOOR = ", where a region's max over words is at least 0"


class ParquetWriter:
    """Takes batches by `add`, and writes a row group at a time. Closing `stack` puts the files in place.

    Both files carry one random id, so a pair from two exports is never read as one.
    """

    def __init__(
        self, out: Path, settings: dict[str, Any], tokens: bool, stack: ExitStack, source: ExportSource
    ) -> None:
        self.files = {"image": out, "caption": captions_file(out)}
        self.tokens = tokens
        self.stack = stack
        self.source = source
        beside = self.files["caption"]
        if beside.exists() and not _is_export(beside):
            raise TernError(f"{beside} is where the captions go, and is no export. Move it, or choose another `out`.")
        formula = FORMULAS.get(settings["pooling"])
        if formula and settings.get("floor_regions"):
            formula += _FLOOR
        origin = {"tern": __version__, "export": uuid.uuid4().hex, "model": source.identity["path"]}
        self.metadata = {METADATA_KEY: json.dumps(origin | settings | {"formula": formula})}
        self.drafts = {"image": stack.enter_context(replacing_file(out))}
        self.writers: dict[str, Any] = {}
        self.waiting: dict[str, list[Any]] = {"image": [], "caption": []}

    def add(self, kind: str, entries: Entries) -> None:
        columns = {name: _texts(texts) for name, texts in self._text_columns(kind, entries).items()}
        columns["vector"] = _vectors(entries.encoding.vectors)
        tokens = entries.encoding.tokens
        if self.tokens and tokens:
            offsets = pa.array(np.append(tokens.starts, len(tokens.values)), pa.int32())
            columns["tokens"] = pa.ListArray.from_arrays(offsets, _vectors(tokens.values))
        waiting = self.waiting[kind]
        waiting.append(pa.record_batch(columns, metadata=self.metadata))
        if len(waiting) * waiting[-1].nbytes >= _ROW_GROUP_BYTES:
            self._flush(kind)

    def finish(self) -> list[Path]:
        for kind in self.files:
            self._flush(kind)
        for writer in self.writers.values():
            writer.close()
        if "caption" not in self.writers:
            self.files["caption"].unlink(missing_ok=True)  # an earlier export's
        return [file for kind, file in self.files.items() if kind in self.writers]

    def _text_columns(self, kind: str, entries: Entries) -> dict[str, list[str | None]]:
        items = entries.items
        columns: dict[str, list[str | None]] = {"id": [item.id for item in items]}
        columns["path"] = [str(path.absolute()) if path else None for path in map(self.source.path, items)]
        if kind == "caption":
            columns |= {"image_id": [item.image for item in items], "text": [item.text for item in items]}
        elif self.source.field_kinds.keys() - {"split"}:
            columns["fields"] = [json.dumps(dict(item.fields), ensure_ascii=False) for item in items]
        return columns

    def _flush(self, kind: str) -> None:
        if not self.waiting[kind]:
            return
        table = pa.Table.from_batches(self.waiting[kind])
        self.waiting[kind] = []
        if kind not in self.drafts:
            self.drafts[kind] = self.stack.enter_context(replacing_file(self.files[kind]))
        if kind not in self.writers:
            stream = self.stack.enter_context(self.drafts[kind].open("wb"))  # Arrow would take some paths for URIs
            self.writers[kind] = self.stack.enter_context(pq.ParquetWriter(stream, table.schema, use_dictionary=False))
        self.writers[kind].write_table(table)


def _is_export(file: Path) -> bool:
    try:
        return "export" in read_metadata(file)
    except TernError:
        return False


def _texts(texts: list[str | None]) -> Any:
    try:
        return pa.array(texts, pa.string())
    except UnicodeEncodeError as error:
        raise TernError(f"{error.object!a} is not UTF-8, as Parquet needs. Rename it, or write a .npz file.") from None


def _vectors(rows: Tensor) -> Any:
    """[rows, width], as an Arrow array of lists."""
    return pa.FixedSizeListArray.from_arrays(pa.array(rows.float().numpy().ravel()), rows.shape[1])
