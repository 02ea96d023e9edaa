"""Reads embeddings from the Parquet files that `tern export` writes: a pair of files, or a folder of parts."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tern.data.embeddings_file import ROWS_AT_ONCE, EmbeddingRows, EmbeddingsFile
from tern.data.export_folder import EXPORT_FOLDER, PartRecord
from tern.data.export_record import ExportRecord
from tern.data.field_columns import read_fields
from tern.errors import TernError, abridge
from tern.io.packed import open_parquet, reading_container

METADATA_KEY = b"tern"
# Few enough that their vectors stay in the processor's cache, and that Python frees their objects while they are young.
_ROWS_WITHOUT_TOKENS = 512
_ROWS_WITH_TOKENS = 128  # at once. An image's regions take some 100 kB
_TEXT_COLUMNS = {"image": ("file", "photo_hash"), "caption": ("file", "image_id", "text")}

RowCounts = Mapping[Path, int]  # how many rows each of some files has, in their order


def captions_file(images_file: Path) -> Path:
    return images_file.with_suffix(".captions.parquet")


def read_metadata(file: Path) -> dict[str, Any]:
    """The settings that `tern export` stored in the file's schema. Empty for another tool's file."""
    with reading_container(file):
        metadata = json.loads((open_parquet(file).schema_arrow.metadata or {}).get(METADATA_KEY, "{}"))
    return metadata if isinstance(metadata, dict) else {}


def open_parquet_pair(path: Path) -> "ParquetEmbeddings":
    """`path` is the images' file. That of the captions need not exist."""
    if not path.is_file():
        raise TernError(f"{path}, which would hold the images, does not exist.")
    files = {"image": {path: _count_rows(path, "image")}}
    settings = read_metadata(path)
    captions = captions_file(path)
    if captions.is_file():
        if read_metadata(captions) != settings:
            raise TernError(f"{path} and {captions} come from different exports. Export them again.")
        files["caption"] = {captions: _count_rows(captions, "caption")}
    with reading_container(path):
        record = ExportRecord.from_json(settings, path.parent) if "columns" in settings else None
    return ParquetEmbeddings(path, files, settings, record)


def open_export_folder(folder: Path) -> "ParquetEmbeddings":
    """Refuses a folder that is unfinished, or that lacks some of its bytes, as after a copy that broke off."""
    files: dict[str, dict[Path, int]] = {"image": {}, "caption": {}}
    with EXPORT_FOLDER.opening(folder) as manifest:
        if not manifest["finished"]:
            raise TernError(f"{folder} is not finished. Run its `tern export` again; it continues.")
        for part in (PartRecord(**values) for values in manifest["parts"]):
            for kind in files.keys() & part.rows.keys():
                file = part.file(folder, kind)
                if file.stat().st_size != part.sizes[kind]:
                    raise ValueError(f"{file.relative_to(folder)} is cut short or changed")
                files[kind][file] = part.rows[kind]
        return ParquetEmbeddings(folder, files, manifest, ExportRecord.from_json(manifest, folder))


