"""Indexes what is encoded already: a folder, a `.npz` or a Parquet file such as `tern export` writes."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import repeat

import numpy as np
import torch

from tern.data.collection import Collection
from tern.data.embeddings import EmbeddingsFile
from tern.data.embeddings_file import EmbeddingRows
from tern.data.ragged import Ragged
from tern.errors import TernError
from tern.index.items import Entries, Item, PackedItems
from tern.index.sources.base import IndexSource
from tern.index.stamps import FeatureStamp
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.runtime.progress import progress


class EmbeddingsSource(IndexSource):
    """The model encodes only the queries, and must be the one that made the file."""

    def __init__(self, file: EmbeddingsFile, model: DualEncoder, model_sha256: str) -> None:
        _check_fits(file, model, model_sha256)
        super().__init__(Collection(images=()), model)
        self._file = file
        if record := file.record:
            self.collection = Collection(
                images=(), photo_folder=record.photo_folder, group_field=record.group_field, id_field=record.id_field
            )
            self.field_kinds = record.field_kinds
            self.precision = record.precision

    @cached_property
    def image_items(self) -> Sequence[Item]:
        return PackedItems(self._items("image"))

    @cached_property
    def caption_items(self) -> Sequence[Item]:
        return PackedItems(self._items("caption")) if self._file.holds("caption") else []

    def images(self, positions: Sequence[int] | None = None) -> Iterator[Entries]:
        return self._entries("image", self.image_items, positions)

    def captions(self, positions: Sequence[int] | None = None) -> Iterator[Entries]:
        return self._entries("caption", self.caption_items, positions)

    def _items(self, kind: str) -> Iterator[Item]:
        with progress(f"Listing {kind}s", self._file.shape(kind)[0]) as advance:
            for rows in self._file.rows(kind, with_tokens=False):
                digests = (hashlib.sha256(vector).hexdigest()[:16] for vector in rows.vectors.astype(np.float16))
                yield from items_of(rows, [str(FeatureStamp(digest)) for digest in digests])
                advance(len(rows.ids))

    def _entries(self, kind: str, items: Sequence[Item], positions: Sequence[int] | None) -> Iterator[Entries]:
        is_wanted = np.full(len(items), positions is None)
        if positions is not None:
            is_wanted[np.asarray(positions, np.int64)] = True
        if not is_wanted.any():
            return
        start = 0
        with progress(f"Reading {kind}s", len(items)) as advance:
            for rows in self._file.rows(kind):
                wanted = np.flatnonzero(is_wanted[start : start + len(rows.ids)])
                if len(wanted):
                    yield Entries([items[start + row] for row in wanted.tolist()], encoding_of(rows)[wanted])
                start += len(rows.ids)
                advance(len(rows.ids))


def items_of(rows: EmbeddingRows, stamps: Sequence[str] | None = None) -> list[Item]:
    def column(name: str) -> Sequence[str | None] | Iterator[None]:
        return rows.texts.get(name) or repeat(None)

    # In the order of Item's attributes.
    details = (column("file"), stamps or repeat(None), column("text"), column("image_id"))
    return list(map(Item, rows.ids, *details, rows.fields or repeat({}), column("photo_hash")))


def encoding_of(rows: EmbeddingRows) -> Encoding:
    vectors = torch.from_numpy(rows.vectors).float()
    if rows.tokens is None or rows.token_counts is None:
        return Encoding(vectors)
    tokens = Ragged(torch.from_numpy(rows.tokens), rows.token_counts)
    return Encoding(vectors, tokens, None if rows.boxes is None else tokens.with_values(torch.from_numpy(rows.boxes)))


def _check_fits(file: EmbeddingsFile, model: DualEncoder, model_sha256: str) -> None:
    if model.scorer.uses_tokens and not (file.record and file.record.has_tokens):
        raise TernError(
            f"TERAN searches by regions, so it cannot index {file.path}. Index the store or the photos, or a folder "
            "that they were exported to with their regions."
        )
    kinds = ("image", "caption") if file.holds("caption") else ("image",)
    for kind in kinds:
        width = file.shape(kind)[1]
        if width != model.width:
            raise TernError(
                f"{file.path} has vectors of width {width}, but the model's have {model.width}. "
                "Give the model that made them as `model`, and any `dimensions` that they were exported with."
            )
    exported_by = file.setting("model_sha256")
    if exported_by not in (None, model_sha256):
        raise TernError(
            f"{file.path} was exported by the model {exported_by!s:.12}, not by this one, {model_sha256:.12}."
        )
