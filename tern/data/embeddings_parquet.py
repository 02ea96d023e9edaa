"""Reads the two Parquet files of `tern export`. See docs/formats.md."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tern.data.embeddings import ROWS_AT_ONCE, EmbeddingsFile
from tern.errors import TernError
from tern.io.packed import open_parquet, reading_container

METADATA_KEY = b"tern"


def captions_file(images_file: Path) -> Path:
    return images_file.with_suffix(".captions.parquet")


class ParquetEmbeddings(EmbeddingsFile):
    def __init__(self, path: Path) -> None:
        self.path, self._files = path, {"image": path, "caption": captions_file(path)}
        self._settings = self._metadata("image")
        if self.holds("caption") and self._metadata("caption") != self._settings:
            raise TernError(f"{path} and {captions_file(path)} come from different exports. Export them again.")

    def setting(self, name: str) -> Any:
        return self._settings.get(name)

    def holds(self, kind: str) -> bool:
        return self._files[kind].is_file()

    def holds_tokens(self, kind: str) -> bool:
        return self.holds(kind) and "tokens" in self._table(kind).schema_arrow.names

    def shape(self, kind: str) -> tuple[int, ...]:
        return self._table(kind).metadata.num_rows, next(self._blocks(kind)).shape[1]

    def tokens(self, kind: str) -> tuple[np.ndarray, np.ndarray]:
        with reading_container(self._files[kind]):
            parts = [(_matrix(own.flatten()), own.value_lengths().to_numpy()) for own in self._column(kind, "tokens")]
            values, counts = map(np.concatenate, zip(*parts, strict=True))
        return values, counts.astype(np.int64)

    def _ids(self, kind: str) -> list[str]:
        return [str(own) for part in self._column(kind, "id") for own in part.to_pylist()]

    def _blocks(self, kind: str) -> Iterator[np.ndarray]:
        with reading_container(self._files[kind]):
            yield from map(_matrix, self._column(kind, "vector"))

    def _table(self, kind: str) -> Any:
        if not self.holds(kind):
            raise TernError(f"{self._files[kind]}, which would hold the {kind}s, does not exist.")
        with reading_container(self._files[kind]):
            table = open_parquet(self._files[kind])
        if not ({"id", "vector"} <= {*table.schema_arrow.names} and table.metadata.num_rows):
            raise TernError(f"{self._files[kind]} needs a row for each {kind}, with the columns `id` and `vector`.")
        return table

    def _column(self, kind: str, name: str) -> Iterator[Any]:
        with reading_container(self._files[kind]):
            yield from (batch[name] for batch in self._table(kind).iter_batches(ROWS_AT_ONCE, columns=[name]))

    def _metadata(self, kind: str) -> dict[str, Any]:
        return dict(json.loads((self._table(kind).schema_arrow.metadata or {}).get(METADATA_KEY, "{}")))


def _matrix(vectors: Any) -> np.ndarray:
    """An Arrow array of equally long lists, as [vectors, width]."""
    return np.asarray(vectors.flatten()).reshape(len(vectors), -1)