class ParquetEmbeddings(EmbeddingsFile):
    """The `files` of each kind. Each has the columns `id`, `vector` and perhaps `tokens`."""

    def __init__(
        self, path: Path, files: Mapping[str, RowCounts], settings: Mapping[str, Any], record: ExportRecord | None
    ) -> None:
        self.path = path
        self.record = record
        self._files = files
        self._settings = settings

    def setting(self, name: str) -> Any:
        return self._settings.get(name)

    def holds(self, kind: str) -> bool:
        return bool(self._files.get(kind))

    def holds_tokens(self, kind: str) -> bool:
        if not self.holds(kind):
            return False
        first_file = next(iter(self._files[kind]))
        with reading_container(first_file):
            return "tokens" in open_parquet(first_file).schema_arrow.names

    def count(self, kind: str) -> int:
        return sum(self._files.get(kind, {}).values())

    def shape(self, kind: str) -> tuple[int, ...]:
        return self.count(kind), next(self._blocks(kind)).shape[1]

    def tokens(self, kind: str) -> tuple[np.ndarray, np.ndarray]:
        counts: list[np.ndarray] = []

        def flattened() -> Iterator[Any]:
            for chunk in self._column(kind, "tokens"):
                counts.append(self._lengths(kind, "tokens", chunk))
                yield chunk.flatten()

        values = np.concatenate(list(self._matrices(kind, "tokens", flattened())))
        return values, np.concatenate(counts).astype(np.int64)

    def id_batches(self, kind: str) -> Iterator[list[str]]:
        for chunk in self._column(kind, "id"):
            yield [str(value) for value in chunk.to_pylist()]

    def rows(self, kind: str, *, with_tokens: bool = True) -> Iterator[EmbeddingRows]:
        record = self.record
        if record is None:
            yield from super().rows(kind)
            return
        if self.path.is_file():  # which another program may have rewritten. A folder's manifest vouches for its parts
            self.ids(kind)  # refuses a repeated one
        names = ["id", "vector", *_TEXT_COLUMNS[kind], *(column.iso_name or column.name for column in record.columns)]
        with_tokens = with_tokens and record.has_tokens
        if with_tokens:
            names += ["tokens", "boxes"] if kind == "image" else ["tokens"]
        for batch in self._batches(kind, names, _ROWS_WITH_TOKENS if with_tokens else _ROWS_WITHOUT_TOKENS):
            ids = batch["id"].to_pylist()
            vectors = self._normalised(kind, ids, _as_matrix(batch["vector"]))
            texts = {name: batch[name].to_pylist() for name in _TEXT_COLUMNS[kind]}
            rows = EmbeddingRows(ids, vectors, texts, read_fields(batch, record.columns))
            if with_tokens:
                counts = self._lengths(kind, "tokens", batch["tokens"]).astype(np.int64)
                rows = replace(rows, tokens=_as_matrix(batch["tokens"].flatten()).copy(), token_counts=counts)
            if "boxes" in names and not batch["boxes"].null_count:
                rows = replace(rows, boxes=_as_matrix(batch["boxes"].flatten()).copy())
            yield rows

    def _ids(self, kind: str) -> list[str]:
        return [item_id for ids in self.id_batches(kind) for item_id in ids]

    def _blocks(self, kind: str) -> Iterator[np.ndarray]:
        return self._matrices(kind, "vector", self._column(kind, "vector"))

    def _matrices(self, kind: str, name: str, chunks: Iterator[Any]) -> Iterator[np.ndarray]:
        """Convert each Arrow array of lists to a matrix, [vectors, width]. All lists must have the same length."""
        widths: set[int] = set()
        for chunk in chunks:
            widths.update(self._lengths(kind, name, chunk).tolist())
            if len(widths) > 1 or np.asarray(chunk.flatten()).dtype.kind not in "fiu":
                raise TernError(f"`{name}` in {self._name(kind)} must hold vectors of numbers, all of one width.")
            yield _as_matrix(chunk)

    def _lengths(self, kind: str, name: str, lists: Any) -> np.ndarray:
        if not hasattr(lists, "value_lengths") or lists.null_count or not np.all(lists.value_lengths()):
            raise TernError(f"`{name}` in {self._name(kind)} must hold a list for each {kind}, and no empty one.")
        return np.asarray(lists.value_lengths())

    def _name(self, kind: str) -> Path:
        """Where the items of this kind are, for a message."""
        return captions_file(self.path) if kind == "caption" and self.path.is_file() else self.path

    def _column(self, kind: str, name: str) -> Iterator[Any]:
        return (batch[name] for batch in self._batches(kind, [name], ROWS_AT_ONCE))

    def _batches(self, kind: str, names: Sequence[str], size: int) -> Iterator[Any]:
        if not self.holds(kind):
            problem = "holds no" if self.path.is_dir() else "does not exist, and would hold the"
            raise TernError(f"{self._name(kind)} {problem} {kind}s.")
        for file in self._files[kind]:
            with reading_container(file), open_parquet(file) as table:
                if lacking := [name for name in names if name not in table.schema_arrow.names]:
                    raise TernError(f"{file} lacks {abridge(lacking)}, among its columns. Export it again.")
                yield from table.iter_batches(size, columns=names, use_threads=False)


def _count_rows(file: Path, kind: str) -> int:
    with reading_container(file):
        table = open_parquet(file)
    if not ({"id", "vector"} <= {*table.schema_arrow.names} and table.metadata.num_rows):
        raise TernError(f"{file} needs a row for each {kind}, with the columns `id` and `vector`.")
    return int(table.metadata.num_rows)


def _as_matrix(lists: Any) -> np.ndarray:
    """An Arrow array of equally long lists, as [lists, width]. It cannot be written to."""
    return np.asarray(lists.flatten()).reshape(len(lists), -1)
